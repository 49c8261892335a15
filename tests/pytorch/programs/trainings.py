"""Ways to train, each of which must end as in plain PyTorch, however often it is resumed."""

import array
import collections
import copy
import dataclasses
import enum
import functools
import random

import numpy as np
import torch
from torch import nn, optim
from torch.nn.utils import parametrizations, prune
from torch.optim import lr_scheduler as rates
from torch.optim import swa_utils

import meshd.torch


def mlp():
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 1))


class Training(meshd.torch.Program):
    def build(self):
        self.model = self.make_model()
        self.optimizer = self.make_optimizer(self.model.parameters())
        self.scheduler = self.make_scheduler(self.optimizer)
        self.prepare()

    make_model = staticmethod(mlp)

    def make_optimizer(self, parameters):
        return optim.SGD(parameters, 0.05, momentum=0.9)

    def make_scheduler(self, optimizer):
        return None

    def prepare(self):
        pass

    def change(self, step):
        pass

    def loss(self, x):
        return (self.model(x).float() - x.sum(1, keepdim=True)).square().mean()

    async def step(self):
        self.change(self.ctx.step)
        loss = self.loss(torch.randn(8, 4))
        self.optimizer.zero_grad()
        loss.backward()
        await self.average_gradients()
        self.optimizer.step()
        if isinstance(self.scheduler, rates.ReduceLROnPlateau):
            self.scheduler.step(loss.item())
        elif self.scheduler:
            self.scheduler.step()
        self.ctx.metric("loss", loss.item())


class Recurrent(nn.Module):
    def __init__(self, cell):
        super().__init__()
        self.cell, self.head, self.hidden = cell, nn.Linear(3, 1), None

    def forward(self, x):
        out, hidden = self.cell(x[None], self.hidden)
        self.hidden = tuple(it.detach() for it in hidden) if type(hidden) is tuple else hidden.data
        return self.head(out[0])


class Lookup(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.table = nn.Embedding(50, 1, **options)

    def forward(self, x):
        return self.table((x[:, 0] * 10).long() % 50)


class Counting(nn.Linear):
    """Its state is known only through PyTorch's protocol."""

    def __init__(self):
        super().__init__(4, 1)
        self.set_extra_state({"calls": 0})

    def forward(self, x):
        self.calls = next(self.counter)
        return super().forward(x) * (1 + 1 / self.calls)

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls, self.counter = state["calls"], iter(range(state["calls"] + 1, 1000))


class Shifting(nn.Linear):
    def __init__(self):
        super().__init__(4, 1)
        self.register_buffer("now", torch.ones(1))
        self.register_buffer("before", torch.ones(1), persistent=False)
        self.register_buffer("seen", None)
        self.register_buffer("wide", torch.ones(1).expand(3, 4))

    def forward(self, x):
        self.before, self.now = self.now, self.now + self.before / 9
        self.seen = x[:1] if self.seen is None else torch.cat([self.seen, x[:1]])
        return super().forward(x * self.wide[0] + self.seen.mean(0)) / self.now


def tied():
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), nn.Linear(4, 1))
    model[2].weight = model[0].weight
    return model


def flat():
    model = mlp()
    model.all = nn.utils.parameters_to_vector(model.parameters()).detach()
    nn.utils.vector_to_parameters(model.all, model.parameters())
    return model


def quantised():
    model = mlp()
    model.qconfig = torch.ao.quantization.get_default_qat_qconfig("x86")
    return torch.ao.quantization.prepare_qat(model)


def cast(dtype):
    model = mlp().to(dtype)
    model.register_forward_pre_hook(lambda _, inputs: inputs[0].to(dtype))
    return model


def convolution():
    layers = nn.Unflatten(1, (2, 2, 1)), nn.Conv2d(2, 3, (2, 1)), nn.BatchNorm2d(3), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(3, 1)).to(memory_format=torch.channels_last)


def normalised():
    return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout(), nn.Linear(6, 1))


MODELS = {
    "batch norm and dropout": normalised,
    "channels last": convolution,
    "LSTM": lambda: Recurrent(nn.LSTM(4, 3)),
    "GRU": lambda: Recurrent(nn.GRU(4, 3)),
    "transformer": lambda: nn.Sequential(nn.TransformerEncoderLayer(4, 2, 8), nn.Linear(4, 1)),
    "embedding": lambda: Lookup(max_norm=0.5),
    "tied weights": tied,
    "one flat storage": flat,
    "large layers": lambda: nn.Sequential(nn.Linear(4, 20_000), nn.Tanh(), nn.Linear(20_000, 1)),
    "weight norm": lambda: parametrizations.weight_norm(nn.Linear(4, 1)),
    "spectral norm": lambda: parametrizations.spectral_norm(nn.Linear(4, 1)),
    "spectral norm as a hook": lambda: nn.utils.spectral_norm(nn.Linear(4, 1)),
    "orthogonal": lambda: parametrizations.orthogonal(nn.Linear(4, 1)),
    "pruned": lambda: prune.l1_unstructured(nn.Linear(4, 1), "weight", 1),
    "quantisation-aware": quantised,
    "TorchScript": lambda: torch.jit.script(normalised()),
    "extra state": Counting,
    "buffers that are replaced": Shifting,
    "bfloat16": lambda: cast(torch.bfloat16),
    "float16": lambda: cast(torch.float16),
    "float64": lambda: cast(torch.float64),
}

OPTIMIZERS = {
    name: getattr(optim, name)
    for name in (
        "Adadelta", "Adafactor", "Adagrad", "Adam", "AdamW", "Adamax", "ASGD", "NAdam", "RAdam",
        "RMSprop", "Rprop", "SGD",
    )
} | {
    "AMSGrad": functools.partial(optim.Adam, amsgrad=True),
    "fused Adam": functools.partial(optim.Adam, fused=True),
    "Adam with a tensor for its rate": lambda it: optim.Adam(it, torch.tensor(0.01)),
    "Muon": lambda it: optim.Muon([parameter for parameter in it if parameter.ndim == 2]),
}  # fmt: skip


class Decay:
    def __init__(self):
        self.factor = 1.0

    def __call__(self, _):
        self.factor *= 0.9
        return self.factor


def sequential(it):
    inner = rates.SequentialLR(it, [rates.ConstantLR(it), rates.ExponentialLR(it, 0.8)], [2])
    return rates.ChainedScheduler([inner, rates.StepLR(it, 3, 0.5)])


SCHEDULERS = {
    "step": lambda it: rates.StepLR(it, 2, 0.5),
    "milestones": lambda it: rates.MultiStepLR(it, [2, 5]),
    "linear": rates.LinearLR,
    "polynomial": rates.PolynomialLR,
    "cosine": lambda it: rates.CosineAnnealingLR(it, 5),
    "warm restarts": lambda it: rates.CosineAnnealingWarmRestarts(it, 2, 2),
    "cyclic": lambda it: rates.CyclicLR(it, 0.01, 0.1, 2, mode="exp_range", gamma=0.9),
    "one cycle": lambda it: rates.OneCycleLR(it, 0.1, 12),
    "plateau": lambda it: rates.ReduceLROnPlateau(it, patience=0),
    "an object with state": lambda it: rates.LambdaLR(it, Decay()),
    "a rate that turns into a tensor": lambda it: rates.LambdaLR(
        it, lambda step: 1 if step < 2 else torch.cos(torch.tensor(step / 9))
    ),
    "a rate of numpy's": lambda it: rates.MultiplicativeLR(it, lambda _: np.float32(0.9)),
    "one inside another": sequential,
    "weight averaging": lambda it: swa_utils.SWALR(it, 0.01, 4),
}


class Unfreezing(Training):
    def prepare(self):
        self.model[0].requires_grad_(False)
        self.optimizer = optim.Adam(self.model[2].parameters())

    def change(self, step):
        if step == 2:
            self.model[0].requires_grad_(True)
            self.optimizer.add_param_group({"params": self.model[0].parameters(), "lr": 0.1})
        if step == 5:
            self.model[2].requires_grad_(False)


class Modes(Training):
    make_model = staticmethod(normalised)

    def change(self, step):
        if step in (2, 5):
            self.model.train(step == 5)
            self.model[2].p = 0.1 * step


class SecondPhase(Training):
    def change(self, step):
        if step == 2:
            self.model.insert(2, nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6)))
            self.optimizer = optim.AdamW(self.model.parameters(), 0.01)
            self.scheduler = rates.CosineAnnealingLR(self.optimizer, 9)
        if step == 4:
            prune.l1_unstructured(self.model[0], "weight", 0.5)


class WarmStart(Training):
    def prepare(self):
        self.scheduler = rates.StepLR(self.optimizer, 2, 0.5)

    def change(self, step):
        if step == 1:
            self.best = copy.deepcopy((self.model.state_dict(), self.optimizer.state_dict()))
        if step == 4:
            self.model.load_state_dict(self.best[0])
            self.optimizer.load_state_dict(self.best[1])


class Averages(Training):
    def prepare(self):
        self.slow = copy.deepcopy(self.model)
        self.pairs = [
            *zip(*(it.state_dict().values() for it in (self.slow, self.model)), strict=True)
        ]
        self.shadow = {name: it.detach().clone() for name, it in self.model.named_parameters()}
        self.swa = swa_utils.AveragedModel(self.model)

    def loss(self, x):
        for slow, fast in self.pairs:
            slow.lerp_(fast, 0.3)
        for name, it in self.model.named_parameters():
            self.shadow[name] = 0.9 * self.shadow[name] + 0.1 * it.detach()
        self.swa.update_parameters(self.model)
        teachers = self.slow(x) + self.swa(x) + self.shadow["2.bias"]
        return (self.model(x) - teachers.detach() - 1).square().mean()


class Accumulating(Training):
    async def step(self):
        (loss := self.loss(torch.randn(8, 4))).backward()
        if self.ctx.step % 3 == 2:
            await self.average_gradients()
            self.optimizer.step()
            self.optimizer.zero_grad(set_to_none=self.ctx.step < 3)
        self.last_loss = loss


class Scaled(Training):
    def prepare(self):
        self.scaler = torch.amp.GradScaler("cpu", growth_interval=2)

    async def step(self):
        with torch.autocast("cpu", torch.float16):
            loss = self.loss(torch.randn(8, 4))
        self.optimizer.zero_grad()
        self.scaler.scale(loss).backward()
        await self.average_gradients()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.ctx.metric("scale", self.scaler.get_scale())


class WithClosure(Training):
    def make_optimizer(self, parameters):
        return optim.LBFGS(parameters, 0.1, max_iter=2)

    async def step(self):
        x = torch.randn(8, 4)

        def closure():
            self.optimizer.zero_grad()
            (loss := self.loss(x)).backward()
            return loss

        self.optimizer.step(closure)


class Sparse(Training):
    def make_model(self):
        return Lookup(sparse=True)

    def make_optimizer(self, parameters):
        return optim.SparseAdam(list(parameters), 0.1)

    def loss(self, x):  # no row twice, since a sparse sum has no fixed order
        return (self.model.table(torch.randperm(50)[:8]) - x[:, :1]).square().mean()


class Generators(Training):
    def prepare(self):
        random.seed(1)
        np.random.seed(2)
        self.own = torch.Generator().manual_seed(3), random.Random(4), np.random.RandomState(5)

    def change(self, step):
        if step == 0:
            self.later = (
                np.random.Generator(np.random.Philox(6)),
                torch.Generator(),
                random.Random(7),
            )

    def loss(self, x):
        first, second, third = self.own
        noise = random.gauss() + np.random.randn() + second.gauss() + third.randn()
        noise += self.later[0].random() + self.later[2].random()
        for generator in first, self.later[1]:
            noise = noise + torch.rand(1, generator=generator)
        return super().loss(x + noise / 9)


class Phase(enum.Enum):
    EARLY, LATE = 1, 2


@dataclasses.dataclass(slots=True)
class Progress:
    phase: Phase
    best: float


Transition = collections.namedtuple("Transition", "x reward")


class Agent:
    def __init__(self):
        self.net = mlp()
        self.net.optimizer = optim.Adam(self.net.parameters(), 0.01)
        self.memory = collections.deque(maxlen=3)


class PlainObjects(Training):
    def build(self):
        self.agents = {"one": [Agent()]}
        self.table, self.counts = np.zeros((40, 40)), collections.Counter()
        self.shared, self.raw = torch.from_numpy(self.table), array.array("i")
        calls = 0

        def count():
            nonlocal calls
            return (calls := calls + 1)

        self.count = count

    async def step(self):
        agent, step = self.agents["one"][0], self.count()
        if step == 1:
            self.progress, self.row = Progress(Phase.EARLY, float("inf")), self.table[1, ::-1]
            self.later = torch.zeros(2000)
            self.tail, self.as_numpy = self.later[1000:], self.later.numpy()
        self.shared += 0.1
        self.tail += 0.1
        self.raw.append(step)
        self.counts[step % 2, "parity"] += 1
        agent.memory.append(Transition(torch.randn(8, 4), np.float32(self.row[0])))
        x, reward = agent.memory[0]
        target = reward + self.as_numpy[-1] + sum(self.raw) / self.counts[1, "parity"]
        loss = (agent.net(x) - target * self.progress.phase.value).square().mean()
        self.progress = Progress(Phase(1 + (step > 3)), min(self.progress.best, loss.item()))
        agent.net.optimizer.zero_grad()
        loss.backward()
        await self.average_gradients()
        agent.net.optimizer.step()
        self.ctx.metric("best", self.progress.best)


class Batches:
    """It holds an iterator, and has PyTorch's protocol to stand in for that."""

    def __init__(self, data):
        self.data = data
        self.load_state_dict({"taken": 0})

    def take(self):
        self.taken += 1
        return next(self.rest)

    def state_dict(self):
        return {"taken": self.taken}

    def load_state_dict(self, state):
        self.taken = state["taken"]
        self.rest = (batch for batch in self.data[self.taken :])


class OwnProtocol(Training):
    def prepare(self):
        self.batches = Batches(torch.randn(20, 8, 4))

    def loss(self, x):
        return super().loss(self.batches.take())


class Lookahead(optim.Optimizer):
    def __init__(self, inner):
        self.inner, self.param_groups, self.steps = inner, inner.param_groups, 0
        self.state, self.defaults = collections.defaultdict(dict), inner.defaults

    def zero_grad(self):
        self.inner.zero_grad()

    def step(self):
        self.inner.step()
        self.steps += 1
        self.param_groups[0]["lr"] *= 0.9
        for it in self.param_groups[0]["params"] if self.steps % 2 == 0 else ():
            slow = self.state[it].setdefault("slow", it.detach().clone())
            it.data.copy_(slow.lerp_(it.detach(), 0.5))


class Wrapped(Training):
    def make_optimizer(self, parameters):
        return Lookahead(optim.Adam(parameters, 0.1))


def table():
    def varied(method, make):
        return type("Varied", (Training,), {method: staticmethod(make)})

    return (
        {name: varied("make_model", make) for name, make in MODELS.items()}
        | {name: varied("make_optimizer", make) for name, make in OPTIMIZERS.items()}
        | {name: varied("make_scheduler", make) for name, make in SCHEDULERS.items()}
        | {cls.__name__: cls for cls in Training.__subclasses__() if cls.__name__ != "Varied"}
    )
