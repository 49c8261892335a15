"""What commits, journals and checkpoints cost a daemon that has `--state`."""

import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from time import perf_counter_ns

from bench import PROGRAMS, Row, daemon, in_turns, warm

HOLDER = PROGRAMS / "holder"


@contextmanager
def _stateful_daemon():
    with tempfile.TemporaryDirectory() as folder, daemon(state=Path(folder, "state")) as started:
        yield started


def _other_client(client, work, **options):
    """In a process of its own, so that it takes no lock of this one's."""
    code = f"import meshd\nclient = meshd.Client({str(client._path)!r})\n{work}"
    return subprocess.Popen([sys.executable, "-c", code], **options)


def _shared_bytes(pid):
    """The pages behind the daemon's views and commit stores."""
    sizes = {}
    for fd in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            if str(fd.readlink()).startswith(("/memfd:meshd view", "/memfd:meshd commit")):
                found = fd.stat()
                sizes[found.st_ino] = found.st_blocks * 512
    return sum(sizes.values())


def memory():
    def keep_busy():
        """Each `get` forces a commit, so commits follow one another even during a save."""
        deadline = time.monotonic() + 20
        while time.monotonic() < deadline:
            client.advance("holder", 1)
            client.get("holder", "calls")

    peak = 0
    with _stateful_daemon() as (client, pid), ThreadPoolExecutor() as pool:
        client.load(HOLDER, n=4, set={"mib": 128})
        busy = pool.submit(keep_busy)
        while not busy.done():
            peak = max(peak, _shared_bytes(pid))
            time.sleep(0.01)
        busy.result()
    measure = "peak shared memory, 4 members with a 128 MiB replicated view; one view"
    yield Row(measure, f"{peak / 2**20:.0f} MiB", "128 MiB", round(peak / 2**27, 2), 7)


def _written_bytes(pid):
    counts = dict(line.split(":") for line in Path(f"/proc/{pid}/io").read_text().splitlines())
    return int(counts["wchar"])


def journal():
    def tasks():
        times = []
        for _ in range(200):
            began = perf_counter_ns()
            client.task("holder", 3)
            times.append(perf_counter_ns() - began)
        return warm(times)

    def tasks_beside_requests():
        work = "while True: client.req('other', bytes(1 << 20)); print(flush=True)"
        with _other_client(client, work, stdout=subprocess.PIPE) as sender:
            try:
                sender.stdout.readline()
                return tasks()
            finally:
                sender.kill()

    with _stateful_daemon() as (client, pid):
        client.load(HOLDER)
        before = _written_bytes(pid)
        for _ in range(160):
            client.req("holder", bytes(256 << 10))
        mib = (_written_bytes(pid) - before) / 2**20
        measure = "bytes written for 160 requests of 256 KiB, with an empty view; their own"
        yield Row(measure, f"{mib:.1f} MiB", "40 MiB", mib / 40, 1.5)

        client.load(HOLDER, name="other")
        measure = "a task while another group takes 1 MiB requests; the same task alone"
        yield in_turns(measure, tasks_beside_requests, tasks, 3)


def large():
    def row(doing, work):
        longest = 0
        with _other_client(client, work) as process:
            while process.poll() is None:
                began = perf_counter_ns()
                client.status()
                longest = max(longest, (perf_counter_ns() - began) / 1e6)
                time.sleep(0.005)
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, work)
        measure = f"the slowest status while a 1 GiB view {doing}"
        return Row(measure, f"{longest:.0f} ms", "", longest, 100, " ms")

    with tempfile.TemporaryDirectory() as folder:
        with daemon(state=Path(folder, "state")) as (client, _):
            yield row("loads", f"client.load({str(HOLDER)!r}, set={{'mib': 1024}})")
            yield row("is saved", "client.advance('holder', 1); client.stop('holder')")
            yield row("is read by `get`", "client.get('holder', 'ballast')")
        with daemon(state=Path(folder, "state"), settle_s=0) as (client, _):
            yield row("is restored", "client.start('holder')")
            yield row("is unloaded", "client.unload('holder')")
