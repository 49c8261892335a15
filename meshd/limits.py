"""What the system lets this process have: resource limits, and those of its control groups."""

import errno
import math
import mmap
import os
import resource
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from meshd import slurm
from meshd.text import name_bytes

# The kernel lowers it to its own limit. `socket.SOMAXCONN` is only 128 in some builds of Python.
LISTEN_BACKLOG = 4096

_SELF = Path("/proc/self")


def raise_descriptor_limit() -> None:
    """A group of 64 needs more than the customary 1,024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def _soft_limit(kind: int) -> int:
    soft, _ = resource.getrlimit(kind)
    return sys.maxsize if soft == resource.RLIM_INFINITY else soft


def file_bytes() -> int:
    return _soft_limit(resource.RLIMIT_FSIZE)


def free_address_bytes() -> int:
    """How much more this process may map."""
    if (limit := _soft_limit(resource.RLIMIT_AS)) == sys.maxsize:
        return limit
    mapped_pages = int((_SELF / "statm").read_text().split()[0])
    return max(0, limit - mapped_pages * mmap.PAGESIZE)


# Naming the limit behind an error.


def name_file_limit() -> str:
    return f"the limit of {name_bytes(file_bytes())} on a file's size; raise `ulimit -f`"


def name_address_limit() -> str | None:
    if (limit := _soft_limit(resource.RLIMIT_AS)) == sys.maxsize:
        return None
    return f"the limit of {name_bytes(limit)} on a process's address space; raise `ulimit -v`"


def explain(error: OSError) -> str:
    """The system's own words, and the limit that caused the error, if one did."""
    reason, limit = error.strerror or str(error), None
    match error.errno:
        case errno.EFBIG if file_bytes() < sys.maxsize:
            limit = name_file_limit()
        case errno.ENOMEM:
            limit = name_address_limit()
        case errno.EMFILE | errno.ETOOMANYREFS:
            count = _soft_limit(resource.RLIMIT_NOFILE)
            limit = f"the limit of {count:,} open files; raise `ulimit -n`"
        case errno.EAGAIN:
            limit = "the limit on processes; raise `ulimit -u`, or the control group's `pids.max`"
    return f"{reason}, which is past {limit}" if limit else reason


# Control groups. See cgroups(7).


def memory_bytes(process: Path = _SELF) -> int:
    """The machine's memory, or the lowest limit of Slurm or of a control group that we are in."""
    found = [os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE, slurm.memory_bytes() or sys.maxsize]
    for folder in _control_groups("memory", process):
        for name in ("memory.max", "memory.limit_in_bytes"):  # versions 2 and 1
            with suppress(OSError, ValueError):  # it is absent, or says "max"
                found.append(int((folder / name).read_text()))
    return min(found)


@cache
def cpu_quota(process: Path = _SELF) -> float:
    """How many cores' worth of time our control groups allow."""
    found = [math.inf]
    for folder in _control_groups("cpu", process):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):  # versions 2 and 1
            with suppress(OSError, ValueError):  # it is absent, or says "max"
                words = " ".join((folder / name).read_text() for name in names).split()
                quota_us, period_us = map(int, words)
                if quota_us > 0:
                    found.append(quota_us / period_us)
    return min(found)


def cores() -> int:
    """How many processes can run at once without being throttled."""
    return max(1, int(min(len(os.sched_getaffinity(0)), cpu_quota(), slurm.cpus() or math.inf)))


def _control_groups(controller: str, process: Path) -> Iterator[Path]:
    """The folder of each control group that we are in, and of each one above it."""
    try:
        memberships = os.fsdecode((process / "cgroup").read_bytes()).splitlines()
        mounts = os.fsdecode((process / "mountinfo").read_bytes()).splitlines()
    except FileNotFoundError:  # a kernel without them
        return
    paths = {}
    for line in memberships:
        _, controllers, path = line.split(":", 2)
        if not controllers:
            paths["cgroup2"] = Path(path)
        elif controller in controllers.split(","):
            paths["cgroup"] = Path(path)
    for line in mounts:
        fields = line.split(" ")
        root, mount_point, kind, options = fields[3], fields[4], fields[-3], fields[-1]
        has_controller = kind == "cgroup2" or controller in options.split(",")
        if kind in paths and has_controller and paths[kind].is_relative_to(root):
            own = paths[kind].relative_to(root)
            yield from (mount_point / group for group in (own, *own.parents))
