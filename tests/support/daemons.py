"""Real daemons and commands, and waiting for what they do."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

import meshd

MESHD = [sys.executable, "-m", "meshd"]
SHIPPED = [
    "collatz", "controller", "filter", "fit", "heat", "hello", "infer", "ppo", "rans", "sensor",
    "spike", "train", "train-c",
]  # fmt: skip
CHAIN, GOSSIP = Path(__file__).parent / "chain", Path(__file__).parent / "gossip"


def until(condition, timeout_s=60):
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)
    return value


def cli(*args, **options):
    command = [*MESHD, *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **options)


def run_json(*args, **options):
    done = cli("run", *args, "--json", **options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def digests(status):
    return [(member["digest"], member["local_digest"]) for member in status["members"]]


def pids(status):
    return [member["pid"] for member in status["members"]]


def kill(pid, number=signal.SIGKILL):
    if pid is not None:
        with suppress(ProcessLookupError):
            os.kill(pid, number)


class Daemon:
    expects_a_bug = False

    def __init__(self, folder, *flags, wait=True, socket=None, prefix=(), env=None):
        self.socket = socket or folder / "sock"
        self._log = folder / "daemon.log"
        with self._log.open("a") as log:
            command = [*prefix, *MESHD, "serve", "--socket", self.socket, *map(str, flags)]
            self.process = subprocess.Popen(
                command, stderr=log, cwd=folder, env=os.environ | (env or {})
            )
        self.client = meshd.Client(self.socket, timeout=120)
        if wait:
            until(self.answers)

    def answers(self):
        assert self.process.poll() is None, self.log
        with suppress(meshd.Error):
            return self.client.status()

    @property
    def log(self):
        return self._log.read_text()

    def port(self, label):
        """Where "text port" or "HTTP" listens, once the log says so."""
        return int(until(lambda: re.findall(rf"{label} at \S+:(\d+)", self.log))[-1])

    def cli(self, *args, **options):
        return cli("--socket", self.socket, *args, **options)

    def status_when(self, name, condition):
        return until(lambda: condition(status := self.client.status(name)) and status)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def close(self):
        self.client.close()
        if self.process.poll() is None:
            self.process.send_signal(signal.SIGCONT)
            self.process.terminate()
            try:
                assert self.process.wait(30) == 0, self.log
            finally:
                self.kill()
        assert self.expects_a_bug or "internal error" not in self.log
