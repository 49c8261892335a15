"""A job queue among model workers and a model disk. A seed orders it all."""

import random

import pytest

from meshd.core.faults import Fault
from meshd.core.jobs.job import Job
from meshd.core.jobs.queue import JobQueue
from meshd.core.jobs.records import JobOptions, JobState, Outcomes, Submitted
from meshd.worker.leases import LeaseReport

RANGES = ((5, 90), (2**32 - 40, 2**32 + 40))
VALUES = [value for start, end in RANGES for value in range(start, end)]
KILLER = 100  # the index of an item that crashes its worker


@pytest.mark.parametrize("seed", range(100))
def test_each_item_ends_once_whatever_happens(seed):
    chance, submitted = random.Random(seed), Submitted(len(VALUES), RANGES, JobOptions())
    disk, told = [], set()

    def restart():
        queue, job = JobQueue(), Job(1, submitted, 0.0)
        counted = [record for record in disk if job.apply(record)]
        assert told <= {id(record) for record in counted}
        job.resume(0.0)
        queue.add(job)
        return queue, job

    queue, job = restart()
    while job.state is JobState.RUNNING:
        held, luck = chance.choice([*queue.leases.values(), None]), chance.random()
        if not held and luck < 0.02:
            queue, job = restart()
        elif not held and luck < 0.5 and queue.has_unwritten:
            records, fails = [record for _, record in queue.begin_write()], luck < 0.1
            disk += records[: chance.randint(0, len(records))] if fails else records
            queue.end_write("the disk is full" if fails else None)
            if not fails:
                told |= set(map(id, records))
        elif not held:
            if queue.next_job(0):
                queue.lease(job, 0, 2, 0.0, sets_up=False)
        else:
            work(queue, held, chance)

    outcomes = [it for it in {id(it): it for it in disk}.values() if isinstance(it, Outcomes)]
    ended = sorted((at, it) for record in outcomes for at, it in record.results.items())
    assert ended == [(at, b"%d" % value) for at, value in enumerate(VALUES) if at != KILLER]
    assert (job.done, job.failed, list(job.failures)) == (len(VALUES) - 1, 1, [KILLER])


def work(queue, held, chance):
    lease, luck = held.lease, chance.random()
    assert lease.first_value >> 32 == (lease.first_value + lease.count - 1) >> 32
    begun = chance.choice([lease.count, chance.randint(1, lease.count)])
    if luck < 0.05:
        queue.give_up(held)
    elif luck < 0.15:
        queue.cut(held, begun)
    elif lease.first <= KILLER < lease.first + begun:
        queue.lost(held, KILLER + 1 - lease.first, Fault(0, None, True, "crashed"), 0.0)
    elif luck < 0.2:
        queue.lost(held, begun, Fault(0, None, False, "was killed"), 0.0)
    else:
        results = {lease.first + k: b"%d" % (lease.first_value + k) for k in range(begun)}
        queue.reported(held, LeaseReport(begun, 0.001, results, {}, 0), 0.0)


def test_leases_grow_for_tiny_items_and_shrink_towards_the_end():
    job, counts = Job(1, Submitted(100_000, None, JobOptions()), 0.0), []
    while job.queued:
        counts.append(job.take(workers=2)[1])
        job.paced(counts[-1], counts[-1] * 1e-5)
    assert counts[:3] == [1, 8, 64] and max(counts) in (9999, 10_000) and counts[-4:] == [1] * 4
