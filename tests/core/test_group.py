"""The core against model members, with no process and no clock, in orders drawn from a seed."""

import random
from collections import deque
from dataclasses import dataclass, field

import pytest

from meshd.core import actions, events
from meshd.core.group import Group
from meshd.core.origin import Origin
from meshd.errors import Error
from meshd.mailbox.tickets import OP_COMMIT, OP_TASK, Status
from meshd.mailbox.view import Array
from meshd.program.manifest import Manifest, Policy
from meshd.program.spec import Spec
from meshd.relay.links import Link
from meshd.worker.messages import Snapshot

ARRAYS = (Array("history", "uint8", 1, (1,), 0, False),)


@dataclass
class Member:
    """Its state is the list of tasks that it has run, each with its step."""

    step: int = 0
    history: tuple = ()
    ready: bool = False
    ring: deque = field(default_factory=deque)
    completed: int = 0


class World:
    def __init__(self, seed):
        self.random, self.now = random.Random(seed), 0.0
        policy = self.random.choice(list(Policy))
        manifest = Manifest("it", policy=policy, hz=100 if policy is Policy.PERIODIC else None)
        spec = Spec("it", manifest, 3, None, Link.RELAY, {}, (), "", "", {}, {})
        self.group = Group(spec, Origin(durable=seed % 2 == 0), running=True, unattended=False)
        self.members, self.buffers, self.saving, self.replies, self.calls = [], {}, None, {}, 0
        self.feed()

    def feed(self, *batch):
        self.now += self.random.random() / 100
        for action in self.group.handle(batch, self.now):
            match action:
                case actions.Launch(_, commit):
                    saved = [self.buffers[commit.buffer, r] if commit else () for r in range(3)]
                    self.members = [Member(*state) for state in saved]
                case actions.Publish(buffer=buffer):
                    in_use = {
                        commit.buffer for commit in (self.group.commit, self.saving) if commit
                    }
                    assert buffer not in in_use
                    for member in self.members:
                        member.ring.append(action)
                        assert len(member.ring) <= 64
                case actions.Save(commit):
                    self.saving = commit
                case actions.Reply(call, outcome):
                    assert call not in self.replies
                    self.replies[call] = outcome

    def ask(self, command, *args):
        self.calls += 1
        self.feed(command(self.calls, *args))

    def work(self):
        rank = self.random.randrange(3)
        member = self.members[rank]
        if self.saving and self.random.random() < 0.2:
            tasks, self.saving = self.saving.tasks, None
            self.feed(events.Saved(None, tasks))
        elif not member.ready:
            member.ready = True
            self.feed(events.Ready((rank, 0), True, 1))
        elif member.ring:
            order, result, snapshot = member.ring.popleft(), 0, None
            if order.op == OP_TASK:
                assert order.limit > member.step
                result, member.step = order.limit - member.step, order.limit
            elif order.op == OP_COMMIT:
                self.buffers[order.buffer, rank] = member.step, member.history
                digests = {"history": str(member.history)}
                snapshot = Snapshot(member.step, 0, False, False, 1, ARRAYS, digests, {}, {})
            elif order.op == 3:
                member.history += ((member.step, order.arg),)
            member.completed += 1
            self.feed(events.Completed(rank, member.completed - 1, result, Status.OK, "", snapshot))


@pytest.mark.parametrize("seed", range(60))
def test_every_call_is_answered_once_and_exactly_the_acknowledged_tasks_survive(seed):
    world, tasks = World(seed), []
    for turn in range(1500):
        chance = world.random.random()
        if turn % 40 == 0 and chance < 0.6:
            world.feed(events.Exited((world.random.randrange(3), 0), -9, ""))
        elif chance < 0.04:
            world.ask(events.Task, 3, world.calls + 1)
            tasks.append(world.calls)
        elif chance < 0.05:
            world.ask(events.Switch, world.random.random() < 0.7)
        elif chance < 0.06:
            world.ask(events.Advance, world.random.randrange(200))
        elif chance < 0.07:
            world.ask(events.Await, events.Milestone.FRESH)
        else:
            world.work()
    world.ask(events.Switch, False)
    for _ in range(5000):
        world.work()

    assert world.group.state == "stopped"
    assert len(world.replies) == world.calls
    granted = [call for call in tasks if not isinstance(world.replies[call], Error)]
    history = tuple((world.replies[call].step, call) for call in granted)
    assert history and all(member.history == history for member in world.members)
    assert world.group.commit.snapshots[0].digests["history"] == str(history)
