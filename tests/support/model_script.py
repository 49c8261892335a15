"""A script's core among model ranks and a model daemon. A seed orders it all.

The script passes values along a chain of ranks, so that they end one after the other. A channel
that a snapshot has not emptied is lost in a recovery, and the result then shows it.
"""

import copy
import random
from collections import deque
from dataclasses import dataclass, field

from meshd.core import actions, events
from meshd.core.group import Group
from meshd.core.origin import Origin, Persistence
from meshd.core.status import State
from meshd.program.kinds import ProgramKind
from meshd.program.manifest import Manifest
from meshd.program.spec import ScriptOptions, Spec
from meshd.relay.links import Link
from meshd.script import messages

SIZE, STEPS = 3, 12
RIGHT = [[rank * 100 + step for step in range(STEPS)] for rank in range(SIZE)]


@dataclass
class Memory:
    """What a fork copies."""

    values: list = field(default_factory=list)
    inbox: deque = field(default_factory=deque)


@dataclass
class Rank:
    memory: Memory
    state: str = "joining"  # or "running", "asking", "forking" or "ended"
    is_nudged: bool = False
    order: object = None
    sent: int = 0  # to the next rank, in this epoch
    taken: int = 0
    channel: deque = field(default_factory=deque)  # from the rank before


class ModelScript:
    def __init__(self, seed):
        self.random, self.now_s = random.Random(seed), 0.0
        spec = Spec(
            "it", Manifest("it"), SIZE, None, Link.DIRECT, {}, (), "", "", {}, {}, ScriptOptions()
        )
        self.group = Group(spec, Origin(), Persistence())
        self.ranks, self.copies, self.kept, self.results = {}, {}, 0, {}
        self.news = deque()
        self.moves, self.keeps, self.states_at_loss = 0, 0, set()
        self._feed([])

    def _feed(self, batch):
        for action in self.group.handle(batch, self.now_s):
            self._carry_out(action)

    def _carry_out(self, action):
        match action:
            case actions.LaunchScript(snapshot, ranks):
                self._launch(snapshot, ranks)
            case actions.Nudge(rank, messages.OP_PAUSE):
                self.ranks[rank].is_nudged = True
            case actions.Tell(rank, message) if self.ranks[rank].state != "lost":
                assert self.ranks[rank].state == "asking" and not self.ranks[rank].order
                self.ranks[rank].order = message
            case actions.KeepSnapshot(number):
                assert all(it.state in ("asking", "ended", "lost") for it in self.ranks.values())
                self.copies.pop(self.kept, None)
                self.kept, self.keeps = number, self.keeps + 1
            case actions.DropSnapshot(number):
                self.copies.pop(number, None)
            case actions.Release():
                self.copies.pop(self.kept, None)

    def _launch(self, snapshot, ranks):
        self.news = deque(it for it in self.news if isinstance(it, events.SnapshotLost))
        assert snapshot in (0, self.kept)
        self.kept, self.copies = snapshot, {snapshot: self.copies.get(snapshot, {})}
        for rank in range(SIZE):
            memory = self.copies.get(snapshot, {}).get(rank) if snapshot else Memory()
            self.ranks[rank] = Rank(copy.deepcopy(memory), "joining" if memory else "lost")
            if rank not in ranks:
                assert rank in self.results
                self.ranks[rank].state = "ended"
                self.news.append(events.Ready((rank, 0), ProgramKind.SCRIPT, 0))
            else:
                self.results.pop(rank, None)

    def _counters(self, rank):
        it = self.ranks[rank]
        sent = tuple(it.sent * (other == rank + 1) for other in range(SIZE))
        return events.Counters(0, sent, (0,) * SIZE, len(it.memory.values))

    def _ask(self, rank, message):
        self.ranks[rank].state = "asking"
        self.news.append(events.Said(rank, message, self._counters(rank)))

    def _move(self, rank):
        it = self.ranks[rank]
        if it.state == "joining":
            it.state = "asking"
            self.news.append(events.Ready((rank, 0), ProgramKind.SCRIPT, 0))
        elif it.state == "asking" and it.order:
            order, it.order, it.state = it.order, None, "running"
            if isinstance(order, messages.Fork):
                self._fork(rank, order)
        elif it.state == "running":
            self._call(rank)

    def _fork(self, rank, order):
        it = self.ranks[rank]
        while rank and it.taken < order.sent[rank - 1]:
            it.memory.inbox.append(it.channel.popleft())
            it.taken += 1
        if self.random.random() < 0.1:
            self._ask(rank, messages.Forked(order.number, obstacle="a lock"))
        else:
            self.copies.setdefault(order.number, {})[rank] = copy.deepcopy(it.memory)
            self._ask(rank, messages.Forked(order.number, 1, 0.001))

    def _call(self, rank):
        it, dice = self.ranks[rank], self.random.random()
        is_nudged, it.is_nudged = it.is_nudged, False
        if is_nudged and dice < 0.1:
            self.news.append(events.Said(rank, messages.Blocked("a thread"), self._counters(rank)))
        elif is_nudged or dice > 0.9:
            self._ask(rank, messages.Paused(not is_nudged))
        elif len(it.memory.values) == STEPS:
            it.state, self.results[rank] = "ended", it.memory.values
            self.news.append(events.Exited((rank, 0), 0, "", None, self._counters(rank)))
        elif not rank or it.memory.inbox or it.channel:
            it.taken += rank and not it.memory.inbox
            value = (
                (it.memory.inbox or it.channel).popleft() + 100 if rank else len(it.memory.values)
            )
            it.memory.values.append(value)
            if rank + 1 < SIZE:
                it.sent += 1
                self.ranks[rank + 1].channel.append(value)

    def lose_rank(self):
        if alive := [rank for rank, it in self.ranks.items() if it.state not in ("ended", "lost")]:
            rank = self.random.choice(alive)
            is_forking = any(number != self.kept for number in self.copies)
            self.states_at_loss.add((self.ranks[rank].state, is_forking))
            self.ranks[rank].state = "lost"
            self.news.append(events.Exited((rank, 0), -9, ""))

    def lose_copy(self):
        if numbers := [number for number, copies in self.copies.items() if copies]:
            number = self.random.choice(numbers)
            self.copies[number].popitem()
            # A copy is heard of only once its rank has reported it.
            self.news.append(events.SnapshotLost(number))

    def run(self, blows):
        """`blows` has what to do before certain moves. Returns the ranks' results."""
        while self.group.state is not State.DONE:
            assert self.moves < 20_000 and not self.group.error, self.group.error
            for blow in blows.get(self.moves, ()):
                blow(self)
            self.moves += 1
            self.now_s += self.random.choice([0.001] * 30 + [0.01] * 10 + [0.3]) + 40 * (
                self.random.random() < 0.002
            )
            if self.random.random() < 0.6:
                self._move(self.random.randrange(SIZE))
            elif self.news or self.now_s >= self.group.wake_at_s:
                count = self.random.randint(0, len(self.news))
                self._feed([self.news.popleft() for _ in range(count)])
        return [self.results[rank] for rank in range(SIZE)]
