from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshd.daemon.commit_store import CommitStore, Draft, Pin
from meshd.errors import InputError
from meshd.mailbox.region import Budget
from meshd.worker.snapshot import Piece


def commit(pin, *contents):
    """Returns how many pieces had to be written."""
    draft, pieces, written = Draft(pin.store), list(map(Piece.of, contents)), 0
    for piece, data in zip(pieces, contents, strict=True):
        if draft.allot(piece, varies=True) is not None:
            draft.write(piece, data)
            written += 1
    draft.publish(pin, pieces)
    return written


@given(st.lists(st.tuples(st.integers(0, 2), st.lists(st.binary(max_size=200), max_size=4))))
def test_every_pin_keeps_its_bytes_and_the_budget_comes_back(commits):
    store = CommitStore(budget := Budget(1 << 30))
    pins, expected = [Pin(store) for _ in range(3)], [[], [], []]
    for index, contents in commits:
        there = {data for held in expected for data in held}
        assert commit(pins[index], *contents) == len(set(contents) - there)
        expected[index] = contents
        for data in (data for held in expected for data in held):
            assert b"".join(store.chunks(Piece.of(data))) == data
    for pin in pins:
        pin.release()
    assert budget.used_bytes == 0


def test_a_piece_that_a_dead_epoch_was_to_write_is_written_again():
    with Pin(CommitStore(Budget(1 << 20))) as pin:
        abandoned = Draft(pin.store)
        assert abandoned.allot(Piece.of(b"new")) is not None
        assert commit(pin, b"new") == 1
        abandoned.discard()
        assert b"".join(pin.store.chunks(Piece.of(b"new"))) == b"new"


def test_blobs_of_varying_length_use_the_same_room_again():
    with Pin(CommitStore(budget := Budget(1 << 30))) as pin:
        for length in range(3000, 4000):
            commit(pin, bytes(length))
        assert budget.used_bytes == 2 * 4096
        with pytest.raises(InputError, match="the commit store needs"):
            pin.reserve(2 << 30)


def test_a_replicated_array_is_stored_once_and_an_unchanged_one_is_not_copied(
    daemon, client, write_program
):
    body = """
        def __init__(self, ctx):
            self.still, self.moving = (ctx.array(n, 1 << 20, np.int64) for n in ("still", "moving"))
        def init(self): self.still[:] = np.arange(1 << 20)
        async def step(self): self.moving += 1
    """
    client.load(write_program(body, "policy = 'on_demand'"), n=4)
    for step in range(1, 6):
        client.advance("it", 1)
        assert set(client.get("it", "moving", 3)["values"]) == {step}
    assert np.array_equal(client.get("it", "still", 2)["values"], np.arange(1 << 20))
    fds = Path(f"/proc/{daemon.process.pid}/fd").iterdir()
    (store,) = [fd for fd in fds if "commit store" in str(fd.resolve())]
    assert store.stat().st_size == 3 * (8 << 20)
