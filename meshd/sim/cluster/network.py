"""The network between simulated hosts, which can part and can lose its connections."""

from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial

import trio

from meshd.cluster.network.interface import CONNECT_S, Connection, Line, LineId, Unreachable
from meshd.core.cluster.leadership import SILENCE_S
from meshd.sim.world.world import World


class Switch:
    """A host's address is its name."""

    def __init__(self, world: World) -> None:
        self.world = world
        self.listeners: dict[str, Callable[[End, LineId | None], None]] = {}
        self.ends: dict[End, None] = {}
        self._cut_off: list[str] = []

    def joins(self, *hosts: str) -> bool:
        return not any(host in self._cut_off for host in hosts)

    def cut_off(self, host: str, seconds: float) -> None:
        """From the other hosts and from etcd. TCP holds on to what was sent, for a while."""

        def heal() -> None:
            self._cut_off.remove(host)
            for end in list(self.ends):
                end.deliver()

        self._cut_off.append(host)
        self.world.timeline.after(seconds, heal)
        if seconds > SILENCE_S / 2:
            self.world.timeline.after(SILENCE_S / 2, partial(self.reset, host))

    def reset(self, host: str) -> None:
        """Break its connections, and lose whatever is on its way."""
        for end in [end for end in self.ends if host in end.hosts]:
            end.fail()


class End:
    other: "End"

    def __init__(self, switch: Switch, host: str, peer: str) -> None:
        self.hosts = host, peer
        self.on_frame: Callable[[bytes], None] | None = None  # a member's, in place of `receive`
        self.broken = trio.Event()
        self._switch = switch
        self._in_flight: deque[bytes | None] = deque()  # None is the other end's close
        self._landed = 0
        self._frames: deque[bytes] = deque()
        self._stirred = trio.Event()
        switch.ends[self] = None

    @property
    def idle(self) -> bool:
        return not self.broken.is_set() and not self._frames

    def post(self, frame: bytes | None) -> None:
        world, other = self._switch.world, self.other
        if not self.broken.is_set():
            other._in_flight.append(frame)
            world.timeline.after(world.stretch(world.plan.pace.latency_s), other._land)

    def _land(self) -> None:
        self._landed += 1
        self.deliver()

    def deliver(self) -> None:
        while self._landed and self._switch.joins(*self.hosts) and not self.broken.is_set():
            self._landed -= 1
            if (frame := self._in_flight.popleft()) is None:
                self.fail()
            else:
                self._frames.append(frame)
        while self.on_frame and self._frames:
            self.on_frame(self._frames.popleft())
        if self._frames:
            self._stir()

    def fail(self) -> None:
        self.broken.set()
        self._switch.ends.pop(self, None)
        self._stir()

    def _stir(self) -> None:
        self._stirred.set()
        self._switch.world.timeline.interrupt()

    async def send(self, frame: bytes) -> None:
        await trio.lowlevel.checkpoint_if_cancelled()
        if self.broken.is_set():
            raise Unreachable(f"the connection to {self.hosts[1]} broke")
        self.post(frame)

    async def receive(self) -> bytes:
        await trio.lowlevel.checkpoint_if_cancelled()
        while not self._frames:
            if self.broken.is_set():
                raise Unreachable(f"the connection to {self.hosts[1]} broke")
            self._stirred = trio.Event()
            await self._stirred.wait()
        return self._frames.popleft()

    def accept(self) -> None:
        self.post(b"")

    async def wait_broken(self) -> None:
        await self.broken.wait()

    def close(self) -> None:
        self.post(None)
        self.on_frame = None
        self.fail()


class SimulatedNetwork:
    """One host's network."""

    line_security = b"", False

    def __init__(self, switch: Switch, host: str) -> None:
        self._switch = switch
        self._host = host

    async def serve(
        self, handle: Callable[[Connection], Awaitable[None]],
        handle_line: Callable[[Line, LineId], Awaitable[None]],
    ) -> None:  # fmt: skip
        async def converse(end: End, line_id: LineId | None) -> None:
            try:
                await (handle_line(end, line_id) if line_id else handle(end))
            finally:
                end.close()

        async with trio.open_nursery() as nursery:
            self._switch.listeners[self._host] = lambda *given: nursery.start_soon(converse, *given)
            try:
                await trio.sleep_forever()
            finally:
                del self._switch.listeners[self._host]

    async def dial(self, address: str, line_id: LineId | None = None) -> End:
        switch = self._switch
        reachable = switch.joins(self._host, address)
        await trio.sleep(3 * switch.world.plan.pace.latency_s if reachable else CONNECT_S)
        if not reachable or address not in switch.listeners:
            raise Unreachable(f"cannot reach {address}")
        near, far = End(switch, self._host, address), End(switch, address, self._host)
        near.other, far.other = far, near
        switch.listeners[address](far, line_id)
        return near

    async def dial_line(self, address: str, line_id: LineId) -> End:
        near = await self.dial(address, line_id)
        try:
            await near.receive()
        except BaseException:
            near.close()
            raise
        return near
