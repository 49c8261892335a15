"""`torch.distributed` under exec."""

from pathlib import Path

import pytest

pytest.importorskip("torch", reason="install PyTorch to test its scripts")
pytestmark = pytest.mark.slow

WITH_TORCH = (
    "import os, sys, torch, torch.distributed as dist; from support.in_script import *; "
    "rank, size = int(os.environ['RANK']), int(os.environ['WORLD_SIZE']); "
    "import support.in_script as _it; snapshot = lambda: _it.snapshot("
    "lambda stale: [dist.all_reduce(x := torch.tensor(int(stale))), x.item()][1])"
)
LEARNERS = (Path(__file__).parents[1] / "conformance/programs/learners.py").read_text()

EVERY_CALL = """
from functools import reduce
from torch.distributed import ReduceOp as Op
dist.init_process_group()
same = lambda a, b: a.dtype == b.dtype and torch.equal(a, b)
for dtype in (torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.int64, torch.uint8, torch.complex64):
    xs = [(torch.rand(6, 4, generator=torch.Generator().manual_seed(n)) * 6).to(dtype) for n in range(size)]
    own = lambda: xs[rank].t().contiguous().t()  # strided
    empty = lambda *shape: torch.zeros(shape[::-1], dtype=dtype).t()
    total = reduce(torch.add, xs)
    ops = {Op.SUM: torch.add} | ({} if dtype.is_complex else {Op.PRODUCT: torch.mul, Op.MAX: torch.maximum})
    for op, function in ops.items():
        dist.all_reduce(x := own(), op); assert same(x, reduce(function, xs)), (dtype, op)
    dist.broadcast(x := own(), 1); assert same(x, xs[1])
    dist.all_gather(outs := [empty(6, 4) for _ in xs], own()); assert all(map(same, outs, xs))
    if dtype.is_complex: continue
    dist.reduce(x := own(), 2); assert same(x, total if rank == 2 else xs[rank])
    dist.all_gather_single(out := empty(18, 4), own()); assert same(out, torch.cat(xs))
    dist.reduce_scatter_single(out := empty(2, 4), own()); assert same(out, total.chunk(3)[rank])
    dist.reduce_scatter(out := empty(2, 4), list(own().chunk(3))); assert same(out, total.chunk(3)[rank])
    dist.gather(own(), outs := [empty(6, 4) for _ in xs] if rank == 1 else None, 1)
    assert all(map(same, outs or (), xs))
    dist.scatter(out := empty(6, 4), xs if rank == 1 else None, 1); assert same(out, xs[rank])
    dist.all_to_all(outs := [empty(2, 4) for _ in xs], list(own().chunk(3)))
    assert same(torch.cat(outs), torch.cat([x.chunk(3)[rank] for x in xs]))
    dist.all_to_all_single(out := empty(3 * rank + 3, 4), own(), [rank + 1] * 3, [1, 2, 3])
    assert same(out, torch.cat([x.split([1, 2, 3])[rank] for x in xs]))
    ring = [dist.P2POp(dist.irecv, out := empty(6, 4), (rank - 1) % 3), dist.P2POp(dist.isend, own(), (rank + 1) % 3)]
    for work in dist.batch_isend_irecv(ring): work.wait()
    assert same(out, xs[rank - 1])

a, b = torch.ones(10**6), torch.ones(3) * rank
works = [dist.all_reduce(x, async_op=True) for x in (a, b)]
while not works[1].is_completed(): pass
assert works[0].get_future().wait()[0] is a and (a == 3).all() and (b == 3).all()
dist.all_reduce(x := torch.tensor(3.0 * rank), Op.AVG); assert x == 3
dist.all_reduce(x := torch.eye(3)[rank].to_sparse()); assert (x.to_dense() == 1).all()
dist.all_gather_object(objects := [None] * 3, {rank}); assert objects == [{0}, {1}, {2}]
pair = dist.new_group([0, 2])
if rank != 1:
    dist.all_reduce(x := torch.tensor(rank + 1), group=pair); assert x == 4
if rank == 2: dist.send(x, 1)
if rank == 1: assert dist.recv(x := torch.tensor(0)) == 2 and x == 4
store = dist.distributed_c10d._get_default_store()
snapshot()
store.add("count", 1)
dist.monitored_barrier()
die_once()
dist.barrier()
print(dist.get_backend(pair if rank != 1 else None), store.add("count", 0))
dist.destroy_process_group()
"""


def test_every_call_for_every_dtype(scripts):
    out = scripts.run(EVERY_CALL, n=3, prelude=WITH_TORCH)
    assert [line.split()[1] for line in out.splitlines()] == ["3"] * 3


@pytest.mark.parametrize("how", ["workers", "fsdp"])
def test_training_has_the_same_bits_under_chaos(scripts, how):
    source = f"sys.argv += ['{how}', '4']\n{LEARNERS}"
    calm = scripts.run(source, prelude="import sys")
    assert scripts.run(source, "--chaos", 2, prelude="import sys") == calm != ""
    assert scripts.status["recoveries"] > 1


def test_openmp_threads_and_torch_save_come_through_a_kill(scripts):
    source = """
    dist.init_process_group("gloo")
    a = torch.rand(600, 600, generator=torch.Generator().manual_seed(0))
    before = (a @ a).sum()
    assert len(os.listdir("/proc/self/task")) > 1
    torch.save(1, f"{rank}.pt")
    snapshot()
    torch.save(torch.load(f"{rank}.pt") + 1, f"{rank}.pt")
    dist.barrier()
    die_once()
    dist.barrier()
    print(dist.get_backend(), before == (a @ a).sum(), torch.load(f"{rank}.pt"), torch.get_num_threads())
    """
    out = scripts.run(source, "-x", "OMP_NUM_THREADS=2", prelude=WITH_TORCH)
    assert out == "gloo tensor(True) 2 2\n" * 2


@pytest.mark.parametrize(
    ("source", "said"),
    [
        ("dist.init_process_group('nccl')", "no 'nccl'; pass backend='gloo'"),
        ("torch.multiprocessing.spawn(print, nprocs=2)", "meshd has started the ranks already"),
        ("import torch.distributed.run as it; it.main(['--standalone', 'absent.py'])", "runs torchrun"),
        ("if __name__ == '__main__':\n  (it := torch.multiprocessing.get_context('spawn').Process(target=dist.init_process_group)).start(); it.join(); sys.exit(it.exitcode)", "is not one of meshd's ranks"),
        ("dist.init_process_group()\ndist.barrier() if rank else dist.all_reduce(torch.ones(1))", "rank 0 waits in all_reduce() of 4 bytes of float32 at"),
    ],
)  # fmt: skip
def test_a_mistake_is_named(scripts, source, said):
    scripts.run(source, prelude=WITH_TORCH, status=1)
    assert said in scripts.err


def test_tensorboard_allows_snapshots_and_saved_models_are_taken_back(scripts):
    source = """
    from safetensors.torch import save_file
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from torch.utils.tensorboard import SummaryWriter
    dist.init_process_group()
    writer = SummaryWriter("events")
    writer.add_scalar("loss", 1, 1)
    snapshot()
    found = sorted({"saved", "scripted", "traced"} & set(os.listdir()))
    torch.jit.save(torch.jit.script(torch.nn.Linear(1, 1)), "scripted")
    torch.jit.trace(torch.nn.Linear(1, 1), torch.ones(1)).save("traced")
    save_file({"weights": torch.ones(1)}, "saved")
    writer.add_scalar("loss", 2, 2)
    die_once()
    writer.close()
    print(found, [it.step for it in EventAccumulator("events").Reload().Scalars("loss")])
    """
    assert scripts.run(source, n=1, prelude=WITH_TORCH) == "[] [1, 2]\n"
    assert "going back to the snapshot" in scripts.err


def test_pytorchs_own_breakpoint_opens(scripts):
    source = "dist.init_process_group(); dist.breakpoint(); pass"
    assert "42" in scripts.run(source, prelude=WITH_TORCH, stdin=b"p 6 * 7\nc\n")
