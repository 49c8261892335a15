import socket

import msgpack
import pytest
import trio

import meshd
from meshd.control.wire import MAX_REQUEST_BYTES


class Raw:
    def __init__(self, daemon):
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.settimeout(60)
        self.socket.connect(str(daemon.socket))
        self._frames = msgpack.Unpacker()

    def send(self, *frames):
        self.socket.sendall(b"".join(map(msgpack.packb, frames)))

    def receive(self):
        """None once the daemon has closed the connection."""
        while (frame := next(self._frames, None)) is None:
            try:
                data = self.socket.recv(1 << 16)
            except ConnectionResetError:
                data = b""
            if not data:
                return None
            self._frames.feed(data)
        return frame


@pytest.fixture
def raw(daemon):
    connection = Raw(daemon)
    yield connection
    connection.socket.close()


def test_pipelined_requests_are_answered_past_a_slow_one(client, raw):
    client.load("hello")
    tasks = [[0, n, "task", [{"name": "hello", "op": 0, "arg": n}]] for n in range(300)]
    raw.send([0, 999, "wait", [{"name": "hello"}]], *tasks)
    replies = sorted(raw.receive() for _ in tasks)
    assert replies == [[1, n, None, {"result": 3 * n + 7, "step": 0}] for n in range(300)]


def test_an_array_travels_as_binary_and_a_half_closed_client_still_gets_it(client, raw):
    client.load("hello")
    raw.send([0, 1, "get", [{"name": "hello", "array": "greeting"}]])
    raw.socket.shutdown(socket.SHUT_WR)
    assert raw.receive()[3] == {"step": 0, "dtype": "uint8", "shape": [4], "values": b"HELO"}
    assert raw.receive() is None


@pytest.mark.parametrize(
    ("method", "params", "code", "named"),
    [
        ("statsu", [{}], "unknown_method", "'status'"),
        ("task", [{"name": "x"}], "invalid", "`op`"),
        ("task", [{"name": "x", "op": 2**32}], "invalid", "`op`"),
        ("task", [{"name": "x", "op": 0, "ar": 1}], "invalid", "`ar`"),
        ("status", [{1: 2}], "invalid", "key"),
        ("status", {"name": "x"}, "invalid", "holds one map"),
        ("status", [{"name": "x"}], "not_found", "'x'"),
        ("load", [{"program": "a\0b"}], "not_found", "no program"),
        ("load", [{"program": "train", "n": 65}], "invalid", "1 to 64"),
        ("load", [{"program": "train", "name": "../x"}], "invalid", "--name"),
        ("load", [{"program": "train", "set": {"seed": b"x"}}], "invalid", "'seed'"),
    ],
)
def test_a_bad_request_names_its_field_and_keeps_the_connection(raw, method, params, code, named):
    raw.send([0, 7, method, params])
    _, call_id, error, result = raw.receive()
    assert (call_id, error["code"], result) == (7, code, None) and named in error["message"]
    raw.send([0, 8, "status", []])
    assert raw.receive() == [1, 8, None, {"groups": []}]


@pytest.mark.parametrize(
    ("data", "named"),
    [
        (b"\xc1", "not MessagePack"),
        (b"GET / HTTP/1.1\r\n", "must be [0, id"),
        (msgpack.packb([0, 1, "status", [{}]])[:-3], "middle of a request"),
        (b"\x91" * 5000, "within the limits"),
        (b"\xdd\xff\xff\xff\xff", "within the limits"),
        (b"\x81\x90\x00", "within the limits"),
        (msgpack.packb([0, 1, "status", [{"name": "x" * MAX_REQUEST_BYTES}]]), "at most"),
    ],
    ids=range(7),
)
def test_a_broken_stream_gets_one_answer_and_costs_only_its_connection(client, raw, data, named):
    raw.socket.sendall(data)
    raw.socket.shutdown(socket.SHUT_WR)
    _, call_id, error, _ = raw.receive()
    assert call_id is None and named in error["message"]
    assert raw.receive() is None
    assert client.status() == {"groups": []}


async def test_a_cancelled_call_leaves_the_async_client_usable(daemon):
    async with meshd.AsyncClient(daemon.socket) as client:
        await client.load("hello")
        with trio.move_on_after(0.05):
            await client.wait("hello")
        assert (await client.task("hello", 0, 1))["result"] == 10


def test_a_wait_ends_when_its_group_is_unloaded(client, raw):
    client.load("hello")
    raw.send([0, 1, "wait", [{"name": "hello"}]], [0, 2, "status", []])
    raw.receive()
    client.unload("hello")
    assert raw.receive()[2]["code"] == "not_found"


def test_a_notification_is_carried_out_with_no_reply(daemon, raw):
    raw.send([2, "shutdown", []])
    assert raw.receive() is None and daemon.process.wait(30) == 0


async def test_a_crowd_of_clients_each_get_their_own_answers(daemon):
    async def converse(first):
        for arg in range(first, first + 5):
            assert (await client.task("hello", 0, arg))["result"] == 3 * arg + 7

    async with meshd.AsyncClient(daemon.socket) as client:
        await client.load("hello")
        async with trio.open_nursery() as nursery:
            for index in range(200):
                nursery.start_soon(converse, 5 * index)
    assert daemon.client.status("hello")["members"][0]["counters"]["tasks"] == 1000


async def test_an_async_client_waits_for_room_in_the_backlog(tmp_path, autojump_clock):
    with socket.socket(socket.AF_UNIX) as listener, socket.socket(socket.AF_UNIX) as first:
        listener.bind(path := str(tmp_path / "s"))
        listener.listen(0)
        first.connect(path)
        client = meshd.AsyncClient(path)
        with pytest.raises(meshd.Error, match="accepted no connection for 60 s"):
            await client.status()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(client.status)
            await trio.sleep(1)
            listener.accept()[0].close()
            await trio.sleep(1)
            with listener.accept()[0] as second:
                assert b"status" in second.recv(100)
                nursery.cancel_scope.cancel()
