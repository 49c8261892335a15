"""Reading a network, from JSON or NIR."""

from pathlib import Path

import msgspec

import meshd
from meshd.programs.kit.files import check_file_size, decoded, reading

from . import form
from .conventions import Conventions, Findings
from .from_nir import read_nir


def read_form(path: Path, conventions: Conventions) -> tuple[form.Form, Findings]:
    with reading(path):
        check_file_size(path, form.MAX_FILE_BYTES, "make its connections sparse")
        data = path.read_bytes()
        if data.startswith(b"\x89HDF"):
            return read_nir(path, conventions)
        try:
            network = msgspec.json.decode(decoded(data), type=form.Form, strict=False)
        except (msgspec.MsgspecError, RecursionError) as error:
            raise meshd.InputError(f"it is no network in JSON or NIR: {error}") from None
        if network.version != form.VERSION:
            raise meshd.InputError(f"it has version {network.version}, not {form.VERSION}")
        conventions.refuse_without_nir()
    return network, Findings()
