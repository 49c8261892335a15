"""Launch lines for `meshd exec`, Open MPI and torchrun. The last two probe every interface, so each
gets a network namespace that has only loopback."""

import os
import sys
from pathlib import Path

OPEN_MPI = Path(sys.prefix, "openmpi")

# Its first argument says whether to print the clock's nanoseconds as the command starts.
_ISOLATE = """
import fcntl, os, socket, struct, sys, time
SIOCSIFFLAGS, IFF_UP = 0x8914, 1
fcntl.ioctl(socket.socket(), SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
socket.sethostname("localhost")
if sys.argv[1] == "timed":
    print(time.perf_counter_ns(), flush=True)
os.execvp(sys.argv[2], sys.argv[2:])
"""
_CROWDED = "--oversubscribe", "--bind-to", "none", "--mca", "mpi_yield_when_idle", "1"


def isolated(*command, timed=False):
    unshare = "unshare", "--net", "--uts", *(["--map-root-user"] if os.getuid() else [])
    return [*unshare, sys.executable, "-c", _ISOLATE, "timed" if timed else "", *command]


def mpirun_line(ranks, *, transport="shared memory", timed=False):
    btl = {"shared memory": "self,vader", "TCP": "self,tcp"}[transport]  # 5.0 calls vader "sm" too
    ours = [f"LD_LIBRARY_PATH={OPEN_MPI}/lib", f"PATH={OPEN_MPI}/bin:{os.environ['PATH']}"]
    line = isolated(
        *("mpirun", "--allow-run-as-root", "-n", str(ranks), "--timeout", "600"),
        *(_CROWDED if ranks > len(os.sched_getaffinity(0)) else ()),
        *("--mca", "pml", "ob1", "--mca", "btl", btl, "--mca", "btl_tcp_if_include", "lo"),
        timed=timed,
    )
    return ["env", *(ours if OPEN_MPI.exists() else ()), *line]


def exec_line(ranks, *options, timed=False):
    """When it is timed, it is isolated as its peers are."""
    line = [sys.executable, "-m", "meshd", "exec", "-n", str(ranks), *options]
    return isolated(*line, timed=True) if timed else line


def torchrun_line(ranks, *options, timed=False):
    torchrun = sys.executable, "-m", "torch.distributed.run", "--standalone"
    return isolated(
        *torchrun, "--local-addr", "127.0.0.1", f"--nproc-per-node={ranks}", *options, timed=timed
    )
