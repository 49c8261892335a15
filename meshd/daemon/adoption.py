"""`--from`: a new run that begins with a checkpoint's arrays and step, under any code and settings.

The new code is launched once on a fresh view, and runs its init. The checkpoint's arrays then take
the place of those with the same names, wherever they lie in the view.
"""

from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from meshd.core.commits import Commit
from meshd.core.finite import is_finite
from meshd.daemon.commit_store import Draft, Pin, pieces_of
from meshd.daemon.resizing import at_size
from meshd.daemon.storage.checkpoints import checkpoints_in, read_commit
from meshd.daemon.storage.disk import Disk
from meshd.errors import Code, Error, InputError
from meshd.mailbox.view import Array
from meshd.program.spec import Spec
from meshd.worker.snapshot import Snapshot

_MAX_NAMED = 10


def checkpoints_at(path: Path) -> list[Path]:
    """The newest first."""
    try:
        if path.is_file():
            return [path]
        if found := checkpoints_in(path):
            return found
    except (OSError, ValueError) as error:
        raise InputError(f"--from: cannot read {path}: {error}") from None
    what = "holds no checkpoint; a run saves them with --checkpoints"
    raise InputError(
        f"--from: {path} {what if path.exists() else 'does not exist'}", Code.NOT_FOUND
    )


async def read_any(paths: list[Path], kept: Pin, disk: Disk, log: Callable[[str], None]) -> Commit:
    """The first that is sound."""
    for path in paths:
        draft = Draft(kept.store)
        try:
            commit = await read_commit(path, draft, disk, lambda contents: None)
            draft.publish(kept, pieces_of(commit.snapshots))
            return commit
        except (Error, MemoryError):
            raise
        except Exception as error:
            reason = str(error) or type(error).__name__
            trouble = f"{path} is damaged, or is no checkpoint: {reason}"
            if path is paths[-1]:
                raise InputError(trouble) from None
            log(f"{trouble}; passing over it")
        finally:
            draft.discard()
    raise InputError("there is no checkpoint")


async def adopt(
    old: Commit, fresh: Commit, spec: Spec, kept: Pin, disk: Disk, log: Callable[[str], None]
) -> Commit:
    """`kept` has the pieces of `old`. Those of `fresh` are in the same store."""
    if spec.steps is not None and old.step > spec.steps:
        raise InputError(f"--from: the checkpoint is at step {old.step}, past --steps {spec.steps}")
    local = [it.name for it in old.snapshots[0].arrays if it.local]
    wanted = {it.name for it in fresh.snapshots[0].arrays}
    if len(old.snapshots) != spec.size and (own := [it for it in local if it in wanted]):
        raise InputError(
            f"--from: each of the checkpoint's {len(old.snapshots)} members has its own "
            f"{_listed(own)}, so it does not fit -n {spec.size}"
        )
    old = await at_size(old, spec.size, kept, disk.offload)
    pairs = list(zip(old.snapshots, fresh.snapshots, strict=True))
    if misfits := list(dict.fromkeys(text for pair in pairs for text in _misfits(*pair))):
        raise InputError(f"--from: the checkpoint does not fit: {'; '.join(misfits[:_MAX_NAMED])}")
    snapshots = tuple(_merged(*pair) for pair in pairs)
    had, has = ({it.name for it in snapshot.arrays} for snapshot in (pairs[0][0], snapshots[0]))
    if gained := sorted(has - had):
        log(f"warning: the checkpoint lacks {_listed(gained)}, which starts as init has left it")
    if lost := sorted(had - has):
        log(f"warning: the program lacks {_listed(lost)} of the checkpoint, which is left out")
    if not is_finite(old.snapshots):
        log("warning: the checkpoint has values that are not finite; an older one may have none")
    kept.keep_only(pieces_of(snapshots))
    log(f"starting from the checkpoint of step {old.step}")
    return Commit(0, snapshots)


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _MAX_NAMED} more" if len(names) > _MAX_NAMED else ""
    return f"array {', '.join(map(repr, names[:_MAX_NAMED]))}{more}"


def _form(array: Array) -> str:
    kind = "local " if array.local else "" if array.replicated else "split "
    return f"{kind}{array.dtype} {array.whole_shape}"


def _misfits(old: Snapshot, fresh: Snapshot) -> list[str]:
    """What lies outside the view may change its shape. Its keeper judges that."""
    was = {array.name: array for array in old.arrays}
    return [
        f"array {now.name!r} was {_form(was[now.name])} and is {_form(now)}"
        for now in fresh.arrays
        if now.in_view and now.name in was and _form(was[now.name]) != _form(now)
    ]


def _merged(old: Snapshot, fresh: Snapshot) -> Snapshot:
    goes_on = replace(old, finished=False, reads_steps=False)
    has_keeper = not all(array.in_view for array in fresh.arrays)
    if has_keeper and all(array.in_view for array in old.arrays):
        return goes_on  # an older meshd kept it all in the view, and the keeper knows how
    arrays = [array for array in fresh.arrays if array.in_view]
    if has_keeper:
        shift = fresh.view_bytes - old.view_bytes
        arrays += (replace(it, offset=it.offset + shift) for it in old.arrays if not it.in_view)
    digests, row_sums = fresh.digests | old.digests, fresh.row_sums | old.row_sums
    return replace(
        goes_on,
        view_bytes=fresh.view_bytes,
        arrays=tuple(arrays),
        digests={it.name: digests[it.name] for it in arrays},
        row_sums={name: row_sums[name] for name in fresh.row_sums},
        counters={name: old.counters.get(name, count) for name, count in fresh.counters.items()},
        gaps=fresh.gaps,
        not_finite={name: it for name, it in old.not_finite.items() if name in fresh.digests},
        may_be_infinite=tuple(dict.fromkeys(old.may_be_infinite + fresh.may_be_infinite)),
    )
