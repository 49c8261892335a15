"""What mpi4py's own suite does not ask: rank order, the shortcuts, and mistakes."""

import pytest


def test_every_sum_is_in_rank_order(scripts, link):
    source = """
    from functools import reduce
    others = world.Dup(), world.Split(0, rank)
    for count in (1, 5, 3000, 40_000, 700_001):
        parts = [np.random.default_rng(n).normal(0, 10.0 ** n, count).astype("f") for n in range(size)]
        x, right = parts[rank], reduce(np.add, parts)
        for comm in (world, *others):
            for repeat in range(2):  # the second may take a shortcut
                comm.Allreduce([x, MPI.FLOAT], out := np.empty_like(x))
                assert out.tobytes() == right.tobytes()
            comm.Allreduce(MPI.IN_PLACE, out := x.copy())
            assert out.tobytes() == right.tobytes()
        world.Iallreduce(x, out := np.empty_like(x)).Wait()
        assert out.tobytes() == right.tobytes()
        world.Scan(x, out)
        assert out.tobytes() == reduce(np.add, parts[: rank + 1]).tobytes()
    print(world.allreduce(str(rank)))
    """
    assert scripts.run(source, "--link", link, n=4) == "0123\n" * 4


def test_random_traffic_matches_by_mpis_rules(scripts, link):
    """Plain and strided, short and long, so that shortcuts and the general path take turns."""
    source = """
    import random
    dice, peer = random.Random(1), 1 - rank
    every_other = MPI.LONG.Create_resized(0, 16).Commit()
    for batch in range(400):
        plan = [(dice.randrange(3), dice.choice([0, 1, 7, 500, 9000, 70_000]), dice.random() < 0.3)
                for _ in range(dice.randrange(1, 6))]
        by_tag = sorted(enumerate(plan), key=lambda it: it[1][0] * (batch % 3 - 1))
        posted = dice.randrange(len(plan) + 1)
        spec = lambda x, n, gaps: [x, n, every_other] if gaps else x[:n]
        outs = {at: np.full(2 * n, -1) for at, (_, n, _) in by_tag}
        requests = [world.Irecv(spec(outs[at], n, gaps), peer, tag) for at, (tag, n, gaps) in by_tag[:posted]]
        requests += [world.Isend(np.arange(n) + at, peer, tag) for at, (tag, n, _) in enumerate(plan)]
        for at, (tag, n, gaps) in by_tag[posted:]:
            world.Recv(spec(outs[at], n, gaps), peer, tag)
        MPI.Request.Waitall(requests, statuses := [] if batch % 2 else None)
        for status, (_, (tag, n, _)) in zip(statuses or (), by_tag[:posted]):
            assert (status.source, status.tag, status.Get_count(MPI.LONG)) == (peer, tag, n)
        for at, (_, n, gaps) in by_tag:
            got, rest = (outs[at][::2], outs[at][1::2]) if gaps else np.split(outs[at], 2)
            assert (got == np.arange(n) + at).all() and (rest == -1).all()
    """
    scripts.run(source, "--link", link)


def test_derived_types_pick_what_numpy_does(scripts):
    source = """
    a = np.arange(6 * 8 * 4.0).reshape(6, 8, 4)
    darray = lambda r: MPI.DOUBLE.Create_darray(4, r, a.shape, [MPI.DISTRIBUTE_BLOCK, MPI.DISTRIBUTE_CYCLIC, MPI.DISTRIBUTE_NONE], [-1, 2, -1], [2, 2, 1])
    for datatype, start, right in [
        (MPI.DOUBLE.Create_subarray(a.shape, (2, 3, 2), (1, 4, 1)), a, a[1:3, 4:7, 1:3]),
        (MPI.DOUBLE.Create_subarray(a.shape[::-1], (2, 3, 2), (1, 4, 1), MPI.ORDER_F), a, a[1:3, 4:7, 1:3]),
        (MPI.DOUBLE.Create_vector(6, 1, 32), a[0, 2, 3:], a[:, 2, 3]),
        (MPI.DOUBLE.Create_vector(3, 2, -4), a[1, 0], a.ravel()[[32, 33, 28, 29, 24, 25]]),
        (MPI.DOUBLE.Create_indexed([2, 1], [9, 3]), a, a.ravel()[[9, 10, 3]]),
        (darray(3), a, a[3:, [2, 3, 6, 7]]),
    ]:
        datatype.Commit()
        for peer in (rank, 1 - rank) * 2:
            world.Sendrecv([start, 1, datatype], peer, 0, out := np.zeros(right.shape), peer, 0)
            assert (out == right).all()
    for repeat in range(2):
        try: world.Send([a[5, 7], 2, datatype], 1 - rank)
        except MPI.Exception as error: print(error.error_class == MPI.ERR_BUFFER)
    """
    assert scripts.run(source) == "True\n" * 4


def test_external32_has_the_standards_bytes(scripts):
    source = """
    for datatype, x in (MPI.LONG, np.array([-2])), (MPI.LONG_DOUBLE, np.array([-1.5], "g")):
        packed = bytearray(datatype.Pack_external_size("external32", 1))
        datatype.Pack_external("external32", x, packed, 0)
        datatype.Unpack_external("external32", packed, 0, back := np.zeros_like(x))
        print(packed.hex().rstrip("0"), back[0])
    """
    assert scripts.run(source, n=1) == "fffffffe -2\nbfff8 -1.5\n"


def test_what_hurts_under_the_original(scripts):
    source = """
    if rank == 0:
        world.send(bytes(1 << 20), 1)
        world.Send(np.ones(4, "f"), 1)
        world.Send(np.ones(4, "f"), 1)
        world.Send(np.ones(4), 1)
        for _ in range(2):
            world.Send(np.asfortranarray([[1, 2], [3, 4]]), 1)
    else:
        print(len(world.irecv(source=0).wait()))
        for out in (np.empty(4, "i"), [np.empty(4, "i"), MPI.BYTE], np.empty(3)):
            try: world.Recv(out, 0)
            except MPI.Exception as error: print(error)
        for _ in range(2):
            world.Recv(out := np.empty((2, 2), int), 0)
        print(out.tolist())
    """
    long, mistyped, truncated, transposed = scripts.run(source).splitlines()
    assert long == "1048576" and transposed == "[[1, 3], [2, 4]]"
    assert "sent float32, and this receive expects int32" in mistyped
    assert "MPI_ERR_TRUNCATE: rank 0 sent 32 bytes" in truncated
    assert scripts.err.count("\n") == 1 and "it.py:15: a Fortran-ordered array" in scripts.err


@pytest.mark.slow
def test_messages_over_two_gibibytes(scripts):
    source = """
    x = np.zeros(2**31 + 8, "B")
    x[-1] = 7 * (rank == 0)
    world.Bcast([x, len(x), MPI.BYTE])
    print(x[-1])
    """
    assert scripts.run(source, "--no-snapshots") == "7\n7\n"


def test_calls_may_come_from_any_thread(scripts):
    source = """
    from concurrent.futures import ThreadPoolExecutor
    def talk(comm):
        total = 0
        for n in range(300):
            total += comm.sendrecv(n, 1 - rank, source=MPI.ANY_SOURCE)
            comm.Allreduce(MPI.IN_PLACE, x := np.ones(n * 40))
            total += int(x.sum())
        return total
    with ThreadPoolExecutor(4) as pool:
        print(set(pool.map(talk, [world, *(world.Dup() for _ in range(3))])))
    """
    assert scripts.run(source) == f"{{{81 * sum(range(300))}}}\n" * 2


@pytest.mark.parametrize(
    ("source", "said"),
    [
        (
            "if rank: world.recv(source=0, tag=4)\nelse: world.send(1, 1, 5); world.Ssend(b'', 1)",
            ["deadlock", "rank 0 waits in Ssend(dest=1, tag=0) at {}:3", "recv(source=0, tag=4) at {}:2", "tag 5, which has not"],
        ),
        ("if rank: world.Irecv(np.empty(1), 0, 3).Wait()", ["deadlock", "rank 0 has ended", "from rank 0 with tag 3"]),
        ("if rank: world.Barrier()\nelse: MPI.Finalize()", ["deadlock", "Barrier() at {}:2", "Finalize() at {}:3"]),
        (
            "if rank: world.Barrier()\nelse: world.Allreduce(MPI.IN_PLACE, np.ones(1))",
            ["do not match", "rank 0 waits in Allreduce() of 8 bytes of float64 at {}:3", "rank 1 waits in Barrier() at {}:2"],
        ),
        ("world.Allreduce(MPI.IN_PLACE, np.ones(1 + rank))", ["do not match", "Allreduce() of 16 bytes of float64 at {}:2"]),
        ("world.Bcast(np.ones(1 + rank))", ["do not match", "sent 8 bytes of float64, where rank 1 expects 16"]),
        ("world.bcast(1, rank)", ["do not match", "called bcast(root=0) at {}:2", "called bcast(root=1)"]),
        (
            "if rank: world.gather(1, 1)\nelse: world.bcast(1)",
            ["do not match", "rank 0 called bcast(root=0) at {}:3", "gather(root=1) at {}:2"],
        ),
        (
            "import threading; (it := threading.Thread(target=lambda: world.recv())).start(); it.join()",
            ["deadlock", "recv(source=ANY_SOURCE, tag=ANY_TAG) at {}:2"],
        ),
    ],
)  # fmt: skip
def test_a_mistake_is_named_with_each_ranks_line(scripts, source, said):
    scripts.run(source, status=1)
    assert [it for it in said if it.format(scripts.folder / "it.py") not in scripts.err] == []


def test_a_poller_and_a_busy_thread_do_not_count_as_waiting(scripts):
    source = """
    import threading
    if rank == 0:
        end = time.monotonic() + 0.4
        while time.monotonic() < end: world.Iprobe(1)
        threading.Timer(0.4, world.send, (7, 1)).start()
        print(world.recv(source=1))
    else:
        world.send(world.recv(source=0), 0)
    """
    assert scripts.run(source) == "7\n"


def test_sync_sends_expose_a_program_that_needs_buffering(scripts):
    source = "world.send(1, 1 - rank); world.recv(source=1 - rank)"
    scripts.run(source)
    scripts.run(source, "--sync-sends", status=1)
    assert "deadlock" in scripts.err and "send(dest=1, tag=0)" in scripts.err


def test_finalize_waits_for_the_others(scripts):
    source = """
    if rank == 1:
        time.sleep(0.2)
        Path("late").touch()
    if rank < 2:
        MPI.Finalize()
        print(Path("late").exists())
    """
    assert scripts.run(source, n=3) == "True\nTrue\n"


@pytest.mark.parametrize(
    "take",
    [
        "world.recv()",
        "world.recv(source=next(s.source for s in iter(MPI.Status, 0) if world.iprobe(status=s)))",
        "MPI.Request.waitany(requests)[1]",
    ],
)
@pytest.mark.slow
def test_one_seed_gives_one_order_and_others_give_others(scripts, take):
    source = f"""
    import random
    if rank:
        for _ in range(3):
            time.sleep(random.SystemRandom().random() / 100)
            world.send(rank, 0)
    else:
        requests = [world.irecv(source=1 + n % 3) for n in range(9 * {"waitany" in take})]
        print([{take} for _ in range(9)])
    """
    orders = [scripts.run(source, "--order", seed, n=4) for seed in (1, 1, 2)]
    assert orders[0] == orders[1] != orders[2]


def test_a_seed_can_let_a_poll_come_too_early_and_a_failure_names_the_seed(scripts):
    source = """
    if rank:
        for _ in range(20): world.send(0, 0)
    world.barrier()
    assert rank or all(world.iprobe(source=1) and not world.recv(source=1) for _ in range(20))
    """
    scripts.run(source, "--order", 5, status=1)
    assert "AssertionError" in scripts.err and "give --order 5" in scripts.err
