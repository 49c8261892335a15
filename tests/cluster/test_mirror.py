import shutil
from types import SimpleNamespace

import pytest

from meshd.cluster.leading.mirror import Mirror, apply_changes
from meshd.daemon.storage.disk import Disk

OLD = "state.d/checkpoints/it/old.npz"
JOURNAL = "state.d/journals/it/000000000000.journal"


def contents(folder):
    return {
        str(it.relative_to(folder)): it.read_bytes() for it in folder.rglob("*") if it.is_file()
    }


@pytest.mark.parametrize("mishap", [None, "deleted", "cut short"])
async def test_only_a_journals_new_bytes_travel_unless_the_deputy_lacks_the_old(tmp_path, mishap):
    leader, deputy, sent = tmp_path / "leader", tmp_path / "deputy", []

    async def send(changes):
        sent.append(changes)
        return apply_changes(deputy, changes, SimpleNamespace(mend=bool), Disk())

    for name in (JOURNAL, "state", OLD, "state.d/images/it/\udce9.partial"):
        (leader / name).parent.mkdir(parents=True, exist_ok=True)
        (leader / name).write_bytes(b"first")
    mirror = Mirror(leader, Disk())
    await mirror.update(send)

    with (leader / JOURNAL).open("ab") as journal:
        journal.write(b"second")
    (leader / OLD).unlink()
    if mishap == "deleted":
        shutil.rmtree(deputy)
    elif mishap:
        (deputy / JOURNAL).write_bytes(b"fir")
    await mirror.update(send)
    assert sent[1].tails == {JOURNAL.encode(): (5, b"second")}
    assert len(sent) == (3 if mishap else 2) and contents(deputy) == contents(leader)
