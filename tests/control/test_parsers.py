import json
import tracemalloc

import msgpack
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from meshd import InputError
from meshd.control import wire
from meshd.control.methods import METHODS
from meshd.control.text_port import wire as text
from meshd.program.documents import read_document
from meshd.program.manifest import Manifest
from support import parsers

FIELDS = sorted({field for params in METHODS.values() for field in params.__struct_fields__})
WORDS = st.sampled_from(["0x10", "8:8", "0:4,4:4", "a:u32:0", "periodic", "view_u32:4", "7", ""])
SCALARS = st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.floats() | st.text() | WORDS
VALUES = st.recursive(
    SCALARS | st.none() | st.binary(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text() | st.integers(0, 9), inner),
    max_leaves=6,
)


@settings(max_examples=300)
@given(
    st.sampled_from(sorted(METHODS)) | VALUES,
    st.dictionaries(st.sampled_from(FIELDS), VALUES, max_size=4),
    st.binary(),
)
def test_any_rpc_is_parsed_or_refused(method, params, tail):
    parsers.rpc(msgpack.packb([0, 1, method, [params]]) + tail)


@settings(max_examples=300)
@given(
    st.lists(st.sampled_from([*text.USAGE, "\n", "\r\n", "--now"]) | WORDS | st.text()), st.binary()
)
def test_any_text_is_parsed_or_refused(words, tail):
    parsers.text_port(" ".join(words).encode() + tail)


@settings(max_examples=300)
@given(
    st.dictionaries(
        st.sampled_from(Manifest.__struct_encode_fields__[1:]),
        SCALARS | st.lists(SCALARS),
        max_size=3,
    ),
    st.just(b"") | st.binary(),
)
def test_any_manifest_is_read_or_refused(table, tail):
    lines = (f"{key} = {json.dumps(value)}\n" for key, value in table.items())
    parsers.documents("".join(lines).encode() + tail)


def peak_bytes(refused):
    tracemalloc.start()
    try:
        with pytest.raises(InputError):
            refused()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "chunk", [b"\xdc\x10\x00" * 2000, b"\xc6\x7f\xff\xff\xff" + bytes(60000)], ids=range(2)
)
def test_an_endless_request_is_refused_in_bounded_memory(chunk):
    requests = wire.Requests()
    assert peak_bytes(lambda: [list(requests.feed(chunk)) for _ in range(1000)]) < 64 << 20


LAUGHS = "a0: &a0 [x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1},' * 9}]\n" for n in range(1, 20))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("laughs.yaml", LAUGHS),
        ("cycle.yaml", "a: &a [*a]"),
        ("deep.yaml", "[" * 100_000),
        ("deep.json", "[" * 100_000),
        ("deep.toml", "a" + ".a" * 100_000 + " = 1"),
        ("tag.yaml", "a: !!timestamp x"),
    ],
    ids=lambda value: value[:12],
)
def test_a_file_that_would_blow_up_is_refused_in_bounded_memory(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    assert peak_bytes(lambda: read_document(tmp_path / name)) < 64 << 20
