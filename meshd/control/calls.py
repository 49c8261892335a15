"""The clients' methods, written once. `Result` is a dict, or an awaitable of one."""

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Generic, TypeVar

Result = TypeVar("Result")
StrPath = str | os.PathLike[str]


class Calls(ABC, Generic[Result]):
    """A refusal raises `meshd.InputError`, and any other failure `meshd.Error`."""

    @abstractmethod
    def _call(self, method: str, **params: Any) -> Result: ...

    def load(
        self,
        program: StrPath,
        *,
        n: int = 1,
        steps: int | None = None,
        name: str | None = None,
        link: str = "relay",
        config: StrPath | Mapping[str, Any] | None = None,
        set: Sequence[str] | Mapping[str, Any] = (),
        cwd: StrPath | None = None,
    ) -> Result:
        return self._call(
            "load", program=program, n=n, steps=steps, name=name, link=link, config=config, set=set,
            cwd=cwd or os.getcwd(),
        )  # fmt: skip

    def status(self, name: str | None = None) -> Result:
        return self._call("status", name=name)

    def wait(self, name: str) -> Result:
        return self._call("wait", name=name)

    def task(self, name: str, op: int, arg: int = 0) -> Result:
        return self._call("task", name=name, op=op, arg=arg)

    def get(self, name: str, array: str, rank: int = 0) -> Result:
        return self._call("get", name=name, array=array, rank=rank)

    def advance(self, name: str, steps: int) -> Result:
        return self._call("advance", name=name, steps=steps)

    def export(self, name: str, dir: StrPath, *, cwd: StrPath | None = None) -> Result:
        return self._call("export", name=name, dir=dir, cwd=cwd or os.getcwd())

    def start(self, name: str) -> Result:
        return self._call("start", name=name)

    def stop(self, name: str) -> Result:
        return self._call("stop", name=name)

    def unload(self, name: str) -> Result:
        return self._call("unload", name=name)

    def shutdown(self) -> Result:
        return self._call("shutdown")
