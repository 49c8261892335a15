"""Three hosts' `Failover` against a model of etcd and of the network, in orders from a seed.

The group's files are the set of tasks that they hold. A pair of hosts can be parted while both
still reach etcd and the third.
"""

import itertools
import math
import random
from dataclasses import replace

import pytest

from meshd.core.cluster import messages
from meshd.core.cluster.failover import Failover, HostRole, TermFence
from meshd.core.cluster.state import (
    PROTOCOL,
    Build,
    ClusterState,
    GroupRecord,
    HostId,
    HostRecord,
)

BUILD, NAMES, ETCD = Build("numpy", ()), "abc", "etcd"


class Host:
    def __init__(self, world, name, files=frozenset()):
        self.world, self.name, self.id = world, name, HostId(name, name)
        self.failover, self.fence = Failover(self.id, "id"), TermFence()
        self.files, self.seen = files, ClusterState()
        self.term = None  # while it leads
        self.waiting = {}  # tasks, by the number of their copy

    @property
    def alive(self):
        return self.world.hosts.get(self.name) is self

    def tell(self, *events):
        if self.alive and self.seen.revision:
            batch = [messages.Observed(self.seen, -math.inf), *events]
            for action in self.failover.handle(batch, self.world.now_s):
                self.carry_out(action)

    def carry_out(self, action):
        world = self.world
        match action:
            case messages.WriteRecord():
                world.later(self.write, action)
            case messages.StartLeading(record):
                assert world.leaders.setdefault(record.term, self.name) == self.name
                assert world.acknowledged <= self.files or record.term < world.record.term
                self.term, self.waiting = record.term, {}
                self.fence.raise_to("id", record.term)
            case messages.StopLeading():
                self.term = None
                world.later(self.tell, messages.LeadingEnded())
            case messages.CopyFiles(deputy):
                world.later(self.copy, deputy.name, self.term, self.files)
            case messages.CopyHeld(number, None):
                world.acknowledged.add(self.waiting.pop(number))
            case messages.DiscardFiles():
                raise AssertionError("nobody unloads the group")

    def write(self, order):
        world, unchanged = self.world, order.state.revisions == self.world.state.revisions
        arrives = world.reaches(self.name, ETCD) or world.random.random() < 0.3
        if arrives and unchanged:
            world.change(groups={"it": order.record}, revisions={"it": world.state.revision + 1})
        if world.reaches(self.name, ETCD):
            self.seen = world.state
            self.tell(messages.RecordWritten(unchanged))
        else:
            self.tell(messages.RecordWritten(False, "etcd is away"))

    def copy(self, name, term, files):
        deputy, answer = self.world.hosts.get(name), messages.FilesCopied("out of reach")
        if deputy and self.world.reaches(self.name, name):
            if not deputy.fence.admits("id", term):
                answer = messages.Dismissed()
            elif deputy.failover.role not in (HostRole.LEADER, HostRole.STEPPING_DOWN):
                deputy.files, answer = files, messages.FilesCopied()
        if self.term == term:
            self.tell(answer)

    def tick(self):
        world = self.world
        if world.reaches(self.name, ETCD) and world.random.random() < 0.5:
            self.seen = world.state
        self.tell()
        if not self.term:
            return
        if world.random.random() < 0.3:
            task = next(world.tasks)
            self.waiting[task] = task
            self.files |= {task}
            self.tell(messages.CopyWanted(task))
        for other in set(self.seen.groups["it"].placement):
            if not world.reaches(self.name, other) and world.random.random() < 0.02:
                self.tell(messages.HostSilent(other))


class World:
    def __init__(self, seed):
        self.random, self.now_s, self.tasks = random.Random(seed), 0.0, itertools.count()
        self.hosts = {name: Host(self, name) for name in NAMES}
        self.parted, self.pending, self.disks = set(), [], {}
        self.acknowledged, self.leaders = set(), {}
        a, b = self.hosts["a"].id, self.hosts["b"].id
        record = GroupRecord("it", "id", 0, a, b, tuple(NAMES), BUILD, 1)
        self.state = ClusterState(groups={"it": record})
        self.renew_leases()

    @property
    def record(self):
        return self.state.groups["it"]

    def change(self, **changes):
        self.state = replace(self.state, revision=self.state.revision + 1, **changes)

    def reaches(self, one, other):
        return frozenset((one, other)) not in self.parted

    def later(self, act, *args):
        self.pending.append((act, args))

    def renew_leases(self):
        members = (host for name, host in self.hosts.items() if self.reaches(name, ETCD))
        self.change(hosts={it.name: HostRecord(it.id, "", BUILD, 1, PROTOCOL) for it in members})

    def run(self, turns):
        for _ in range(turns):
            self.now_s += self.random.random() / 5
            if self.random.random() < 0.05:
                self.renew_leases()
            if self.pending and self.random.random() < 0.5:
                act, args = self.pending.pop(self.random.randrange(len(self.pending)))
                act(*args)
            elif self.hosts:
                self.random.choice(list(self.hosts.values())).tick()

    def upset(self):
        name = self.random.choice(NAMES)
        if self.random.random() < 0.6:
            self.parted ^= {frozenset((name, self.random.choice([*NAMES.replace(name, ""), ETCD])))}
        elif name in self.hosts:
            self.disks[name] = self.hosts.pop(name).files
        else:
            self.hosts[name] = Host(self, name, self.disks[name])

    def heal(self):
        self.parted.clear()
        for name in sorted(set(NAMES) - self.hosts.keys()):
            self.hosts[name] = Host(self, name, self.disks[name])

    def check_that_it_works(self):
        before = len(self.acknowledged)
        self.run(200)
        (leader,) = [host for host in self.hosts.values() if host.term]
        assert leader.id == self.record.leader and len(self.acknowledged) > before
        assert self.acknowledged <= leader.files & self.hosts[self.record.deputy.name].files


@pytest.mark.parametrize("seed", range(60))
def test_no_acknowledged_task_is_lost_and_no_term_has_two_leaders(seed):
    world = World(seed)
    for _ in range(25):
        world.run(world.random.choice((3, 20, 150)))
        world.upset()
    world.heal()
    world.run(1000)
    world.check_that_it_works()


@pytest.mark.parametrize("seed", range(10))
def test_a_leader_parted_from_its_deputy_alone_goes_on_with_the_third_host(seed):
    world = World(seed)
    world.run(100)
    world.parted.add(frozenset("ab"))
    world.run(300)
    world.check_that_it_works()
    assert (world.record.leader.name, world.record.deputy.name) == ("a", "c")
    assert "b" not in world.record.placement
