"""What an owner sends a new worker: its place in a group, its memory, and its cores."""

import os

from meshd import limits
from meshd.mailbox.mailbox import Mailbox
from meshd.mailbox.tickets import U32_MAX
from meshd.program.spec import Spec
from meshd.relay.links import Link, Links
from meshd.worker.messages import Assignment


def should_spin(spec: Spec, links: Links) -> bool:
    """Spinning pays only while the other side is running too."""
    busy = len(links.ranks) * spec.manifest.nodes
    if links.relayed:
        busy += 1
    return max(1 if links.spans_hosts else 2, busy) <= limits.cores()


def cores_for(spec: Spec, links: Links, rank: int) -> list[int]:
    """Members that fill the cores evenly stay put. Left alone they swap cores whenever the daemon
    borrows one, and lose their caches. Any other group is better left to the scheduler."""
    cores = sorted(os.sched_getaffinity(0))
    is_direct = spec.link is Link.DIRECT and not links.spans_hosts
    even = is_direct and spec.manifest.nodes == 1 and spec.size % len(cores) == 0
    return [cores[rank % len(cores)]] if even and len(cores) == limits.cores() else cores


def assignment_for(
    spec: Spec, place: tuple[int, int], mailbox: Mailbox, links: Links, epoch: int = 0
) -> Assignment:
    """For a view that is fresh or in use, and an owner that needs no eventfd."""
    rank, node = place
    return Assignment(
        spec=spec,
        rank=rank,
        node=node,
        epoch=epoch,
        next_ticket=next(iter(mailbox.open), mailbox.next_ticket) & U32_MAX,
        reserved_bytes=mailbox.view.reserved_bytes,
        geometry=links.geometry,
        spin=should_spin(spec, links),
        cores=cores_for(spec, links, rank),
        notify=False,
    )
