"""Our `ProcessGroup`. Its methods' names and arguments are PyTorch's."""

import pickle
from collections.abc import Iterable, Sequence
from datetime import timedelta
from math import prod
from typing import Any

import torch
import torch.distributed as dist

from meshd.script import marks, requests
from meshd.script.distributed.tensors import (
    Flat,
    after_reducing,
    before_reducing,
    fold_for,
    name_of,
)
from meshd.script.engine import engine
from meshd.script.requests import ANY, Task
from meshd.script.team import Team, derive_context, split

Steps = requests.Work[Any]
Tensor = Any
Tensors = Sequence[Tensor]

_DEFAULT_OP = dist.ReduceOp.SUM
_made: dict[tuple[object, ...], int] = {}  # how often each group has been, by its name and ranks


class Work(dist.Work):  # type: ignore[misc]
    """It moves only while the rank is in some call of ours."""

    def __init__(self, task: Task[Any], tensors: Tensors) -> None:
        super().__init__()
        if task.error:  # its arguments were refused
            raise task.error
        self._task, self._tensors = task, list(tensors)

    def wait(self, timeout: timedelta | None = None) -> bool:
        task = self._task
        engine.wait(lambda: task.done, timeout.total_seconds() if timeout else None)
        if not task.done:
            raise RuntimeError(f"the operation did not end within {timeout}")
        task.outcome()
        return True

    def is_completed(self) -> bool:
        return (
            engine.choose(lambda: [0] * self._task.done, blocks=False, has_rivals=False) is not None
        )

    def is_success(self) -> bool:
        return self._task.error is None

    def result(self) -> list[Tensor]:
        self.wait()
        return self._tensors

    def get_future(self) -> Any:
        """This waits, since whoever waits for the future would make no call of ours."""
        future = torch.futures.Future()
        future.set_result(self.result())
        return future

    def _source_rank(self) -> int:
        self.wait()
        return int(self._task.result)

    source_rank = _source_rank


def _members(rank: int, size: int, ranks: Sequence[int]) -> tuple[int, ...]:
    """Their ranks in the whole group."""
    if size == 1:
        return (engine.rank,)
    if not ranks and (rank, size) != (engine.rank, engine.size):
        raise RuntimeError(
            f"init_process_group was given rank {rank} of {size}, but this is rank {engine.rank} "
            f"of {engine.size}; leave both out, or take them from RANK and WORLD_SIZE"
        )
    return tuple(ranks or range(size))


def _op_of(options: Any) -> Any:
    return getattr(options, "reduceOp", _DEFAULT_OP if options is None else options)


def _root_of(options: Any) -> int:
    return int(getattr(options, "rootRank", options or 0))


def _listed(tensors: Any) -> Tensors:
    return [tensors] if isinstance(tensors, torch.Tensor) else tensors


class ProcessGroup(dist.ProcessGroup):  # type: ignore[misc]
    def __init__(self, store: Any, rank: int, size: int, ranks: Sequence[int], name: str) -> None:
        super().__init__(rank, size)
        members = _members(rank, size, ranks)
        _made[name, members] = count = _made.get((name, members), 0) + 1
        self._context = derive_context("torch", name, members, count)
        self._team = Team(self._context, members, has_rounds=not ranks and size == engine.size)
        self._store, self._name, self._description = store, name, ""
        self._open: list[Task[Any]] = []  # its collectives that may not have ended
        engine.wait(lambda: True)  # a place for a snapshot, after the script's imports

    # What PyTorch asks of any group.

    _device_types = property(lambda self: [torch.device("cpu")])

    def getBackendName(self) -> str:
        return "meshd"  # with "gloo", DDP would look for gloo's own object

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def get_group_store(self) -> Any:
        return self._store

    def shutdown(self) -> None:
        engine.wait(lambda: all(task.done for task in self._open))

    def abort(self) -> None:
        self._open.clear()

    def _start(self, steps: Steps, results: Tensors) -> Work:
        task = engine.start(steps)
        self._open = [it for it in (*self._open, task) if not it.done]
        return Work(task, results)

    def _all(self, parts: Iterable[Steps]) -> Steps:
        """Each takes its place in the order of collectives now."""
        yield (tasks := [engine.spawn(part) for part in parts])
        for task in tasks:
            task.outcome()

    def _move(
        self, text: str, sends: Iterable[tuple[int, Tensor]], receives: Iterable[tuple[int, Tensor]]
    ) -> Steps:
        outgoing = [(to, Flat(tensor)) for to, tensor in sends]
        landings = [(source, Flat(tensor)) for source, tensor in receives]
        yield from self._team.begin(text).exchange(
            [(to, flat.bytes, flat.marks) for to, flat in outgoing],
            [(source, flat.bytes, flat.marks) for source, flat in landings],
        )
        for _, flat in landings:
            flat.landed()

    def _one_each(self, tensors: Tensors) -> list[tuple[int, Tensor]]:
        if len(tensors) != self.size():
            raise ValueError(
                f"expected {self.size()} tensors, one for each rank, not {len(tensors)}"
            )
        return list(enumerate(tensors))

    def _blocks(self, flat: Flat, tensor: Tensor, rows: Sequence[int] = ()) -> list[memoryview]:
        """One for each rank: equal ones, or else with so many rows."""
        size, total = self.size(), len(flat.bytes)
        if rows and len(rows) == size and sum(rows) == len(tensor):
            return split(flat.bytes, [n * prod(tensor.shape[1:]) * tensor.itemsize for n in rows])
        if rows or tensor.numel() % size:
            how = f"{list(rows)} rows" if rows else "equal parts"
            raise ValueError(
                f"a tensor of shape {list(tensor.shape)} does not split into {how} for {size} ranks"
            )
        return split(flat.bytes, [total // size] * size)

    # Reductions.

    def _allreduce(self, tensor: Tensor, op: Any) -> Steps:
        name = name_of(op)
        if tensor.is_sparse:
            yield from self._sum_sparse(tensor, name)
            return
        if name == "PREMUL_SUM":
            tensor.data.copy_(before_reducing(tensor, op))
        flat, fold = Flat(tensor), fold_for(name, tensor.dtype)
        yield from self._team.allreduce(f"all_reduce({name})", flat.bytes, flat.bytes, fold)
        flat.landed()
        after_reducing(tensor, name, self.size())

    def _sum_sparse(self, tensor: Tensor, name: str) -> Steps:
        if name != "SUM":
            raise RuntimeError(f"sparse tensors can be summed, but not reduced by {name}")
        everyone, data = range(self.size()), pickle.dumps(tensor.detach().coalesce())
        came = yield from self._team.begin("all_reduce(sparse)").exchange(
            [(to, data, 0) for to in everyone], [(source, None, 0) for source in everyone]
        )
        first, *rest = map(pickle.loads, came)
        with torch.no_grad():
            tensor.copy_(sum(rest, first).coalesce())

    def allreduce(self, tensors: Any, opts: Any = None, op: Any = None) -> Work:
        tensors, op = _listed(tensors), op or _op_of(opts)
        if len(tensors) == 1:
            return self._start(self._allreduce(tensors[0], op), tensors)
        return self._start(self._all(self._allreduce(it, op) for it in tensors), tensors)

    allreduce_coalesced = allreduce

    def _reduce(self, tensor: Tensor, op: Any, root: int) -> Steps:
        name, flat = name_of(op), Flat(before_reducing(tensor, op))
        call = self._team.begin(f"reduce({name}, dst={root})")
        total = yield from call.reduce(flat.bytes, fold_for(name, tensor.dtype), root)
        if self.rank() == root:
            self._store_result(tensor, total, name)

    def _store_result(self, tensor: Tensor, total: memoryview, name: str) -> None:
        if (flat := Flat(tensor)).bytes:
            flat.bytes[:] = total
            flat.landed()
            after_reducing(tensor, name, self.size())

    def reduce(self, tensors: Tensors, opts: Any = None) -> Work:
        return self._start(self._reduce(tensors[0], _op_of(opts), _root_of(opts)), tensors)

    def _reduce_scatter(self, output: Tensor, inputs: Tensor | Tensors, op: Any) -> Steps:
        name, given = name_of(op), _listed(inputs)
        flats = [Flat(before_reducing(tensor, op)) for tensor in given]
        if given is inputs:
            parts = [flat.bytes for _, flat in self._one_each(flats)]
        else:
            parts = self._blocks(flats[0], inputs)
        if len(parts[self.rank()]) != output.nbytes or any(
            it.dtype != output.dtype for it in given
        ):
            raise ValueError(
                "reduce_scatter's output must have the size and dtype of its rank's part"
            )
        call = self._team.begin(f"reduce_scatter({name})")
        total = yield from call.reduce_scatter(parts, fold_for(name, output.dtype))
        self._store_result(output, total, name)

    def reduce_scatter(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        pairs = zip(outputs, inputs, strict=True)
        return self._start(
            self._all(self._reduce_scatter(*it, _op_of(opts)) for it in pairs), outputs
        )

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self._start(self._reduce_scatter(output, input, _op_of(opts)), [output])

    reduce_scatter_single_coalesced = reduce_scatter_tensor_coalesced = reduce_scatter
    _reduce_scatter_base = reduce_scatter_single

    # Moves.

    def broadcast(self, tensors: Any, opts: Any = None, root: int | None = None) -> Work:
        tensors, root = _listed(tensors), _root_of(opts) if root is None else root
        sends = [(to, tensors[0]) for to in self._team.others] if self.rank() == root else []
        receives = [] if self.rank() == root else [(root, tensors[0])]
        return self._start(self._move(f"broadcast(src={root})", sends, receives), tensors)

    def _allgather(self, outputs: Tensors, tensor: Tensor) -> Steps:
        sends = [(to, tensor) for to in range(self.size())]
        return self._move("all_gather()", sends, self._one_each(outputs))

    def allgather(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        if isinstance(inputs, torch.Tensor):
            outputs, inputs = [outputs], [inputs]
        return self._start(self._allgather(outputs[0], inputs[0]), outputs[0])

    def allgather_coalesced(
        self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None
    ) -> Work:
        parts = (self._allgather([it[at] for it in outputs], x) for at, x in enumerate(inputs))
        return self._start(self._all(parts), [tensor for it in outputs for tensor in it])

    def _allgather_into(self, output: Tensor, tensor: Tensor) -> Steps:
        own, whole = Flat(tensor), Flat(output)
        if output.dtype != tensor.dtype or output.numel() != tensor.numel() * self.size():
            raise ValueError(
                f"the output must have the input's dtype, and {self.size()} times its size"
            )
        yield from self._team.begin("all_gather()").exchange(
            [(to, own.bytes, own.marks) for to in range(self.size())],
            [(source, part, own.marks) for source, part in enumerate(self._blocks(whole, output))],
        )
        whole.landed()

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self._start(self._allgather_into(output, input), [output])

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        pairs = zip(outputs, inputs, strict=True)
        return self._start(self._all(self._allgather_into(*pair) for pair in pairs), outputs)

    _allgather_base, allgather_into_tensor_coalesced = (
        all_gather_single,
        all_gather_single_coalesced,
    )

    def gather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None) -> Work:
        root = _root_of(opts)
        receives = self._one_each(outputs[0]) if self.rank() == root else []
        steps = self._move(f"gather(dst={root})", [(root, inputs[0])], receives)
        return self._start(steps, [tensor for _, tensor in receives])

    def scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any = None) -> Work:
        root = _root_of(opts)
        sends = self._one_each(inputs[0]) if self.rank() == root else []
        return self._start(self._move(f"scatter(src={root})", sends, [(root, outputs[0])]), outputs)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        steps = self._move("all_to_all()", self._one_each(inputs), self._one_each(outputs))
        return self._start(steps, outputs)

    def _alltoall_single(self, output: Tensor, tensor: Tensor, *rows: Sequence[int]) -> Steps:
        ours, theirs = Flat(tensor), Flat(output)
        if tensor.untyped_storage().data_ptr() == output.untyped_storage().data_ptr():
            ours = Flat(tensor.clone())
        sends, receives = self._blocks(ours, tensor, rows[1]), self._blocks(theirs, output, rows[0])
        yield from self._team.begin("all_to_all()").exchange(
            [(to, part, ours.marks) for to, part in enumerate(sends)],
            [(source, part, theirs.marks) for source, part in enumerate(receives)],
        )
        theirs.landed()

    def all_to_all_single(
        self, output: Tensor, input: Tensor, output_rows: Sequence[int], input_rows: Sequence[int],
        opts: Any = None,
    ) -> Work:  # fmt: skip
        return self._start(self._alltoall_single(output, input, output_rows, input_rows), [output])

    alltoall_base = all_to_all_single

    def barrier(self, opts: Any = None) -> Work:
        """As gloo's does, it also waits for the group's earlier collectives."""
        earlier = [task for task in self._open if not task.awaited_by]

        def steps() -> Steps:
            yield from self._team.barrier("barrier()")
            yield [task for task in earlier if not task.awaited_by]

        return self._start(steps(), [])

    def monitored_barrier(
        self, timeout: timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        """With PyTorch's default of half an hour, a deadlock is named at once instead."""
        self.barrier().wait(timeout if timeout and timeout < timedelta(minutes=30) else None)

    # Messages.

    def _send(self, tensor: Tensor, dst: int, tag: int) -> Steps:
        flat, to = Flat(tensor), self._peer(dst, tag)
        if engine.sync_sends:
            yield engine.send_synchronously(to, self._context, tag, flat.marks, flat.bytes)
        else:
            yield (engine.send(to, self._context, tag, flat.marks, flat.bytes),)

    def _receive(self, tensor: Tensor, src: int | None, tag: int) -> Steps:
        flat, source = Flat(tensor), self._peer(src, tag)
        yield (receive := engine.receive(source, self._context, tag, flat.bytes),)
        letter = receive.letter
        sender = self._team.ranks.index(letter.source)
        if letter.size > len(flat.bytes) or marks.dtypes_differ(letter.marks, flat.marks):
            raise RuntimeError(
                f"rank {sender} sent {letter.size:,} bytes of {marks.name_dtype(letter.marks)}, "
                f"and this expects {len(flat.bytes):,} bytes of {marks.name_dtype(flat.marks)}"
            )
        flat.landed()
        return sender

    def _peer(self, rank: int | None, tag: int) -> int:
        if tag < 0 or not 0 <= (rank or 0) < self.size():
            raise ValueError(f"there is no rank {rank} with tag {tag} in a group of {self.size()}")
        return ANY if rank is None else self._team.ranks[rank]

    def send(self, tensors: Tensors, dst: int, tag: int = 0) -> Work:
        return Work(engine.start(self._send(tensors[0], dst, tag)), tensors)

    def recv(self, tensors: Tensors, src: int | None, tag: int = 0) -> Work:
        return Work(engine.start(self._receive(tensors[0], src, tag)), tensors)

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> Work:
        return self.recv(tensors, None, tag)
