"""Pipes, beside multiprocessing.Queue."""

import time
from multiprocessing import Process, Queue

import numpy as np
from bench import PROGRAMS, Row, daemon, in_turns, until, warm

_HOPS = 500
_RECORDS = 200_000


def _run(*stages):
    processes = [Process(target=stage, args=args) for stage, *args in stages]
    for process in processes:
        process.start()
    for process in processes:
        process.join()


def _stamp(queue):
    for _ in range(_HOPS):
        time.sleep(0.002)
        queue.put(time.monotonic_ns().to_bytes(8))


def _time(queue, results):
    results.put([-int.from_bytes(queue.get()) + time.monotonic_ns() for _ in range(_HOPS)])


def pipe_hop():
    """From just before the push to the start of `consume`, with 500 records a second."""

    def ours():
        client.load(PROGRAMS / "timer")
        client.load(PROGRAMS / "stamps", steps=_HOPS)
        client.wait("stamps")
        until(lambda: client.status("timer")["pipes"]["consumed"] == _HOPS)
        hops = client.get("timer", "hops")["values"]
        client.unload("stamps")
        client.unload("timer")
        return warm(hops)

    def peer():
        queue, results = Queue(), Queue()
        _run((_stamp, queue), (_time, queue, results))
        return warm(results.get())

    with daemon() as (client, _):
        yield in_turns("one hop of a record; multiprocessing.Queue", ours, peer, 3)


def _count(queue):
    for number in range(_RECORDS):
        queue.put(number.to_bytes(16))


def _pass(source, target):
    for _ in range(_RECORDS):
        target.put(source.get())


def _tally(queue):
    for _ in range(_RECORDS):
        queue.get()


def pipe_rate():
    def ours():
        client.load(PROGRAMS / "tallies", set={"last": _RECORDS - 1})
        client.load(PROGRAMS / "passes")
        began = time.monotonic()
        client.load(PROGRAMS / "counts", steps=_RECORDS)
        client.wait("tallies")
        rate = _RECORDS / (time.monotonic() - began)
        for name in ("counts", "passes", "tallies"):
            client.unload(name)
        return rate

    def peer():
        first, second, began = Queue(1024), Queue(1024), time.monotonic()
        _run((_count, first), (_pass, first, second), (_tally, second))
        return _RECORDS / (time.monotonic() - began)

    with daemon() as (client, _):
        sides = np.transpose([(ours(), peer()) for _ in range(3)])
    rates = (f"{np.median(side):,.0f} records/s" for side in sides)
    measure = "records through three stages; two such queues"
    yield Row(measure, *rates, np.median(sides[0] / sides[1]), 1, at_least=True)
