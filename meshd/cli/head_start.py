"""Most of a short run is imports, so the fork server does its own while the daemon does."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from meshd.worker.process import Interpreter


@contextmanager
def quick_imports() -> Iterator[None]:
    gc.disable()  # imports make no garbage, and collections would only look for some
    yield
    gc.freeze()
    gc.enable()


@contextmanager
def deferred_imports(*names: str) -> Iterator[None]:
    """Inside the block, these modules are stand-ins that import the real one when first used.
    `importlib.util.LazyLoader` will not do, since an `import` statement counts as a use of it."""
    stand_ins = {name: ModuleType(name) for name in names if name not in sys.modules}

    def withdraw() -> None:
        while stand_ins:
            del sys.modules[stand_ins.popitem()[0]]

    def real_attribute(name: str, attribute: str) -> Any:
        withdraw()
        return getattr(import_module(name), attribute)

    for name, stand_in in stand_ins.items():
        vars(stand_in)["__getattr__"] = partial(real_attribute, name)
    sys.modules.update(stand_ins)
    try:
        yield
    finally:
        withdraw()


@contextmanager
def head_start() -> Iterator["Interpreter | None"]:
    """Import the daemon inside the block. The fork server ends with this process at the latest."""
    with quick_imports():
        from meshd.limits import raise_descriptor_limit
        from meshd.worker.process import Interpreter, Role

        raise_descriptor_limit()
        fork_server = None
        with suppress(OSError):  # the daemon tries again, and says what went wrong
            fork_server = Interpreter(Role.FORK_SERVER)
        # Only a cluster needs these, and the first two load OpenSSL.
        with deferred_imports("ssl", "hmac", "idna"):
            import_module("trio")
        yield fork_server
