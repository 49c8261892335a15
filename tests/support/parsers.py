"""Each function feeds bytes to one parser, and checks that it answers or refuses, and no more."""

import json
import os
import random
import tempfile
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import msgpack

from meshd import InputError
from meshd.cli.launch_line import split_launch_line
from meshd.control import wire
from meshd.control.dispatch import parse
from meshd.control.text_port import wire as text
from meshd.daemon.scripts.transcript import Transcript
from meshd.daemon.storage.disk import Disk
from meshd.daemon.storage.segments import Segments
from meshd.program import items
from meshd.program.documents import plain, read_document
from meshd.program.manifest import read_manifest
from meshd.program.setting_values import by_format


def rpc(data):
    try:
        for frame in wire.Requests().feed(data):
            if isinstance(frame, list) and len(frame) == 4:
                parse(frame[2], frame[3])
    except InputError as error:
        assert msgpack.unpackb(wire.reply(None, error))[2]["message"]


def text_port(data):
    """However the bytes are cut up, they mean the same."""

    def parsed(chunks):
        parser, found = text.Parser(), []
        for chunk in [*filter(None, chunks), b""]:
            found += parser.feed(chunk)
            if found and getattr(found[-1], "final", False):
                break
        return found

    assert parsed([data]) == parsed(data[at : at + 7] for at in range(0, len(data), 7))


def documents(data):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "program.toml").write_bytes(b"name = 'a'\n" + data)
        with suppress(InputError):
            read_manifest(folder)
        for file in ("c.json", "c.yaml"):
            (folder / file).write_bytes(data)
            with suppress(InputError):
                msgpack.packb(plain(by_format(read_document(folder / file)), file))


def job_items(data):
    with suppress(InputError):
        ranges = items.parse_set(data.decode(errors="replace"))
        assert all(first[1] < second[0] for first, second in pairwise(ranges))
    with tempfile.TemporaryDirectory() as name, suppress(InputError):
        (path := Path(name, "items.jsonl")).write_bytes(data)
        for line in items.read_item_file(path):
            json.loads(line)


def pipe_shapes(data):
    inbox, _, feed = data.decode(errors="replace").partition(" ")
    with tempfile.TemporaryDirectory() as name, suppress(InputError):
        keys = f"inbox = {json.dumps(inbox)}\ninbox_type = 't'\nfeeds = [{json.dumps(feed)}]"
        Path(name, "program.toml").write_text(f"name = 'a'\n{keys}")
        manifest = read_manifest(Path(name))
        assert manifest.inbox_shape.record_bytes % 4 == 0 and len(manifest.feed_shapes) == 1


def launch_line(data):
    with suppress(InputError):
        words = os.fsdecode(data.replace(b"\0", b"")).split(" ")
        interpreter, script = split_launch_line(words, is_module=False)
        assert interpreter and script


def script_output(data):
    """What a recovery prints again is not shown again, wherever the first attempt was cut off."""
    transcript, cut = Transcript(), sum(data[:1]) % (len(data) + 1)
    shown = transcript.feed(data[:cut])
    transcript.rewind()
    assert shown + transcript.feed(data) + transcript.finish() == data


def journal(data):
    """However a file is damaged, a reader gets only records that were written, in their order.

    The input does not spell the damage, since a fuzzer that sees comparisons forges checksums.
    """
    with tempfile.TemporaryDirectory() as name:
        written = [data[at : at + 9] for at in range(0, len(data), 9)] or [b""]
        (segments := Segments(Path(name, "journal"), Disk(), is_durable=False)).append(
            list(enumerate(written))
        )
        (path,) = segments.paths.values()
        sound, at = path.read_bytes(), int.from_bytes(data[:2]) % path.stat().st_size
        rng = random.Random(data)
        sources = rng.randbytes(len(data)), bytes(len(data)), sound[rng.randrange(len(sound)) :]
        path.write_bytes(
            sound[:at] + rng.choice(sources)[: len(data[3:])] + sound[at + sum(data[2:3]) :]
        )
        read = Segments(path.parent, Disk()).read(1, lambda warning: None)
        found = [msgpack.unpackb(body) for _, body in read]
        assert found == sorted(found) and all(written[index] == it for index, it in found)
