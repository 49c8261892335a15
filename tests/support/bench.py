"""A group's members and its relay in one process, stepped by hand."""

from meshd.mailbox.region import Budget
from meshd.relay.exchange import join
from meshd.relay.links import Link, Links
from meshd.relay.rounds import Rounds

PENDING = object()


class Stuck(Exception):
    """No call can go on."""


class Bench(Links):
    def __init__(self, size, link=Link.RELAY, ranks=None, **options):
        self.budget = Budget()
        super().__init__(size, Link(link), self.budget, ranks=ranks)
        self.exchanges = [
            join(self.fds_for(rank), rank, self.geometry, 0, spin=False, bound_s=0, **options)
            for rank in self.ranks
        ]
        self.members = [Rounds(exchange) for exchange in self.exchanges]

    def deliver(self, source):
        assert self.relay.due(source)
        self.relay.copy(source)
        self.relay.forward(source)

    def carry(self, source):
        for target in self.relay.flows_due(source):
            self.relay.copy_flow(source, target)
            self.relay.forward_flow(source, target)

    def run(self, calls):
        """A member whose call has ended empties its channels, as it does at a hold."""
        results, before = [PENDING] * len(calls), None
        while any(result is PENDING for result in results):
            for rank, call in enumerate(calls):
                if results[rank] is PENDING:
                    results[rank] = poke(call)
                else:
                    self.exchanges[rank].drain()
                if self.relayed:
                    self.carry(rank)
                    if self.relay.due(rank):
                        self.deliver(rank)
            stalls = [exchange.stall() for exchange in self.exchanges]
            if all(stalls) and stalls == before and any(it is PENDING for it in results):
                for call in calls:
                    call.close()
                raise Stuck
            before = stalls
        return results

    def each(self, work):
        return self.run([work(member) for member in self.members])


def poke(call):
    try:
        call.send(None)
    except StopIteration as stop:
        return stop.value
    return PENDING
