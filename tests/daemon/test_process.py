"""The daemon as a process: starting, dying, and what it leaves."""

import os
import random
import signal
import stat
import subprocess
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from support.daemons import MESHD, cli, gone, kill, pids, until


@pytest.mark.slow
def test_it_starts_unaided_after_thirty_kills(serve):
    rng = random.Random(0)
    for turn in range(30):
        daemon = serve(wait=turn % 5 == 0)
        if turn % 10 == 0:
            daemon.client.load("hello")
        time.sleep(rng.random() * 0.4)  # somewhere in its start-up
        daemon.kill()
    daemon = serve()
    assert daemon.client.load("hello")["state"] == "running"
    daemon.client.shutdown()
    assert daemon.process.wait(30) == 0
    assert not list(Path(tempfile.gettempdir()).iterdir())


def test_of_ten_daemons_on_one_socket_one_wins_and_nine_say_so(serve):
    daemons = [serve(wait=False) for _ in range(10)]
    until(lambda: sum(daemon.process.poll() == 1 for daemon in daemons) == 9)
    (winner,) = (daemon for daemon in daemons if daemon.process.poll() is None)
    assert winner.log.count("another daemon is already serving") == 9
    until(winner.answers)
    assert stat.S_IMODE(winner.socket.stat().st_mode) == 0o600


def test_a_file_that_is_not_a_socket_is_left_alone(tmp_path):
    (tmp_path / "notes").write_text("precious")
    done = cli("serve", "--socket", tmp_path / "notes")
    assert done.returncode == 2 and "not a socket" in done.stderr
    assert (tmp_path / "notes").read_text() == "precious"


def test_a_socket_path_may_be_longer_than_the_kernel_allows(serve, tmp_path):
    folder = tmp_path / ("deep" * 40)
    folder.mkdir()
    assert serve(socket=folder / "sock").client.load("hello")["state"] == "running"
    done = cli("serve", "--socket", tmp_path / ("x" * 120))
    assert done.returncode == 2 and "shorten its name" in done.stderr


@pytest.mark.parametrize("where", ["def init(self): pass", "time.sleep(1000)  # while importing"])
def test_workers_and_their_children_die_with_the_daemon(daemon, write_program, tmp_path, where):
    body = f"""
        import subprocess
        subprocess.Popen(["sleep", "1000"])
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        (TMP / "spawned").touch()
        {where}
    """
    command = [*MESHD, "load", write_program(body), "--socket", daemon.socket]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL):
        until((tmp_path / "spawned").exists)
        family = [child.pid for child in psutil.Process(daemon.process.pid).children(True)]
        kill(family[0], signal.SIGSTOP)
        daemon.kill()
    assert len(family) >= 2
    until(lambda: all(map(gone, family)), timeout_s=2)


@pytest.mark.parametrize("how", ["shutdown", signal.SIGINT, signal.SIGTERM])
def test_it_ends_cleanly(daemon, how):
    workers = pids(daemon.client.load("train", n=2))
    if how == "shutdown":
        assert daemon.client.shutdown() == {}
        assert all(map(gone, workers)) and not daemon.socket.exists()
    else:
        daemon.process.send_signal(how)
    assert daemon.process.wait(30) == 0
    assert all(map(gone, workers)) and os.listdir(daemon.socket.parent) == ["daemon.log"]
