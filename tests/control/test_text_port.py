import json
import os
import re
import shutil
import signal
import socket
import struct
import subprocess
import sys

import pytest

from support.daemons import MESHD, SHIPPED, cli, until

ECHO = """
    def task(self, op, arg): return len(self.ctx.take_input()) + self.ctx.param
    def request(self, body): return body[::-1]
"""
EVERY_KEY = """
    abi = 6
    view_bytes = 0x1000
    view_abi = 2
    nodes = 1
    policy = "on_demand"
    fanout = 1
    in_flight = "free"
    arg = "view_u32:0x20"
    peer = "none"
    counters = ["a", "", "c"]
    fields = ["head:u8:0x100"]
    reads = ["train"]
    request = "0x100:8,0x200:8"
    input = "0x300:16"
    autostart = false
    float = "ieee"
    param = 1000
    task_ms = 5000
    mem_mb = 2000
    nice = 5
    backends = ["wasm", "cuda"]
    warps = 4
    snap_bytes = 0
    shared_bytes = 0
    scratch_bytes = 0
    sms = 2
"""


class Port:
    def __init__(self, number):
        self.socket = socket.create_connection(("127.0.0.1", number), timeout=60)
        self.file = self.socket.makefile("rb")

    def line(self, request):
        self.socket.sendall(request.encode() + b"\n")
        return self.file.readline().decode().removesuffix("\n")

    def frame(self, request, body=b""):
        self.socket.sendall(request.encode() + b"\n" + body)
        return self.file.read(*struct.unpack("<I", self.file.read(4)))


@pytest.fixture
def daemon(serve, write_program, tmp_path):
    write_program(ECHO, EVERY_KEY).rename(tmp_path / "echo")
    return serve("--control", "127.0.0.1:0", "--programs", tmp_path)


@pytest.fixture
def port(daemon):
    port = Port(daemon.port("text port"))
    with port.socket, port.file:
        yield port


def test_a_script_for_the_original_works(port, client):
    for request, reply in [
        ("load hello\r", r"ok slot 0 blink \d+"),
        ("load hello", "err name exists.*"),
        ("  task hello 0 0x5 ", "ok 22"),
        ("load echo", r"ok slot 1 blink \d+"),
        ("task it 0 0", "err it is not running.*"),
        ("start it", r"ok \d+ us"),
        ("input it two  words", "ok 10 bytes"),
        ("input it too much", "err the input queue is too full.*"),
        ("task it 0 0", "ok 1010"),
        ("upgrade it", r"ok blink \d+ view kept"),
        ("upgrade hello train", r"ok blink \d+ view reset"),
        ("rollback hello", r"ok blink \d+ view reset"),
        ("reset hello", r"ok blink \d+"),
        ("stop hello", r"ok \d+ us"),
        ("train-reset", 'err no program "train"'),
        ("load ./echo", 'err no program "./echo".*'),
        ("", "err empty request"),
        ("dance", "err unknown or malformed request.*"),
        ("task hello x 0", "err usage: task NAME OP ARG"),
        ("group list", "err not in a fleet.*"),
    ]:
        assert re.fullmatch(reply, port.line(request)), request

    assert port.frame("req it 3", b"a\nc") == b"c\na"
    assert port.frame("req it 9", bytes(9)).startswith(b"err the request has 9 bytes")
    assert port.frame("peek it 0x200 3") == b"c\na"
    assert port.frame("peek hello 2 4").startswith(b"err ")
    assert port.frame("peek nobody 0 4") == b'err no program "nobody"\n'
    assert port.frame("catalog") == "\n".join([*sorted(["echo", *SHIPPED]), ""]).encode()
    assert port.frame("log 1").decode().endswith("hello: stop: stopped at step 0\n")
    status = client.status("it")
    assert status["fields"] == {"head": ord("a")}
    assert os.getpriority(os.PRIO_PROCESS, status["members"][0]["pid"]) == 5

    lines = port.frame("programs").decode().splitlines()
    assert lines[0].startswith("0 hello loaded 2 1 on_demand ")
    assert re.fullmatch(
        r"1 it running 1 4 on_demand \d+\.\d [0-9a-f]{16} 0 0x0\+0x\w+ kind native pid \d+ "
        r"cpu \d+\.\d\d rss_mb \d+\.\d spawns 1 crashes 0 exit 0/0 limits 0x0",
        lines[3],
    )
    assert lines[4:] == ["fields it head:u8:0x100", "counters it a - c -"]
    assert port.line("unload it") == "ok"
    assert re.fullmatch(r"ok blink \d+", port.line("unload hello --now"))


def test_a_long_line_is_refused_and_closes_the_connection(port):
    assert port.line("x" * 4096).startswith("err unknown")
    assert port.line("x" * 4097) == "err request line over 4096 bytes"
    assert port.file.read() == b""


def test_nothing_in_an_http_request_is_obeyed(port, client):
    assert port.line("POST / HTTP/1.1\r\nHost: x\r\n\r\nload hello") == ""
    assert client.status() == {"groups": []}


@pytest.mark.skipif(not shutil.which("nc"), reason="needs nc: install netcat-openbsd")
def test_nc_drives_the_daemon(daemon):
    command = ["nc", "-N", "127.0.0.1", str(daemon.port("text port"))]
    done = subprocess.run(command, input=b"load hello\ntask hello 0 5\n", capture_output=True)
    assert done.stdout.splitlines()[1] == b"ok 22"


@pytest.mark.skipif(os.getuid() != 0, reason="only root can connect as another user")
@pytest.mark.parametrize(("flags", "reply"), [([], b"own user"), (["--control-open"], b"empty")])
def test_another_user_is_served_only_when_told(serve, flags, reply):
    number = serve("--control", "127.0.0.1:0", *flags).port("text port")
    os.seteuid(65534)
    try:
        sock = socket.socket()
    finally:
        os.seteuid(0)
    with sock:
        sock.connect(("127.0.0.1", number))
        sock.sendall(b"\n")
        assert reply in sock.recv(100)


def test_the_originals_start_up_line_and_state_file_work(tmp_path):
    (tmp_path / "state").write_text("# loaded programs\r\nhello hello 0\r\n")
    flags = "--autoload --state state --backend wasm --control 127.0.0.1:0 --socket sock"
    with subprocess.Popen([*MESHD, *flags.split()], cwd=tmp_path) as process:
        try:
            until((tmp_path / "sock").exists)
            status = json.loads(cli("status", "--json", "--socket", tmp_path / "sock").stdout)
        finally:
            process.send_signal(signal.SIGINT)
    states = {group["name"]: group["state"] for group in status["groups"]}
    assert states == {"hello": "stopped", "infer": "running", "train": "running"}
    assert process.returncode == 0
    assert len(json.loads((tmp_path / "state").read_text())["groups"]) == 3


def test_bad_flags_and_a_port_in_use_exit_2(daemon):
    for flags, named in (
        (["--backend", "cuda"], "cuda"),
        (["--cluster", "x"], "--cluster"),
        (["--control", "0.0.0.0:0"], "--control-open"),
        (["--control", f"127.0.0.1:{daemon.port('text port')}"], "in use"),
    ):
        done = cli(*flags)
        assert done.returncode == 2 and named in done.stderr


def test_neovims_msgpack_rpc_client_drives_the_daemon(daemon):
    code = """if True:
        import sys
        from pynvim.msgpack_rpc import socket_session
        session = socket_session(sys.argv[1])
        session.request("load", {"program": "hello"})
        print(session.request("task", {"name": "hello", "op": 0, "arg": 5})["result"])
    """
    done = subprocess.run(
        [sys.executable, "-c", code, daemon.socket], capture_output=True, timeout=60
    )
    assert done.stdout == b"22\n", done.stderr


def test_the_originals_jobs(port, client, write_program):
    body = "def task(self, op, arg): return meshd.R_BAD_OP if arg == 4 else op + arg"
    client.load(write_program(body, 'policy = "job"\nview_bytes = 256\njob_out = "0:4"'), n=2)
    submitted = port.line("job submit none,it items 2-6,0x10 op 100 attempts 2 members 1")
    assert submitted == "ok job 1.1 program it items 5 on 1 member(s) (1)"
    client.job_wait("1.1")
    line, spec, *more = port.frame("job status 1.1").decode().splitlines()
    assert re.fullmatch(
        r"job 1.1 program it state done-with-failures priority 0 items 5 done 4 failed 1 leased 0 "
        r"queued 0 dupes 0 mode collect elapsed_ms \d+ rate \d+\.\d",
        line,
    )
    assert spec == "spec op 100 attempts 2 results collect members 1" and more[1:] == [
        "member 1 done 4", "failed 4 tries 2 the task returned 0xffffffff", "retried 1 item(s)",
    ]  # fmt: skip
    assert re.sub(r"lease \w+", "lease L", port.frame("job results 1.1 2 5").decode()) == (
        "results 1.1 total 4 from 2 count 2 done 4 failed 1 dupes 0 state done-with-failures\n"
        "5 105 lease L member 1 out 00000000\n16 116 lease L member 1 out 00000000\n"
    )
    assert port.frame("jobs").decode().splitlines()[1] == line
    for request, reply in [
        ("job submit it items 0- results none", r"ok job 1.2 program it items endless on 2 .*"),
        ("job forget 1.2", "err job 1.2 is running: cancel it first"),
        ("job cancel 1.2", "ok job 1.2 cancelled"),
        ("job cancel 1.2", "err job 1.2 is cancelled already"),
        ("job forget 1.2", "ok job 1.2 forgotten"),
        ("job cancel 1.2", "err no job 1.2"),
        ("job submit it items /etc/passwd", "err usage: SET is a count.*"),
        ("job submit it items 3 attempt 1", "err usage: .*did you mean 'attempts'.*"),
        ("job submit it", "err usage: job submit .*"),
        ("place it", "err `place` is the original meshd's, and this one lacks it"),
    ]:
        assert re.fullmatch(reply, port.line(request)), request
    assert port.frame("job status 9.9") == b"err no job 9.9\n"
    assert port.frame("snap it").startswith(b"err `snap` is the original")


def test_the_originals_listing_of_pipes(port, client):
    client.load("controller")
    client.load("filter")
    client.load("sensor", steps=1)
    until(lambda: client.status("controller")["pipes"]["consumed"])
    both = "type reading cap 1024 rec 16 head 1 tail 1 len 0 full 0 empty 1"
    assert port.frame("pipes").decode().splitlines() == [
        f"inbox controller {both} fed_by filter",
        f"inbox filter {both} fed_by sensor",
        "feeds filter -> controller",
        "feeds sensor -> filter",
    ]
