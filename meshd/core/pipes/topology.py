"""Which groups fit together, and when they wait for each other for ever."""

from collections.abc import Collection, Mapping
from graphlib import CycleError, TopologicalSorter

from meshd.program.manifest import FeedShape, Manifest


def misfit(producer: str, feed: FeedShape, consumer: Manifest) -> str | None:
    """Why these two cannot be connected."""
    told = f"{producer} feeds {feed.consumer}"
    if not (inbox := consumer.inbox_shape):
        return f"{told}, which has no `inbox` in its program.toml"
    if feed.type != inbox.type:
        return f"type mismatch: {told} with {feed.type!r}, and its inbox takes {inbox.type!r}"
    if feed.record_bytes not in (None, inbox.record_bytes):
        return (
            f"size mismatch: {told} with records of {feed.record_bytes} bytes, and its inbox takes "
            f"{inbox.record_bytes}"
        )
    return None


def find_misfit(name: str, groups: Mapping[str, Manifest]) -> str | None:
    """Among the pipes that lead to or from one of these groups."""
    for producer, manifest in groups.items():
        feeds = [feed for feed in manifest.feed_shapes if feed.consumer in groups]
        if name != producer and all(feed.consumer != name for feed in feeds):
            continue
        for feed in feeds:
            is_ours = name in (producer, feed.consumer)
            if is_ours and (reason := misfit(producer, feed, groups[feed.consumer])):
                return reason
        first_of_type: dict[str, tuple[str, int]] = {}
        for other in (producer, *(feed.consumer for feed in feeds)):
            if inbox := groups[other].inbox_shape:
                first, size = first_of_type.setdefault(inbox.type, (other, inbox.record_bytes))
                if size != inbox.record_bytes:
                    return (
                        f"size mismatch: a record of type {inbox.type!r} has {size} bytes in the "
                        f"inbox of {first}, and {inbox.record_bytes} in that of {other}; give "
                        "them one size, or each a type of its own"
                    )
    return None


def find_deadlock(stuck_behind: Mapping[str, Collection[str]]) -> tuple[list[str], str] | None:
    """`stuck_behind` has each group that cannot consume, with the full inboxes that it feeds.
    Returns the groups of a cycle, and its story."""
    try:
        TopologicalSorter(stuck_behind).prepare()
    except CycleError as error:
        cycle: list[str] = error.args[1][::-1]
        waits = ", which waits for ".join(cycle[1:])
        return cycle[1:], (
            f"deadlock: a cycle of full inboxes: {cycle[0]} waits for {waits}. What they consume "
            "makes them push as much again; put fewer records into the cycle, or make an `inbox` "
            "larger"
        )
    return None
