"""Each function feeds bytes to one parser, and checks that it answers or refuses, and no more."""

import tempfile
from contextlib import suppress
from pathlib import Path

import msgpack

from meshd import InputError
from meshd.control import wire
from meshd.control.dispatch import parse
from meshd.control.text_port import wire as text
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

    def items(chunks):
        parser, found = text.Parser(), []
        for chunk in [*filter(None, chunks), b""]:
            found += parser.feed(chunk)
            if found and getattr(found[-1], "final", False):
                break
        return found

    assert items([data]) == items(data[at : at + 7] for at in range(0, len(data), 7))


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
