"""Changes to popular libraries that would prevent snapshots, or write files unseen.

Each function is given its module when the script imports that.
"""

import os
from functools import wraps
from typing import Any

from meshd.script.snapshot.changes import journal


def adapt_tqdm(module: Any) -> None:
    """Its monitor is a thread, and its lock would be shared with the snapshots."""
    module.tqdm.monitor_interval = 0
    module.TqdmDefaultWriteLock.mp_lock = None


def adapt_tensorboard(module: Any) -> None:
    """It would write events from a thread."""
    module._AsyncWriter = _WriterWithoutThread


class _WriterWithoutThread:
    def __init__(self, records: Any, *pacing: object, **named_pacing: object) -> None:
        self._records = records
        self.flush, self.close = records.flush, records.close

    def write(self, event: bytes) -> None:
        self._records.write(event)
        self._records.flush()


# These libraries open their files in compiled code, where no audit event tells of it.


def _note_write(file: object) -> None:
    if isinstance(file, str | bytes | os.PathLike):
        journal.before_unseen_write(file)


def adapt_h5py(module: Any) -> None:
    construct = module.File.__init__

    @wraps(construct)
    def note_and_construct(self: Any, name: Any, mode: Any = "r", *more: Any, **named: Any) -> None:
        if mode != "r":
            _note_write(name)
        construct(self, name, mode, *more, **named)

    module.File.__init__ = note_and_construct


def adapt_safetensors(module: Any) -> None:
    save = module.serialize_file

    @wraps(save)
    def note_and_save(tensor_dict: Any, filename: Any, *more: Any, **named: Any) -> Any:
        _note_write(filename)
        return save(tensor_dict, filename, *more, **named)

    module.serialize_file = note_and_save


def adapt_torch_save(module: Any) -> None:
    open_writer = module._open_zipfile_writer

    @wraps(open_writer)
    def note_and_open(file: object) -> Any:
        _note_write(file)
        return open_writer(file)

    module._open_zipfile_writer = note_and_open


def adapt_torchscript(module: Any) -> None:
    save = module.RecursiveScriptModule.save

    @wraps(save)
    def note_and_save(self: Any, f: object, **named: Any) -> Any:
        _note_write(f)
        return save(self, f, **named)

    module.RecursiveScriptModule.save = module.ScriptModule.save = note_and_save
