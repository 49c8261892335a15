"""Runs the script as Python itself would, as `__main__`, and reports how it ended."""

import atexit
import builtins
import os
import sys
from importlib.machinery import SourceFileLoader
from types import ModuleType, TracebackType

from meshd import native
from meshd.script import libraries, places, streams
from meshd.script.engine import engine
from meshd.script.rank import Rank
from meshd.script.snapshot.changes import journal

# Audit events that come just before a thread or a process starts.
_STARTS = (
    "_thread.start_new_thread", "_thread.start_joinable_thread", "os.forkpty",
    "os.posix_spawn", "os.system", "subprocess.Popen",
)  # fmt: skip


def main(channel_fd: int, lifeline_fd: int, words: list[str]) -> None:
    streams.install()
    rank = Rank(channel_fd, lifeline_fd)
    atexit.register(rank.end)  # first, so that it runs last
    os.register_at_fork(after_in_child=_refuse_calls)
    libraries.install(rank)
    on_start = dict.fromkeys(_STARTS, lambda *arguments: rank.offer_to_pause(forks=False))
    on_start["os.fork"] = lambda *arguments: rank.offer_to_pause(forks=True)
    native.watch_audit_events(journal.install() | on_start)
    try:
        _run(words)
    except SystemExit as leaving:
        code = leaving.code
        if status := code & 0xFF if isinstance(code, int) else int(code is not None):
            said = rank.fail(status, f"exited with status {status}")
            sys.exit(code if said else status)
    except BaseException as error:
        error.__traceback__ = _scripts_part(error.__traceback__)
        text = str(error).partition("\n")[0]
        if isinstance(error, ModuleNotFoundError):
            text += f", in {sys.executable}. For another Python, name it before the script"
        status = 130 if isinstance(error, KeyboardInterrupt) else 1
        if rank.fail(status, f"raised {type(error).__name__}{text and ': '}{text}"):
            sys.excepthook(type(error), error, error.__traceback__)
        sys.exit(status)


def _refuse_calls() -> None:
    engine.endpoint.is_quiet = False
    engine.refusal = libraries.NOT_A_RANK


def _run(words: list[str]) -> None:
    sys.modules["meshd.script.boot"] = sys.modules["__main__"]
    sys.modules["__main__"] = module = ModuleType("__main__")
    vars(module).update(__builtins__=builtins, __annotations__={})
    path = os.path.abspath(words[0])
    is_module = words[0] == "-m"
    sys.argv[:] = ["-m", *words[2:]] if is_module else words
    if is_module or os.path.isdir(path) or path.endswith((".pyz", ".zip")):
        import runpy

        sys.path.insert(0, os.getcwd() if is_module else path)
        runpy._run_module_as_main(words[1] if is_module else "__main__", is_module)  # type: ignore[attr-defined]
        return
    if not sys.flags.safe_path:
        sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    loader = SourceFileLoader("__main__", path)
    vars(module).update(__file__=path, __cached__=None, __loader__=loader)
    exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), vars(module))


def _scripts_part(traceback: TracebackType | None) -> TracebackType | None:
    """Without our frames, which would only stand between the user and their line."""
    kept = []
    while traceback:
        if not places.is_ours(traceback.tb_frame.f_code.co_filename):
            kept.append(traceback)
        traceback = traceback.tb_next
    for entry in reversed(kept):
        entry.tb_next, traceback = traceback, entry
    return traceback
