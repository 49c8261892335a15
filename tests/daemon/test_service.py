"""A daemon that stays up for months."""

import json
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import msgpack
import psutil
import pytest
import trio

import meshd
from meshd.daemon.log import FILE_BYTES
from support.daemons import MESHD, kill, pids, until


def test_a_flood_of_output_stalls_nothing_and_last_words_survive(serve, write_program, tmp_path):
    daemon = serve("--logs", "logs")
    body = r"""
        def task(self, op, arg):
            for _ in range(50): sys.stdout.buffer.write(b"a\xff" * 500_000)
            print("\x1b[31mlast words", end="")
            os.abort()
    """
    daemon.client.load(write_program(body))
    with pytest.raises(meshd.Error, match="SIGABRT"):
        daemon.client.task("it", 0)
    assert "last words" in daemon.client.status("it")["last_fault"]
    assert psutil.Process(daemon.process.pid).memory_info().rss < 200 << 20
    shown = daemon.cli("logs", "it").stdout
    assert "\x1b" not in shown and r"\x1b[31mlast words" in shown
    daemon.close()
    files = sorted((tmp_path / "logs").iterdir())
    assert files[1].name == "it.log.1" and len(files) <= 4
    assert all(file.stat().st_size <= FILE_BYTES for file in files)
    assert any("last words" in file.read_text() for file in files[:2])


def test_logs_can_be_json_lines_and_followed(serve, write_program):
    daemon = serve("--log-format", "json")
    daemon.client.load(write_program("def task(self, op, arg): print('task', arg)"))
    command = [*MESHD, "logs", "it", "-f", "--socket", daemon.socket]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as follower:
        assert "it: load: running" in follower.stdout.readline()
        daemon.client.task("it", 0, 7)
        assert follower.stdout.readline().endswith("it[0]: task 7\n")
        follower.terminate()
    daemon.close()
    last = json.loads(daemon.log.splitlines()[-1])
    assert (last["group"], last["rank"], last["text"]) == ("it", 0, "task 7")


def test_status_and_beats_go_on_beside_an_ignored_stop_and_a_deaf_client(daemon, client):
    client.load("infer")
    kill(pids(client.load("train", n=2))[1], signal.SIGSTOP)
    request = msgpack.packb([0, 1, "peek", [{"name": "infer", "offset": 0, "length": 4096}]])
    with (
        ThreadPoolExecutor() as pool,
        meshd.Client(daemon.socket) as other,
        socket.socket(socket.AF_UNIX) as deaf,
    ):
        stopping = pool.submit(other.stop, "train")
        deaf.connect(str(daemon.socket))
        deaf.settimeout(1)
        with pytest.raises(TimeoutError):  # the daemon stops reading from it
            for _ in range(1000):
                deaf.sendall(request * 1000)
        beats = client.status("infer")["published"]
        daemon.status_when("infer", lambda status: status["published"] >= beats + 3)
        assert not stopping.done()
        client.unload("train")
        with pytest.raises(meshd.InputError, match="unloaded"):
            stopping.result()


def test_a_thousand_connections_and_some_groups_leave_nothing_behind(serve):
    daemon = serve("--control", "127.0.0.1:0")
    process, client = psutil.Process(daemon.process.pid), daemon.client

    def footprint():
        shared = sum("memfd" in mapping.path for mapping in process.memory_maps(grouped=False))
        descendants = len(process.children(recursive=True))
        return process.num_fds(), shared, process.num_threads(), descendants

    def cycle(turn):
        if turn % 100 == 0:
            victim = pids(client.load("train", n=2))[0]
            if turn % 200:
                kill(victim)
            client.unload("train")
        with socket.socket(socket.AF_UNIX) as sock:
            sock.connect(str(daemon.socket))
            request = msgpack.packb([0, 1, ["status", "wait"][turn % 2], [{"name": "hello"}]])
            sock.sendall(request[: -1 if turn % 4 == 3 else None])
            if turn % 2 == 0:
                sock.recv(4096)
        with socket.create_connection(("127.0.0.1", port)) as sock:
            sock.sendall(b"req hello 10\nabc" if turn % 2 else b"catalog\n")

    port = daemon.port("text port")
    client.load("hello")
    until(lambda: footprint()[3] == 6)  # two nodes, a spare for each, and two fork servers
    client.status()
    before = footprint()
    for turn in range(1000):
        cycle(turn)
    until(lambda: all(now <= then for now, then in zip(footprint(), before, strict=True)))


async def test_a_full_queue_refuses_and_says_so(daemon, write_program, tmp_path):
    body = """
        def task(self, op, arg):
            while not (TMP / "go").exists(): time.sleep(0.01)
            return arg
    """
    daemon.client.load(write_program(body))
    replies, frames = [], msgpack.Unpacker()
    streams = [await trio.open_unix_socket(daemon.socket) for _ in range(2)]
    requests = b"".join(
        msgpack.packb([0, n, "task", [{"name": "it", "op": 0, "arg": n}]]) for n in range(600)
    )

    async def converse(stream):
        await stream.send_all(requests)
        await stream.send_eof()
        async with stream:
            async for data in stream:
                (tmp_path / "go").touch()  # the first reply can only be a refusal
                received[stream] += data

    received = dict.fromkeys(streams, b"")
    async with trio.open_nursery() as nursery:
        for stream in streams:
            nursery.start_soon(converse, stream)
    frames.feed(b"".join(received.values()))
    replies = list(frames)
    assert len(replies) == 1200
    assert {error["code"] for _, _, error, _ in replies if error} == {"busy"}
    assert all(error or result["result"] == n for _, n, error, result in replies)


def test_systemd_hears_when_it_is_ready(serve, tmp_path, monkeypatch):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(str(tmp_path / "notify"))
        systemd.settimeout(60)
        monkeypatch.setenv("NOTIFY_SOCKET", str(tmp_path / "notify"))
        daemon = serve(wait=False)
        assert systemd.recv(100) == b"READY=1"
        daemon.client.shutdown()
        assert systemd.recv(100) == b"STOPPING=1"
    assert daemon.process.wait(30) == 0
