"""Messages, uneven collectives and subgroups in one process, stepped by hand."""

import os
from contextlib import closing

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from meshd.mailbox.region import map_whole
from meshd.relay.exchange import Mismatch
from meshd.relay.links import Link, geometry_of
from support.bench import PENDING, Bench, Stuck, poke

CHANNEL_BYTES = geometry_of(2).channel_bytes
DTYPES = st.sampled_from([*"?bhilBHILefdgFDG"])
SHAPES = st.sampled_from([(), (0,), (5,), (0, 3), (3, 4), (1,) * 32, (CHANNEL_BYTES // 3 + 1,)])
OPS = st.sampled_from(["sum", "min", "max"])


def noise(seed, shape, dtype):
    numbers = np.random.default_rng(seed).integers(-(2**62), 2**62, shape)
    return np.asarray(numbers / 2**55 if np.dtype(dtype).kind in "fc" else numbers).astype(dtype)


def assert_same(got, expected):
    np.testing.assert_array_equal(got, expected, strict=True)


@given(
    st.sampled_from(Link),
    st.lists(st.tuples(DTYPES, SHAPES, st.integers(0, 2)), max_size=8),
    st.randoms(),
)
def test_a_receive_gets_the_oldest_message_with_its_tag(link, kinds, draw):
    sent = [(noise(at, shape, dtype), tag) for at, (dtype, shape, tag) in enumerate(kinds)]
    tags = draw.sample([tag for _, tag in sent], len(sent))

    async def both_send_first(member):
        for x, tag in sent:
            await member.send(copy := x.copy(), 1 - member.rank, tag=tag)
            copy[...] = 0
        return [await member.recv(1 - member.rank, tag=tag) for tag in tags]

    with closing(Bench(2, link)) as bench:
        for received in bench.each(both_send_first):
            waiting = {tag: [x for x, its in sent if its == tag] for tag in tags}
            for tag, got in zip(tags, received, strict=True):
                assert_same(got, waiting[tag].pop(0))


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("count", [4, 3 * CHANNEL_BYTES // 8])
@pytest.mark.parametrize("kind", ["apart", "x itself", "columns", "swapped bytes"])
def test_sendrecv_fills_any_out_that_fits(link, size, count, kind):
    async def pass_on(member):
        x = np.arange(count) + 1000.0 * member.rank
        table = np.stack([x, x], axis=1)
        x, out = {
            "apart": (x, np.empty(count)),
            "x itself": (x, x),
            "columns": (table[:, 0], table[:, 1]),
            "swapped bytes": (x.astype(">f8"), np.empty(count, ">f8")),
        }[kind]
        to, source = (member.rank + 1) % size, (member.rank - 1) % size
        assert await member.sendrecv(x, to, source, out=out) is out
        assert (out == np.arange(count) + 1000.0 * source).all()

    with closing(Bench(size, link)) as bench:
        bench.each(pass_on)


def test_nobody_is_none():
    with closing(Bench(2)) as bench:
        a, b = bench.members
        out = np.zeros(1, int)
        assert bench.run([a.sendrecv([7], 1, None, out=out), b.sendrecv(None, None, 0)]) == [
            None,
            [7],
        ]
        assert poke(a.sendrecv([7], None, None, out=out)) is None and out == 0


def test_a_message_matches_only_its_step_and_its_subgroup():
    with closing(Bench(2, Link.DIRECT)) as bench:
        a, b = bench.members
        poke(a.send(1, 1))
        poke(a.subgroup([0, 1]).send(2, 1))
        poke(a.subgroup([1, 0]).send(3, 0))
        poke(a.gather(4, root=1))
        a._step = b._step = 1
        poke(a.send(5, 1))
        assert poke(b.recv(0)) == 5
        b._step = 0
        assert poke(b.subgroup([1, 0]).recv(1)) == 3 and poke(b.subgroup([0, 1]).recv(0)) == 2
        assert poke(b.recv(0)) == 1 and poke(b.gather(0, root=1)) == [4, 0]


def test_copied_bytes_count_only_once_their_counter_is_forwarded():
    with closing(Bench(2)) as bench:
        poke(bench.members[0].send(7, 1))
        bench.relay.copy_flow(0, 1)
        assert poke(receive := bench.members[1].recv(0)) is PENDING
        bench.relay.forward_flow(0, 1)
        assert poke(receive) == 7


@pytest.mark.parametrize(
    "out", [np.zeros(3), np.zeros((2, 2)), np.zeros(4, "f"), np.zeros((3, 2))[:, 0]]
)
def test_a_message_that_does_not_fit_is_named_and_is_still_there(out):
    async def swap(member):
        x, other = np.ones(4), 1 - member.rank
        with pytest.raises(
            ValueError, match=rf"`out` does not fit .* rank {other}: .* float64 \(4,\)$"
        ):
            await member.sendrecv(x, other, other, out=out)
        assert_same(await member.recv(other), x)

    with closing(Bench(2)) as bench:
        bench.each(swap)
    assert not out.any()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.send(1, 2), "`to` must be a rank from 0 to 1, not 2"),
        (lambda m: m.send(1, -1), "not -1"),
        (lambda m: m.send(1, None), "not None"),
        (lambda m: m.recv("any"), "`source` must be a rank from 0 to 1, not 'any'"),
        (lambda m: m.sendrecv(np.ones(1), 1, 2), "`source` must be a rank"),
        (lambda m: m.sendrecv(np.ones(1), [1], None), "`to` must be a rank"),
        (lambda m: m.send(np.ones(1), 1, tag=-1), "a tag is an integer"),
        (lambda m: m.send(np.ones(1), 1, tag=2**63), "a tag is an integer"),
        (lambda m: m.send(np.ones(1), 1, tag="halo"), "a tag is an integer"),
        (lambda m: m.send({"a": 1}, 1), "take numbers, not object"),
        (lambda m: m.send(np.ma.masked_equal([1, 2], 2), 1), "masked array"),
        (lambda m: m.allreduce(np.ma.masked_equal([1, 2], 2)), "masked array"),
        (lambda m: m.sendrecv(1, 1, 1, out=[0]), "plain numpy array, not list"),
        (lambda m: m.sendrecv(1, 1, 1, out=np.frombuffer(bytes(8))), "read-only"),
        (lambda m: m.gather(1, root=2), "root must be a rank"),
        (lambda m: m.scatter(None), "must be a list by rank"),
        (lambda m: m.alltoall([1, 2, 3]), "each of 2 ranks, not 3"),
        (lambda m: m.alltoall([1, "text"]), "take numbers"),
        (lambda m: m.reduce_scatter(1), "a scalar has none"),
        (lambda m: m.reduce_scatter([1], op="mean"), "not 'mean'"),
        (lambda m: m.subgroup([0, 2]), "must be a rank from 0 to 1, not 2"),
        (lambda m: m.subgroup([0, 0]), "each rank once"),
        (lambda m: m.subgroup([1]), r"only its ranks make subgroup\(\[1\]\)"),
        (lambda m: m.subgroup([0]).send(1, 1), r"of subgroup\(\[0\]\) from 0 to 0"),
    ],
)
def test_a_bad_call_sends_nothing(call, message):
    with closing(Bench(2)) as bench:
        with pytest.raises((TypeError, ValueError), match=message):
            poke(call(bench.members[0]))
        assert not bench.relay.flows_due(0) and not bench.relay.due(0)


@given(st.integers(1, 4), st.sampled_from(Link), st.data())
@settings(max_examples=40)
def test_uneven_collectives_deliver_each_part_as_it_was(size, link, data):
    ranks, root = range(size), data.draw(st.integers(0, size - 1))
    parts = [[noise([a, b], data.draw(SHAPES), data.draw(DTYPES)) for b in ranks] for a in ranks]

    async def work(member):
        rank, own = member.rank, parts[member.rank]
        gathered = await member.gather(own[0], root)
        assert (gathered is None) == (rank != root)
        for source, got in enumerate(gathered or []):
            assert_same(got, parts[source][0])
        assert_same(await member.scatter(own if rank == root else None, root), parts[root][rank])
        received = await member.alltoall(own)
        for source in ranks:
            assert_same(received[source], parts[source][rank])
        assert not np.shares_memory(received[rank], own[rank])

    with closing(Bench(size, link)) as bench:
        bench.each(work)


def with_special_values(x, seed):
    if x.dtype.char in "fd" and x.size:
        special = np.array([np.nan, -np.nan, 0.0, -0.0, np.inf, -np.inf], x.dtype)
        x.flat[-40:] = np.random.default_rng(seed).choice(special, 40)
    return x


@given(st.integers(1, 5), DTYPES, st.sampled_from([(0,), (3,), (7, 11), (70_001,)]), OPS)
@settings(max_examples=60)
def test_every_way_to_fold_gives_the_bits_of_small_rounds(size, dtype, shape, op):
    xs = [with_special_values(noise(rank, shape, dtype), rank) for rank in range(size)]

    async def in_small_rounds(member):
        pieces = np.array_split(xs[member.rank], 1 + xs[0].nbytes // 4096)
        return np.concatenate([await member.allreduce(piece, op=op) for piece in pieces])

    async def in_every_way(member):
        x, everyone = xs[member.rank], member.subgroup(range(size))
        results = [await it.allreduce(x, op=op) for it in (member, everyone)]
        results.append(await member.allreduce(copy := x.copy(), op=op, out=copy))
        return [
            *results,
            np.concatenate(
                await member.gather(await member.reduce_scatter(x, op=op)) or [expected]
            ),
        ]

    with closing(Bench(size, Link.DIRECT)) as bench:
        expected = bench.each(in_small_rounds)[0]
    for link in Link:
        with closing(Bench(size, link)) as bench:
            for result in (it for results in bench.each(in_every_way) for it in results):
                assert_same(result, expected)
                assert dtype in "gG" or result.tobytes() == expected.tobytes()  # those have padding


def test_reduce_scatter_splits_as_numpy_does():
    x = np.arange(14.0).reshape(7, 2)
    with closing(Bench(4)) as bench:
        for got, expected in zip(
            bench.each(lambda m: m.reduce_scatter(x)), np.array_split(4 * x, 4), strict=True
        ):
            assert_same(got, expected)


def test_a_members_traffic_in_a_large_sum_does_not_grow_with_the_group():
    x = np.ones(1 << 17)
    for size in (4, 16):
        with closing(Bench(size)) as bench:
            assert (bench.each(lambda member: member.allreduce(x))[-1] == size).all()
            _, seen = bench.exchanges[0].stall()  # bytes sent to it, and its bytes taken
            assert bench.relay.released(0) == 1 and sum(seen) < 4.1 * x.nbytes


def test_large_sums_that_differ_in_size_are_shown(link):
    with closing(Bench(3, link)) as bench, pytest.raises(Mismatch, match=r"\(100000,\).*\(5,\)"):
        bench.each(lambda member: member.allreduce(np.ones(5 if member.rank else 100_000)))


def test_a_subgroup_has_its_own_order_and_leaves_the_others_alone(link):
    async def work(member):
        if member.rank == 1:
            return None
        sub = member.subgroup([3, 0, 2])
        await sub.barrier()
        inner = sub.subgroup([2, 0]) if sub.rank != 1 else sub.subgroup([1])
        return (
            sub.rank,
            (await sub.allgather(member.rank)).tolist(),
            int(await sub.broadcast(member.rank, root=2)),
            float(await sub.allreduce([1e30, 0, 1.0, -1e30][member.rank])),
            (await inner.allgather(member.rank)).tolist(),
        )

    with closing(Bench(4, link)) as bench:
        assert bench.each(work) == [
            (1, [3, 0, 2], 2, 1.0, [0]),
            None,
            (2, [3, 0, 2], 2, 1.0, [2, 3]),
            (0, [3, 0, 2], 2, 1.0, [2, 3]),
        ]


@pytest.mark.parametrize(
    "call",
    [
        lambda sub: sub.allreduce(np.zeros([(2, 6), (3, 4)][sub.rank])),
        lambda sub: sub.allreduce(np.zeros(2, "fi"[sub.rank])),
        lambda sub: sub.allreduce(1, op=["sum", "max"][sub.rank]),
        lambda sub: sub.allgather(np.zeros(sub.rank)),
        lambda sub: sub.broadcast(np.zeros(sub.rank)),
        lambda sub: sub.reduce_scatter(np.zeros(4 + sub.rank)),
    ],
)
def test_collectives_that_differ_give_no_result(call):
    with closing(Bench(2)) as bench, pytest.raises(Stuck):
        bench.each(lambda member: call(member.subgroup([0, 1])))


def test_a_full_inbox_holds_the_sender_back_and_still_takes_in_what_is_awaited(link):
    x, sent = np.ones(10_000, np.uint8), []

    async def flood(member):
        for count in range(300):
            await member.send(x, 0)
            sent.append(count)

    async def receive(member):
        await member.recv(2)
        held_back_at = len(sent)
        for _ in range(300):
            await member.recv(1)
        return held_back_at

    with closing(Bench(3, link, max_inbox_bytes=500_000)) as bench:
        calls = [receive(bench.members[0]), flood(bench.members[1])]
        for _ in range(50):
            assert [poke(call) for call in calls] == [PENDING, PENDING]
            if bench.relayed:
                bench.carry(0), bench.carry(1)
        assert bench.exchanges[0].inbox_is_full()
        held_back_at, _, _ = bench.run([*calls, bench.members[2].send(np.ones(10**6), 0)])
    assert 500_000 < held_back_at * x.nbytes < 500_000 + x.nbytes + CHANNEL_BYTES


def test_memory_follows_the_pairs_that_talk(link):
    def allocated():
        return sum(512 * os.fstat(page.fd).st_blocks for page in bench._pages)

    with closing(Bench(64, link)) as bench:
        before, budgeted = allocated(), bench.budget.used_bytes
        bench.each(lambda m: m.sendrecv(np.ones(50_000), (m.rank + 1) % 64, (m.rank - 1) % 64))
        bench.charge_for_channels()
        expected = 64 * bench.geometry.channel_bytes * (2 if bench.relayed else 1)
        assert allocated() - before == bench.budget.used_bytes - budgeted == expected
    assert bench.budget.used_bytes == 0


@given(st.randoms())
@settings(max_examples=30)
def test_the_relay_survives_any_counters(draw):
    with closing(Bench(2)) as bench:
        words = memoryview(map_whole(bench.fds_for(0)[0]))[:4096].cast("Q")
        for _ in range(5):
            for at in range(16, len(words), 16):
                words[at] = draw.choice([0, 64, CHANNEL_BYTES, CHANNEL_BYTES + 1, 2**63, 2**64 - 1])
            assert bench.relay.copy_flow(0, 1) <= CHANNEL_BYTES
            bench.relay.forward_flow(0, 1)
