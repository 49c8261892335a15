"""The clients' methods, written once. `Result` is a dict, or an awaitable of one."""

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Generic, TypeVar

from meshd.control.streams import Items, items_for_the_wire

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
        link: str = "auto",
        config: StrPath | Mapping[str, Any] | None = None,
        set: Sequence[str] | Mapping[str, Any] = (),
        cwd: StrPath | None = None,
        start_from: StrPath | None = None,
        checkpoint_every: int | None = None,
        keep: int = 3,
        stop_on_nan: bool = False,
        sanitize: bool = False,
    ) -> Result:
        return self._call(
            "load", program=program, n=n, steps=steps, name=name, link=link, config=config, set=set,
            cwd=cwd or os.getcwd(), start_from=start_from, checkpoint_every=checkpoint_every,
            keep=keep, stop_on_nan=stop_on_nan, sanitize=sanitize,
        )  # fmt: skip

    def exec(
        self,
        interpreter: Sequence[bytes],
        words: Sequence[bytes],
        cwd: bytes,
        *,
        environment: Sequence[bytes] = (),
        n: int = 1,
        name: str | None = None,
        link: str = "auto",
        snapshots: bool = True,
        order: int | None = None,
        sync_sends: bool = False,
    ) -> Result:
        return self._call(
            "exec", interpreter=interpreter, words=words, cwd=cwd, environment=environment, n=n,
            name=name, link=link, snapshots=snapshots, order=order, sync_sends=sync_sends,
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

    def reset(self, name: str) -> Result:
        return self._call("reset", name=name)

    def upgrade(
        self, name: str, program: StrPath | None = None, *, cwd: StrPath | None = None
    ) -> Result:
        return self._call("upgrade", name=name, program=program, cwd=cwd or os.getcwd())

    def rollback(self, name: str) -> Result:
        return self._call("rollback", name=name)

    def resize(self, name: str, n: int) -> Result:
        return self._call("resize", name=name, n=n)

    def req(self, name: str, body: bytes | str = b"") -> Result:
        return self._call("req", name=name, body=body)

    def input(self, name: str, text: bytes | str) -> Result:
        return self._call("input", name=name, text=text)

    def peek(self, name: str, offset: int, length: int, rank: int = 0) -> Result:
        return self._call("peek", name=name, offset=offset, length=length, rank=rank)

    def job_submit(
        self,
        name: str,
        items: Items,
        *,
        attempts: int = 3,
        priority: int = 0,
        op: int = 254,
        deadline: float | None = None,
        results: str = "collect",
        members: Sequence[int] = (),
        setup: Sequence[tuple[int, int]] = (),
        cwd: StrPath | None = None,
    ) -> Result:
        return self._call(
            "job_submit", name=name, items=items_for_the_wire(items), attempts=attempts,
            priority=priority, op=op, deadline=deadline, results=results, members=members,
            setup=setup, cwd=cwd or os.getcwd(),
        )  # fmt: skip

    def jobs(self) -> Result:
        return self._call("jobs")

    def job_status(self, job: str) -> Result:
        return self._call("job_status", job=job)

    def job_wait(self, job: str) -> Result:
        return self._call("job_wait", job=job)

    def job_results(
        self,
        job: str,
        start: int = 0,
        count: int = 10_000,
        *,
        wait: bool = False,
        skip: int = 0,
        origins: bool = False,
    ) -> Result:
        return self._call(
            "job_results", job=job, start=start, count=count, wait=wait, skip=skip, origins=origins
        )

    def job_cancel(self, job: str) -> Result:
        return self._call("job_cancel", job=job)

    def job_forget(self, job: str) -> Result:
        return self._call("job_forget", job=job)

    def stacks(self, name: str) -> Result:
        return self._call("stacks", name=name)

    def history(self, name: str, rank: int = 0) -> Result:
        return self._call("history", name=name, rank=rank)

    def catalog(self) -> Result:
        return self._call("catalog")

    def hosts(self) -> Result:
        return self._call("hosts")

    def logs(self, name: str | None = None, lines: int = 50, after: int | None = None) -> Result:
        return self._call("logs", name=name, lines=lines, after=after)

    def unload(self, name: str) -> Result:
        return self._call("unload", name=name)

    def shutdown(self) -> Result:
        return self._call("shutdown")
