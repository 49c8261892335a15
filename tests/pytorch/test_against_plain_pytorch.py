from pathlib import Path

import pytest

torch = pytest.importorskip("torch", reason="install PyTorch to test meshd.torch")

from support.torch_member import Context, Member, contents, finish, import_program  # noqa: E402

TABLE = import_program(Path(__file__).parent / "programs/trainings.py").table()
STEPS = 8

pytestmark = pytest.mark.filterwarnings("ignore:::torch", "ignore::DeprecationWarning")


def weights(program):
    model = program.model if hasattr(program, "model") else program.agents["one"][0].net
    tensors = (it for it in model.state_dict().values() if torch.is_tensor(it))
    return [it.contiguous().reshape(-1).view(torch.uint8).tolist() for it in tensors]


def in_plain_pytorch(cls):
    """The same `build` and `step` on an object that meshd has never seen."""

    async def nothing():
        pass

    program = object.__new__(cls)
    program.ctx, program.average_gradients = (ctx := Context(cls)), nothing
    torch.manual_seed(int(ctx.rng("torch", 0).integers(2**63)))
    program.build()
    torch.manual_seed(int(ctx.rng(("torch", 0), 0).integers(2**63)))
    first = weights(program)
    for ctx.step in range(STEPS):
        finish(program.step())
    assert weights(program) != first
    return weights(program), repr(ctx.metrics)


@pytest.mark.parametrize("name", TABLE)
@pytest.mark.slow
def test_it_has_the_bits_of_plain_pytorch_straight_through_and_resumed_at_every_step(name):
    wanted, commits = in_plain_pytorch(TABLE[name]), []

    member = Member(TABLE[name])
    for _ in range(STEPS):
        commits.append(contents(member.commit()))
        member.step()
    assert (weights(member.program), repr(member.ctx.metrics)) == wanted

    member, metrics = Member(TABLE[name]), []
    for step in range(STEPS):
        member = member.resumed()
        assert contents(member.commit()) == commits[step]
        member.step()
        metrics += member.ctx.metrics
    assert (weights(member.program), repr(metrics)) == wanted
