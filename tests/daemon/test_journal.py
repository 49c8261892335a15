import pytest

from meshd.core.journal import Batch, Entry, Progress
from meshd.daemon.storage import segments
from meshd.daemon.storage.disk import Disk
from meshd.daemon.storage.journal import Journal
from meshd.daemon.storage.segments import encode_record
from meshd.errors import Error

ENTRIES = tuple(Entry(serial, 10 * serial, 2, 4, b"body") for serial in (1, 2, 3))
BATCHES = [Batch(entry.serial - 1, (entry,), entry.step, True) for entry in ENTRIES]


class QuickDisk(Disk):
    def sync(self, path):
        pass


def written(folder, batches):
    log = Journal(folder, QuickDisk())
    for batch in batches:
        log.append(batch)
    return log


def read(folder):
    warnings = []
    return Journal(folder, QuickDisk()).read(warnings.append)[0], warnings


def test_a_last_record_torn_anywhere_is_passed_over_and_the_journal_goes_on(tmp_path):
    written(tmp_path, BATCHES)
    (segment,) = tmp_path.iterdir()
    whole = segment.read_bytes()
    for end in range(len(whole) - len(encode_record(BATCHES[2], 0)) + 1, len(whole)):
        for filling in (0, len(whole)):
            segment.write_bytes(whole[:end].ljust(filling, b"\xff"))
            progress, warnings = read(tmp_path)
            assert progress == Progress(20, 0, ENTRIES[:2]) and "torn last record" in warnings[0]

    log, other = Journal(tmp_path, QuickDisk()), Entry(3, 25, 3, 0)
    log.read(lambda warning: None)
    log.append(Batch(2, (other,), 25, True))
    assert read(tmp_path)[0] == Progress(25, 0, (*ENTRIES[:2], other))


def test_damage_to_any_byte_of_an_earlier_record_never_hides_that_a_task_is_missing(tmp_path):
    written(tmp_path, BATCHES)
    (segment,) = tmp_path.iterdir()
    whole, size = segment.read_bytes(), len(encode_record(BATCHES[0], 0))
    for at in range(size, 2 * size):
        segment.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
        assert read(tmp_path)[0] in (Progress(30, 2, ENTRIES[2:]), Progress(30, 0, ENTRIES))


def test_a_record_inside_a_torn_request_is_no_record(tmp_path):
    forged = Entry(2, 0, 2, 0, encode_record(BATCHES[2], 0) + bytes(9))
    written(tmp_path, [BATCHES[0], Batch(1, (forged,), 10, True)])
    (segment,) = tmp_path.iterdir()
    segment.write_bytes(segment.read_bytes()[:-20])
    assert read(tmp_path)[0] == Progress(10, 0, ENTRIES[:1])


def test_trimming_deletes_whole_segments_but_never_the_newest(tmp_path, monkeypatch):
    monkeypatch.setattr(segments, "SEGMENT_BYTES", 1)
    log = written(tmp_path, BATCHES)
    log.trim(1)
    assert read(tmp_path) == (Progress(30, 1, ENTRIES[1:]), [])
    log.trim(3)
    assert read(tmp_path) == (Progress(30, 2, ENTRIES[2:]), [])


def test_a_later_version_and_a_missing_journal_are_errors(tmp_path, monkeypatch):
    with pytest.raises(Error, match="its journal is missing"):
        read(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(segments, "encode_record", lambda body, at, _: encode_record(body, at, 3))
        written(tmp_path, BATCHES)
    with pytest.raises(Error, match="format version 3"):
        read(tmp_path)


@pytest.mark.slow
def test_a_request_costs_its_own_bytes_and_a_full_journal_only_holds_clients_back(
    serve, write_program, tmp_path
):
    body = """
        async def step(self): pass
        def request(self, body): self.v += 1; return b""
    """
    daemon = serve("--state", "state")
    daemon.client.load(write_program(body, "policy = 'on_demand'"))
    for _ in range(260):
        daemon.client.req("it", bytes(1 << 20))
    with open(f"/proc/{daemon.process.pid}/io") as counts:
        assert int(dict(line.split(":") for line in counts)["wchar"]) < 270 << 20
    daemon.kill()
    assert serve("--state", "state").client.get("it", "v")["values"][0] == 260
