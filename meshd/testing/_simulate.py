"""`meshd sim`, for pytest."""

import json
import os
import subprocess
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from meshd.errors import Error, InputError
from meshd.program.documents import plain
from meshd.program.settings import flatten
from meshd.text import finding_text
from meshd.worker.process import ENVIRONMENT


@dataclass(frozen=True)
class Report:
    seeds: int
    faults: Mapping[str, int]
    """How many of each kind fired."""
    digest: str | None
    """Of the run without faults, as `meshd run` shows it."""
    metrics: Mapping[str, float]
    """The last values of the run without faults."""


def simulate(
    program: str | os.PathLike[str],
    members: int = 1,
    *,
    steps: int | None = None,
    seeds: int = 30,
    hosts: int = 1,
    config: dict[str, Any] | None = None,
    faults: Iterable[str] | None = None,
    ops: Iterable[int] = (),
) -> Report:
    """Try seeds 0 to `seeds` - 1 on a catalog program or a program folder.

    A finding raises AssertionError, which tells the cause and the command that replays it.
    """
    __tracebackhide__ = True
    flags = [f"-n{members}", f"--seeds={seeds}", *(f"--op={op}" for op in ops)]
    if hosts != 1:
        flags.append(f"--hosts={hosts}")
    if steps is not None:
        flags.append(f"--steps={steps}")
    if faults is not None:
        flags.append(
            f"--faults={faults if isinstance(faults, str) else ','.join(faults) or 'none'}"
        )
    flags += (f"--set={k}={_toml(v)}" for k, v in flatten(plain(config or {}, "config")).items())
    # In a process of its own, because it takes over the clock and needs a worker's environment.
    done = subprocess.run(
        [sys.executable, "-P", "-m", "meshd", "sim", "--json", *flags, "--", os.fspath(program)],
        stdin=subprocess.DEVNULL, capture_output=True, text=True, env=os.environ | ENVIRONMENT,
    )  # fmt: skip
    if not done.stdout.strip():
        error = InputError if done.returncode == 2 else Error
        raise error(done.stderr.strip().removeprefix("meshd: "))
    result = json.loads(done.stdout.splitlines()[-1])
    if result["findings"]:
        raise AssertionError(
            "meshd sim found:\n" + "\n".join(map(finding_text, result["findings"]))
        )
    metrics = {name: float("nan" if v is None else v) for name, v in result["metrics"].items()}
    return Report(result["seeds"], result["faults"], result["digest"], metrics)


def _toml(value: object) -> str:
    match value:
        case list():
            return f"[{', '.join(map(_toml, value))}]"
        case dict():
            return f"{{{', '.join(f'{_toml(k)} = {_toml(v)}' for k, v in value.items())}}}"
        case float():
            return repr(value)
    return json.dumps(value, ensure_ascii=False)
