"""`python -m meshd.replay FOLDER [--pdb]`, in a worker's environment."""

import faulthandler
import os
import sys
import traceback
from pathlib import Path

import trio

from meshd.core.commits import Commit
from meshd.daemon.adoption import checkpoints_at, read_any
from meshd.daemon.commit_store import CommitStore, Pin
from meshd.daemon.replays import read_replay
from meshd.daemon.storage.disk import Disk
from meshd.errors import Error, InputError
from meshd.mailbox.region import Budget
from meshd.replay import OWN_STATUS
from meshd.replay.group import ReplayedGroup
from meshd.text import printable
from meshd.worker.awaiting import in_our_words
from meshd.worker.troubles import programs_part


def _say(text: str) -> None:
    print(f"meshd: {printable(text)}", file=sys.stderr, flush=True)


def _replay(folder: Path, opens_debugger: bool) -> int:
    replay, kept = read_replay(folder), Pin(CommitStore(Budget(None)))
    if not replay.spec.is_compiled:
        faulthandler.enable(all_threads=False)
    commit: Commit = trio.run(read_any, checkpoints_at(folder), kept, Disk(), _say)
    _say(f"replaying {replay.spec.name} from step {commit.step}, with {replay.spec.image}")
    group = ReplayedGroup(replay, commit, kept.store)
    try:
        group.run()
    except BaseException as raised:
        error = in_our_words(raised)
        frames = programs_part(error)
        if isinstance(error, InputError) and not frames:
            raise
        who = "the group" if group.rank is None else f"rank {group.rank}"
        _say(f"{who} failed at step {group.step}:")
        traceback.print_exception(type(error), error, frames)
        if opens_debugger and frames:
            import pdb

            pdb.post_mortem(frames)
        elif opens_debugger:
            _say("no Python code of the program was running, so there is nothing for --pdb to open")
        return 1
    _say(
        f"it came to step {group.step}, and did not fail again. Unless you have mended it, the "
        "cause lies outside its arrays: in an attribute, the clock, a file or the machine. "
        f"The first time:\n{replay.error}"
    )
    return 0


def main() -> None:
    sys.dont_write_bytecode = True
    os.environ.pop("LD_PRELOAD", None)  # the compiler must do without a sanitizer
    try:
        status = _replay(Path(sys.argv[1]), "--pdb" in sys.argv[2:])
    except Error as error:
        _say(str(error))
        status = 2
    sys.stdout.flush()
    os._exit(OWN_STATUS + status)  # without waiting for the program's threads


main()
