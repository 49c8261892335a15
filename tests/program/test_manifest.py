import pytest

import meshd
from meshd.program.manifest import Manifest, read_manifest


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("", "`name`"),
        ("name = 'a b'", "`name`"),
        ("name = ", "end of document"),
        ("name = 'a'\npolcy = 'x'", "did you mean 'policy'"),
        ("name = 'a'\nnodes = 33", "`nodes`"),
        ("name = 'a'\nabi = 5", "`abi`"),
        ("name = 'a'\npolicy = 'periodic'", "`hz`"),
        ("name = 'a'\nhz = 5", "`hz`"),
        ("name = 'a'\npeer = 'lockstep'\nnodes = 2", "`nodes` = 1"),
        ("name = 'a'\narg = 'view_u32:0x10'", "`view_bytes`"),
        ("name = 'a'\nfeeds = 'sink'", "feeds"),
        ("name = 'a'\nplace_on = 1", "`place_on` is for placement"),
        ("name = 'a'\nfields = ['x:f64:0']", "`fields` must have the form"),
        ("name = 'a'\nrequest = '0:8,8:8'", "`request` reaches past"),
        ("name = 'a'\ninput = 100", "power of two"),
        ("name = 'a'\nprogress = 2", "`progress`"),
        ("name = 'a'\nconfig = " + "[" * 5000, "nested deeper"),
        ("name = 'a'\n#" + "x" * 2**20, "larger than"),
    ],
    ids=lambda text: text[:30],
)
def test_a_bad_manifest_names_the_file_and_the_field(tmp_path, text, named):
    (tmp_path / "program.toml").write_text(text)
    with pytest.raises(meshd.InputError) as raised:
        read_manifest(tmp_path)
    assert "program.toml" in str(raised.value) and named in str(raised.value)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_manifest_saved_on_windows_reads_the_same(tmp_path, encoding):
    (tmp_path / "program.toml").write_text("name = 'a'\r\ndescription = 'π'\r\n", encoding)
    assert read_manifest(tmp_path) == Manifest("a", description="π")
