"""Rounds and the relay in one process, stepped by hand."""

import fcntl
import inspect
import os
from contextlib import closing
from functools import reduce

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshd.mailbox.region import map_whole
from meshd.relay.exchange import Mismatch, join
from meshd.relay.links import Link, geometry_of
from support.bench import PENDING, Bench, poke
from support.daemons import run_json


def test_a_round_is_delivered_even_when_its_sender_is_already_in_the_next():
    with closing(Bench(2)) as bench:
        a, b = bench.members
        a1, b1 = a.allreduce(1), b.allreduce(10)
        assert poke(a1) is PENDING and poke(b1) is PENDING
        bench.deliver(0)
        assert poke(b1) == 11
        b2 = b.allreduce(2000)
        assert poke(b2) is PENDING
        assert bench.relay.released(1) == 2  # a newest-only relay would now skip B's round 1

        bench.deliver(1)
        assert poke(a1) == 11
        a2 = a.allreduce(200)
        assert poke(a2) is PENDING
        bench.deliver(1)
        bench.deliver(0)
        assert poke(a2) == poke(b2) == 2200
        assert not bench.relay.due(0) and not bench.relay.due(1)


def test_a_copied_slot_counts_only_once_its_counter_is_forwarded():
    with closing(Bench(2)) as bench:
        first, second = (member.allreduce(1) for member in bench.members)
        poke(second)
        bench.relay.copy(1)
        assert poke(first) is PENDING
        bench.relay.forward(1)
        assert poke(first) == 2


def test_the_relay_survives_a_page_full_of_nonsense():
    with closing(Bench(2)) as bench:
        page = map_whole(bench.fds_for(0)[0])
        page[:] = b"\xff" * len(page)
        assert not bench.relay.due(0)
        bench.relay.copy(0)  # claims 4 GiB of payload
        assert not bench.relay.flows_due(0) and bench.relay.copy_flow(0, 1) == 0


def test_a_page_of_another_layout_version_is_refused():
    with closing(Bench(1)) as bench:
        map_whole(bench.fds_for(0)[0])[4] += 1
        with pytest.raises(ValueError, match="layout version 3"):
            join(bench.fds_for(0), 0, bench.geometry, 0, spin=False)


def test_a_direct_member_can_only_read_the_others_pages():
    with closing(Bench(3, Link.DIRECT)) as bench:
        modes = [fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE for fd in bench.fds_for(1)[:3]]
        assert modes == [os.O_RDONLY, os.O_RDWR, os.O_RDONLY]


@given(
    size=st.integers(1, 4),
    link=st.sampled_from(Link),
    dtype=st.sampled_from([*"?bhilBHILefdgFDG", ">f4", "q"]),
    shape=st.sampled_from(
        [(), (0,), (5,), (3, 4), (1,) * 8, (geometry_of(2, Link.DIRECT).slot_bytes // 7,)]
    ),
    op=st.sampled_from(["sum", "min", "max"]),
    out=st.sampled_from(["new", "x", "other", "strided"]),
    seed=st.integers(0, 1000),
)
def test_allreduce_folds_in_rank_order(size, link, dtype, shape, op, out, seed):
    rng = np.random.default_rng(seed)
    noise = rng.integers(-(2**62), 2**62, (size, *shape))
    parts = (noise / 2**55 if np.dtype(dtype).kind in "fc" else noise).astype(dtype)
    xs = [parts[rank, ...].copy() for rank in range(size)]
    expected = reduce({"sum": np.add, "min": np.minimum, "max": np.maximum}[op], xs).copy()
    outs = [
        {
            "new": None,
            "x": x,
            "other": x.copy(),
            "strided": np.stack([x, x], -1, dtype=x.dtype)[..., 0],
        }[out]
        for x in xs
    ]
    with closing(Bench(size, link)) as bench:
        calls = [
            m.allreduce(x, op=op, out=o) for m, x, o in zip(bench.members, xs, outs, strict=True)
        ]
        for result, wanted in zip(bench.run(calls), outs, strict=True):
            assert wanted is None or result is wanted
            np.testing.assert_array_equal(result, np.asarray(expected, dtype), strict=True)


@pytest.mark.parametrize("size", [2, 3, 4])
@pytest.mark.parametrize("in_place", [False, True])
def test_a_sum_that_is_shared_out_folds_in_rank_order(size, in_place):
    xs = np.random.default_rng(size).standard_normal((size, 300_001), np.float32)
    expected = reduce(np.add, xs)
    with closing(Bench(size, Link.DIRECT)) as bench:
        pairs = zip(bench.members, xs, strict=True)
        for result in bench.run([m.allreduce(x, out=x if in_place else None) for m, x in pairs]):
            np.testing.assert_array_equal(result, expected, strict=True)


@pytest.mark.parametrize("count", [3, 100_000])
def test_gather_broadcast_and_barrier(link, count):
    xs = [np.arange(2 * count)[::2] + rank for rank in range(3)]
    with closing(Bench(3, Link(link))) as bench:
        pairs = list(zip(bench.members, xs, strict=True))
        for result in bench.run([member.allgather(x) for member, x in pairs]):
            np.testing.assert_array_equal(result, np.stack(xs))
        for result in bench.run([member.broadcast(x, root=2) for member, x in pairs]):
            np.testing.assert_array_equal(result, xs[2])
        assert bench.run([member.barrier() for member in bench.members]) == [None] * 3


def test_nan_wins_a_minimum_from_either_side():
    with closing(Bench(2)) as bench:
        a, b = bench.members
        calls = [a.allreduce([np.nan, 1.0], op="min"), b.allreduce([1.0, np.nan], op="min")]
        assert np.isnan(bench.run(calls)).all()


def test_out_may_overlap_x_across_several_rounds():
    data = np.arange(100_001.0)
    with closing(Bench(1)) as bench:
        bench.run([bench.members[0].allreduce(data[:-1], out=data[1:])])
    np.testing.assert_array_equal(data[1:], np.arange(100_000.0))


def test_a_result_is_the_callers_for_good():
    with closing(Bench(2)) as bench:
        kept, _ = bench.run([member.allreduce([1, 2]) for member in bench.members])
        for _ in range(3):
            bench.run([member.allreduce([7, 7]) for member in bench.members])
    del bench
    assert kept.tolist() == [2, 4]


@pytest.mark.parametrize(
    ("call", "shown"),
    [
        (lambda m: m.allreduce(np.zeros((3, 4))), "allreduce(float64 (3, 4), op='sum')"),
        (lambda m: m.allreduce(np.zeros((2, 6), int)), "allreduce(int64 (2, 6), op='sum')"),
        (lambda m: m.allreduce(np.zeros((2, 6)), op="max"), "allreduce(float64 (2, 6), op='max')"),
        (lambda m: m.broadcast(np.zeros((2, 6)), 1), "broadcast(float64 (2, 6), root=1)"),
        (lambda m: m.barrier(), "barrier()"),
    ],
)
def test_different_calls_in_one_round_are_both_shown(call, shown):
    with closing(Bench(2, Link.DIRECT)) as bench, pytest.raises(Mismatch) as raised:
        bench.run([bench.members[0].allreduce(np.zeros((2, 6))), call(bench.members[1])])
    assert "rank 0 called allreduce(float64 (2, 6), op='sum')" in str(raised.value)
    assert f"rank 1 called {shown}" in str(raised.value)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.allreduce("text"), "take numbers"),
        (lambda m: m.allreduce(1, op="mean"), "not 'mean'"),
        (lambda m: m.allreduce([1.0], out=np.zeros(2)), "`out` must be"),
        (lambda m: m.allreduce(np.zeros(2, "e"), out=np.zeros((1, 2), "e")), "`out` must be"),
        (lambda m: m.allreduce(np.zeros(1), out=np.frombuffer(bytes(8))), "read-only"),
        (lambda m: m.allreduce(s := np.float32(1), out=s), "`out` must be"),
        (lambda m: m.broadcast(1, root=1), "root must be"),
    ],
)
def test_a_bad_call_sends_nothing(call, message):
    with closing(Bench(1)) as bench:
        with pytest.raises((TypeError, ValueError), match=message):
            poke(call(bench.members[0]))
        assert bench.relay.released(0) == 0


def test_a_parked_round_folds_what_was_sent_even_if_x_has_changed_since():
    with closing(Bench(2, Link.DIRECT)) as bench:
        x = np.ones(3)
        first = bench.members[0].allreduce(x, out=np.empty(3))
        assert poke(first) is PENDING
        x[:] = 100
        assert np.array_equal(
            bench.run([first, bench.members[1].allreduce([2.0] * 3)]), [[3] * 3] * 2
        )


@pytest.mark.parametrize("out", [None, np.zeros(1000)])
def test_an_unaligned_array_is_summed(out):
    x = np.frombuffer(b"." + np.arange(1000.0).tobytes(), offset=1)
    with closing(Bench(1)) as bench:
        np.testing.assert_array_equal(bench.run([bench.members[0].allreduce(x, out=out)])[0], x)


def test_a_program_owns_a_small_sum_even_one_that_it_has_waited_long_for(write_program, link):
    body = """
        async def step(self):
            if self.ctx.step == 1 and self.ctx.rank: time.sleep(0.15)  # so that the other parks
            total = await self.ctx.allreduce(x := np.full(2, 3))
            total.resize(3)  # which numpy refuses if anything else refers to it
            assert total.tolist() == [6, 6, 0] and x.tolist() == [3, 3]
    """
    assert run_json(write_program(body), "-n", 2, "--steps", 3, "--link", link)["state"] == "done"


def test_a_small_sum_behaves_as_the_coroutine_that_it_stands_for():
    x = np.ones(3)
    with closing(Bench(1)) as bench:
        allreduce = bench.members[0].allreduce
        call = allreduce(x)
        assert inspect.iscoroutine(call) and call.__name__ == "allreduce"
        call.close()

        async def twice():
            call = allreduce(x, out=x)
            assert await call is x
            await call

        with pytest.raises(RuntimeError, match="already awaited"):
            twice().send(None)
        with pytest.raises(StopIteration) as stop:
            next(allreduce(x))  # as `await` does it from Python 3.12 on
        assert stop.value.value.tolist() == [1, 1, 1]
        with pytest.raises(TypeError, match="unexpected keyword argument 'to'"):
            allreduce(x, to=1)
