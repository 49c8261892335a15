"""ppo's parts, in this process."""

import gc
import random
import sys
from types import SimpleNamespace

import autograd
import autograd.numpy as anp
import gymnasium
import numpy as np
import onnx
import onnxruntime
import pytest
import trio
from gymnasium import spaces

import meshd
from meshd.programs.kit.shards import Shards
from meshd.programs.kit.weights import in_memory
from meshd.programs.ppo.agent import Agent, Batch
from meshd.programs.ppo.environment import ActionRange, Environment, Instance
from meshd.programs.ppo.moments import Moments
from meshd.programs.ppo.program import Ppo
from meshd.programs.ppo.rollout import assess

LOW, HIGH = np.float32([-1, 0.1]), np.float32([3, 0.7])
SETTINGS = {
    "env": "Toy-v0", "env_steps": 1000, "max_episode_steps": 0, "envs": 2, "horizon": 12,
    "shards": 2, "layers": [5, 4], "epochs": 2, "batch_size": 8, "learning_rate": 0.001,
    "gamma": 0.9, "gae_lambda": 0.8, "clip_range": 0.2, "value_weight": 0.5,
    "entropy_weight": 0.01, "max_gradient_norm": 0.5, "normalise_rewards": True, "eval_every": 1,
    "eval_episodes": 1,
}  # fmt: skip


class Toy(gymnasium.Env):
    """Shows its age and a draw. It terminates at `life`, and is rewarded with `reward`."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,))
    action_space = spaces.Box(LOW, HIGH)
    life, reward, drift = None, 100.0, 0.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return self.observe(), {}

    def step(self, action):
        assert action in self.action_space
        self.age += 1
        return self.observe(), self.reward, self.age == self.life, False, {}

    def observe(self):
        return np.float32([self.age, self.np_random.random() + self.drift])


@pytest.fixture(autouse=True)
def toy(monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec("Toy-v0", Toy, max_episode_steps=5)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    return lambda **changes: [monkeypatch.setattr(Toy, *change) for change in changes.items()]


class Lone:
    """The context of a group of one."""

    rank, size, step = 0, 1, 0

    def __init__(self, **settings):
        self.config, self.arrays, self.metrics, self.counted = SETTINGS | settings, {}, {}, []
        self.metric, self.count = self.metrics.__setitem__, self.counted.append

    def array(self, name, shape, dtype):
        return self.arrays.setdefault(name, np.zeros(shape, dtype))

    async def allreduce(self, values):
        return values.copy()

    def default_steps(self, steps):
        self.length = steps

    def rng(self, stream):
        return np.random.default_rng([self.step, *repr(stream).encode()])


def started(**settings):
    program = Ppo(Lone(**settings))
    trio.run(program.init)
    return program


def test_the_gradient_is_autograds():
    rng, settings = np.random.default_rng(0), SimpleNamespace(**SETTINGS)
    agent = Agent(in_memory, 3, 2, [5, 4], np.float64)
    agent.weights.vector[:] = rng.normal(0, 0.5, agent.weights.size)
    inputs, actions = rng.standard_normal((64, 3)), rng.standard_normal((64, 2))
    shifts, advantages, targets = rng.normal(0, 0.4, (3, 64))

    def network(name, w):
        x = inputs
        for layer in range(3):
            x = anp.tanh(x) if layer else x
            x = x @ w[f"{name}.{layer}.weight"] + w[f"{name}.{layer}.bias"]
        return x

    def log_probability(w):
        z = (actions - network("actor", w)) / anp.exp(w["log_deviation"])
        return (-(z**2) / 2 - w["log_deviation"]).sum(1)

    old = log_probability(agent.weights.tensors) + shifts

    def losses(w):
        ratio = anp.exp(log_probability(w) - old)
        policy = -anp.minimum(ratio * advantages, anp.clip(ratio, 0.8, 1.2) * advantages).sum()
        return policy, ((network("critic", w)[:, 0] - targets) ** 2).sum()

    def loss(w):
        policy, value = losses(w)
        return policy + 0.5 * value - 0.01 * 64 * w["log_deviation"].sum()

    into = agent.weights.split(np.empty(agent.weights.size))
    sums = agent.differentiate(Batch(inputs, actions, old, advantages, targets), settings, into)
    assert sums[:2] == pytest.approx(losses(agent.weights.tensors))
    for name, expected in autograd.grad(loss)(agent.weights.tensors).items():
        np.testing.assert_allclose(into[name], expected, err_msg=name)


@pytest.mark.parametrize(("life", "terminates"), [(3, True), (5, True), (None, False)])
def test_the_value_is_0_after_termination_and_the_critics_after_truncation(toy, life, terminates):
    toy(life=life, reward=1.0)
    program = started()
    agent, rollout, last = program.agent, program._collect(0), (life or 5) - 1
    batch = assess(rollout, agent, gamma=0.9, gae_lambda=0.8)

    final = rollout.successors[last]
    assert (final[0, 0], rollout.observations[last + 1, 0, 0]) == (last + 1, 0)
    value = agent.critic(agent.normalise(final)).item()
    assert abs(value) > 0.01
    assert batch.targets[last] == pytest.approx(1 + 0.9 * (0 if terminates else value), abs=1e-5)
    before, at = agent.critic(batch.inputs)[last - 1 : last + 1, 0]
    carried = 1 + 0.9 * at - before + 0.9 * 0.8 * batch.advantages[last]
    assert batch.advantages[last - 1] == pytest.approx(carried, abs=1e-5)


def test_an_action_is_clipped_then_scaled_to_an_asymmetric_range():
    scaled = ActionRange(LOW, HIGH)(np.float32([[-7, -7], [-1, 1], [0, 0], [0.5, 9]]))
    np.testing.assert_allclose(scaled, [[-1, 0.1], [-1, 0.7], [1, 0.4], [2, 0.7]], rtol=1e-6)
    assert (scaled >= LOW).all() and (scaled <= HIGH).all()


def test_log_probabilities_are_of_the_action_before_clipping():
    program = started(horizon=4)
    program.agent.log_deviation[:] = np.log(3)
    rollout = program._collect(0)
    drawn, sent = rollout.actions[:, 0], program.episodes.actions[0, :4]
    assert np.abs(drawn).max() > 1
    np.testing.assert_allclose(sent, LOW + (drawn.clip(-1, 1) + 1) / 2 * (HIGH - LOW), atol=1e-6)
    z = (drawn - program.agent(rollout.observations[:, 0])) / 3
    expected = (-z * z / 2 - np.log(3)).sum(1)
    np.testing.assert_allclose(rollout.log_probabilities[:, 0], expected, rtol=1e-5)
    assert (assess(rollout, program.agent, 0.9, 0.8).actions == drawn).all()


def test_normalised_observations_are_clipped_to_10():
    agent = Agent(in_memory, 3, 1, [])
    agent.observations.count[:], agent.observations.mean[:] = 1, 5
    agent.observations.variance[:] = 4
    assert agent.normalise(np.float32([[1e6, -1e6, 9]])).tolist() == [[10, -10, 2]]


def test_reward_normalisation_is_optional_and_merged_once_a_rollout():
    for normalise in (True, False):
        program = started(normalise_rewards=normalise, gae_lambda=0)
        program.agent.weights.vector[:] = 0  # so that a target is just the reward
        rollouts = [program._collect(shard) for shard in range(2)]
        assert program.returns.count == 0
        batches = trio.run(program._assess, rollouts)
        discounted = [100 * (1 - 0.9 ** (t % 5 + 1)) / 0.1 for t in range(12)]
        assert program.returns.count == 24 * normalise
        scale = np.std(discounted) if normalise else 1
        np.testing.assert_allclose([batch.targets for batch in batches], 100 / scale, rtol=1e-6)


def test_statistics_are_merged_in_shard_order():
    parts = np.random.default_rng(0).normal(3, 2, (3, 7, 4))

    def merged(*rollouts):
        moments = Moments(in_memory, "x", 4)
        for samples in rollouts:
            trio.run(moments.add, Shards(Lone(), len(samples)), samples)
        return np.stack([moments.mean, moments.variance])

    assert merged(parts).tobytes() == merged(parts[:1], parts[1:2], parts[2:]).tobytes()
    assert merged(parts).tobytes() != merged(parts[::-1]).tobytes()
    np.testing.assert_allclose(merged(parts), [parts.mean((0, 1)), parts.var((0, 1))])


def test_an_update_that_is_not_finite_is_skipped_and_learning_goes_on(toy):
    program = started(horizon=10, batch_size=10, normalise_rewards=False)
    before = program.agent.weights.vector.copy()
    toy(reward=3e38)  # the sum of two overflows
    trio.run(program.step)
    assert program.ctx.counted == ["skipped"] * 4 and (program.agent.weights.vector == before).all()
    toy(reward=1.0)
    trio.run(program.step)
    assert len(program.ctx.counted) == 4 and (program.agent.weights.vector != before).any()


def test_export_writes_the_policy_and_changes_nothing(tmp_path):
    program, rng = started(), np.random.default_rng(0)
    trio.run(program.step)
    program.agent.weights.vector[:] = rng.standard_normal(program.agent.weights.size)
    before = [array.tobytes() for array in program.ctx.arrays.values()]
    trio.run(program.export, tmp_path)
    assert before == [array.tobytes() for array in program.ctx.arrays.values()]
    assert (tmp_path / "policy.png").read_bytes().startswith(b"\x89PNG")
    onnx.checker.check_model(path := tmp_path / "policy.onnx", full_check=True)
    seen = np.float32(rng.standard_normal((200, 2)) * np.geomspace(0.1, 1000, 200)[:, None])
    (actions,) = onnxruntime.InferenceSession(path).run(None, {"observations": seen})
    np.testing.assert_allclose(actions, program.env.action_range(program.agent(seen)), atol=1e-5)
    assert (actions >= LOW).all() and (actions <= HIGH).all()


def test_an_environment_with_no_time_limit_gets_one():
    gymnasium.registry["Toy-v0"].max_episode_steps = None
    for setting, steps in ((0, 1000), (7, 7)):
        env = Instance(Environment("Toy-v0", setting), "a test")
        env.reset(0)
        assert [env.step(LOW).truncated for _ in range(steps)].index(True) == steps - 1


def test_structured_observations_are_flattened(toy):
    space = spaces.Dict(a=spaces.Discrete(3), b=spaces.Box(0, 1, (2, 2)))
    toy(observation_space=space, observe=lambda _: {"a": 1, "b": np.eye(2, dtype=np.float32)})
    assert Instance(Environment("Toy-v0"), "a test").reset(0).tolist() == [0, 1, 0, 1, 0, 0, 1]


def test_an_environment_that_is_not_deterministic_is_refused(toy):
    program = started()
    trio.run(program.step)
    toy(drift=1.0)
    with pytest.raises(meshd.InputError, match="Toy-v0 is not deterministic"):
        trio.run(Ppo(program.ctx).step)
    toy(reward=property(lambda _: np.random.default_rng().random()))
    with pytest.raises(meshd.InputError, match="Toy-v0 is not deterministic"):
        started()


def test_each_episode_has_a_new_instance_and_old_ones_are_closed(toy):
    used, closed, reset = [], [], Toy.reset

    def counted_reset(self, **arguments):
        used.append(self)
        return reset(self, **arguments)

    program = started(eval_episodes=3)
    gc.collect()  # closes the environments that earlier tests dropped, before any are counted
    toy(reset=counted_reset, close=lambda self: closed.append(self) or 1 / 0)
    trio.run(program.step)
    # Two environments end two episodes each, and three are evaluated.
    assert len(used) == len(set(used)) == len(closed) == len(set(closed)) == 7
    del program
    gc.collect()
    assert set(used) < set(closed)


def test_state_across_resets_is_warned_of(toy, capsys):
    started()
    assert capsys.readouterr().out == ""

    def wearing_reset(self, *, seed=None, options=None):
        self.age, self.drift, self.np_random = 0, self.drift + 1, np.random.default_rng(seed)
        return self.observe(), {}

    toy(reset=wearing_reset)
    started()
    assert capsys.readouterr().out.startswith("warning: Toy-v0 keeps state across `reset`")


def test_state_that_instances_share_is_warned_of(toy, capsys):
    shared, reset = random.Random(), Toy.reset

    def seeding_reset(self, *, seed=None, options=None):
        shared.seed(seed)
        return reset(self, seed=seed)

    toy(reset=seeding_reset, reward=property(lambda _: shared.random()))
    started()
    assert capsys.readouterr().out.startswith("warning: the instances of Toy-v0 share state")


def test_a_fault_names_the_environment_and_the_place(toy):
    def refusal(action, *arguments):
        with pytest.raises(meshd.InputError) as caught:
            action(*arguments)
        return str(caught.value)

    program = started()
    toy(reward=property(lambda self: np.nan if self.age == 3 else 1))
    assert refusal(program._collect, 1).startswith(
        "Toy-v0, at step 3 of a training episode in environment 1 "
        f"(reset seed {program.episodes.seeds[1]}): the reward is nan"
    )
    assert "at step 3 of the trial episode (reset seed 0): the reward is nan" in refusal(started)
    toy(observe=lambda _: np.zeros(1))
    assert refusal(program._evaluate, 0).startswith(
        "Toy-v0, at the reset of an evaluation episode (reset seed 10000): the observation has "
        "the shape (1,), and its space has (2,)"
    )


def test_a_step_with_four_results_is_refused(toy):
    toy(step=lambda self, _: (self.observe(), 1.0, False, {}))
    with pytest.raises(meshd.InputError, match=r"step 1 .* must return \(observation, reward, t"):
        started()


def test_a_policy_that_diverged_is_not_blamed_on_the_environment(toy):
    toy(step=lambda self, action: (action, 1.0, False, False, {}))
    program = started()
    program.agent.weights.vector[:] = np.nan
    with pytest.raises(meshd.InputError, match=r"policy's action is nan\. Lower 'learning_rate'"):
        program._collect(0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"env": "CartPole-v1"}, "needs continuous ones, not discrete"),
        ({"env": "MountainCar-v0"}, "not discrete.*such as MountainCarContinuous-v0"),
        ({"env": "BipedalWalker-v3"}, r"missing: Box2D.*gymnasium\[box2d\]"),
        ({"env": "Pendulun-v1"}, "cannot make the environment 'Pendulun-v1'.*Pendulum"),
        ({"env": "absent:It-v0"}, "No module named 'absent'"),
        ({"env": ""}, "cannot make the environment ''"),
        ({"env": "InvertedPendulum-v5"}, r"missing.*gymnasium\[mujoco\]"),
        ({"envs": 3}, "'shards' cannot be 2: choose one that divides 'envs'"),
        ({"gamma": 2}, "'gamma' cannot be 2"),
        ({"envs": 1024, "horizon": 65536}, "a rollout would hold"),
        ({"envs": 1024, "max_episode_steps": 100_000}, "the log of actions would hold"),
    ],
)
def test_bad_settings_are_refused(monkeypatch, settings, message):
    monkeypatch.setitem(sys.modules, "mujoco", None)
    monkeypatch.setitem(sys.modules, "Box2D", None)
    families = ("gymnasium.envs.mujoco", "gymnasium.envs.box2d")
    for name in [name for name in sys.modules if name.startswith(families)]:
        monkeypatch.delitem(sys.modules, name)
    with pytest.raises(meshd.InputError, match=message):
        started(**settings)


def test_unbounded_actions_are_refused(toy):
    toy(action_space=spaces.Box(0, np.inf))
    with pytest.raises(meshd.InputError, match="unbounded actions"):
        started()


@pytest.mark.parametrize(("shards", "batch_size", "count"), [(2, 1, 1), (4, 3, 2), (4, 4, 4)])
def test_shards_are_lowered_to_fit_a_small_batch(shards, batch_size, count):
    program = started(envs=4, shards=shards, batch_size=batch_size)
    trio.run(program.step)
    assert program.shards.count == count and program.ctx.metrics["env_steps"] == 48


@pytest.mark.parametrize(("layers", "widths"), [(8, (8,)), ("8,4", (8, 4)), ("[8, 4]", (8, 4))])
def test_widths_can_be_typed_in_several_ways(layers, widths):
    assert started(layers=layers).settings.layers == widths
