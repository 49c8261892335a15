"""Reading and writing files, so that whatever goes wrong is a `meshd.InputError` with the path."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import meshd


@contextmanager
def writing(path: Path) -> Iterator[BinaryIO]:
    """The file gets its name only once it is whole, so a failure leaves an earlier one as is."""
    partial = path.parent / f".{path.name}.partial"
    try:
        with partial.open("wb") as file:
            yield file
        partial.replace(path)
    except OSError as error:
        raise meshd.InputError(f"cannot write {path}: {error.strerror or error}") from None
    finally:
        with suppress(OSError):
            partial.unlink()
