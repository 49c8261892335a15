"""Reading a network, from JSON or NIR."""

from pathlib import Path

import msgspec

import meshd
from meshd.programs.kit.files import check_file_size, decoded, reading

from . import form
from .from_nir import read_nir

MAX_FILE_BYTES = 512 << 20


def read_form(path: Path, dt: float) -> tuple[form.Form, dict[str, float]]:
    """Also returns the errors of quantising, if there was any of that."""
    with reading(path):
        check_file_size(path, MAX_FILE_BYTES, "make its connections sparse")
        data = path.read_bytes()
        if data.startswith(b"\x89HDF"):
            return read_nir(path, dt)
        try:
            network = msgspec.json.decode(decoded(data), type=form.Form, strict=False)
        except (msgspec.MsgspecError, RecursionError) as error:
            raise meshd.InputError(f"it is no network in JSON or NIR: {error}") from None
        if network.version != form.VERSION:
            raise meshd.InputError(f"it has version {network.version}, not {form.VERSION}")
    return network, {}
