"""The daemon's part of an export: `run.json`, and every rank's history."""

import io
import json
import platform
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from typing import Any

import msgspec

from meshd import limits
from meshd.daemon.driver import Driver
from meshd.daemon.storage.disk import PARTIAL, Disk
from meshd.errors import InputError
from meshd.program.history import write_history
from meshd.program.spec import Spec

VERSION = 1
RUN_FILE = "run.json"
_MAX_SOURCES_BYTES = 1 << 20
_SOURCE_SUFFIXES = {".py", ".c", ".h", ".toml"}


async def write_record(driver: Driver, folder: Path, disk: Disk) -> None:
    status, commit = msgspec.to_builtins(driver.status()), driver.group.commit
    libraries, seconds = set(driver.local.libraries), round(time.monotonic() - driver.opened_s, 3)

    def write() -> None:
        if commit:
            text = io.StringIO(newline="")
            write_history(
                text, ({n: it.points() for n, it in one.curves.items()} for one in commit.snapshots)
            )
            write_whole(folder / "history.csv", text.getvalue())
        record = _record_of(driver.spec, status, libraries, seconds)
        write_whole(
            folder / RUN_FILE, msgspec.json.format(msgspec.json.encode(record)).decode() + "\n"
        )

    try:
        await disk.offload(write)
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {limits.explain(error)}") from None


def write_whole(path: Path, text: str) -> None:
    (partial := path.with_name(PARTIAL)).write_text(text, "utf-8", newline="")
    partial.replace(path)


def _record_of(spec: Spec, status: Any, libraries: set[str], seconds: float) -> dict[str, Any]:
    def spelled(timestamp: float) -> str:
        return datetime.fromtimestamp(timestamp, UTC).isoformat(timespec="milliseconds")

    now = time.time()
    return _encodable({
        "version": VERSION,
        "program": spec.manifest.name,
        "folder": spec.source,
        "settings": spec.settings,
        "size": spec.size,
        "steps": spec.steps,
        "versions": _versions(libraries),
        "times": {"began": spelled(now - seconds), "ended": spelled(now), "seconds": seconds},
        "status": status,
        "inputs": spec.inputs,
        "files": spec.files,
        "sources": _sources(spec),
    })  # fmt: skip


def _encodable(record: dict[str, Any]) -> dict[str, Any]:
    """A path need not be UTF-8."""
    return dict(json.loads(json.dumps(record, ensure_ascii=False).encode(errors="replace")))


def _versions(libraries: Iterable[str]) -> dict[str, str]:
    from importlib import metadata

    def distributions_of(module: str) -> list[str]:
        """The search reads every package's list of files, so it is only for names such as `cv2`."""
        if module in sys.stdlib_module_names:
            return []
        return [module] if any(metadata.distributions(name=module)) else search().get(module, [])

    search = cache(metadata.packages_distributions)
    modules = sorted({"meshd", "numpy", *libraries})
    versions = {"python": platform.python_version(), "machine": platform.machine()}
    return versions | {
        name: metadata.version(name) for it in modules for name in distributions_of(it)
    }


def _sources(spec: Spec) -> dict[str, str]:
    """So that `meshd diff` can show the lines that differ."""
    sources, room_bytes = {}, _MAX_SOURCES_BYTES
    for name in spec.files:
        with suppress(OSError):
            path = Path(spec.image, name)
            if path.suffix in _SOURCE_SUFFIXES and path.stat().st_size <= room_bytes:
                sources[name] = path.read_text("utf-8", "replace")
                room_bytes -= path.stat().st_size
    return sources
