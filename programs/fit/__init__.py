"""Trains a dense ONNX network on a table. `Session` does the same for a loop of your own."""

from typing import TYPE_CHECKING

from .info import Info

__all__ = ["Info", "Session"]

if TYPE_CHECKING:
    from .session import Session
else:

    def __getattr__(name):
        if name != "Session":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from meshd.programs.kit.extras import need

        need("fit", "onnx")
        from .session import Session

        return Session
