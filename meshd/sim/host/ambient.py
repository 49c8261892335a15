"""The clock and the unseeded randomness that a simulated process sees.

Both come from the seed, so a program that uses them still replays, and each can be varied alone to
show that a result depends on it.
"""

import os
import random
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from types import FrameType
from typing import Any

import numpy as np
from greenlet import getcurrent

CLOCK, ENTROPY = "clock", "entropy"
_CLOCKS = ("time", "monotonic", "perf_counter", "process_time", "thread_time")
_FIRST_PID = 1 << 23  # past the kernel's highest, so a signal sent to one reaches nobody


class Ambient:
    def __init__(
        self, who: int, clock: int, entropy: int, image: str, uses: dict[str, dict[str, None]]
    ) -> None:
        self._who, self._clock, self._entropy_salt = who, clock, entropy
        self._image = image
        self._uses = uses
        self._torch_state: Any = None
        self._torch_grad = True
        self._now_s = 1.7e9 + 86_400.0 * clock

    @cached_property
    def _ticks(self) -> tuple[random.Random, float]:
        """Time between readings. One run's machine may be a million times as slow as another's."""
        longest_s = 10 ** random.Random(self._clock).uniform(-4, 2) if self._clock else 1e-4
        return random.Random(f"{self._clock} {self._who}"), longest_s

    @cached_property
    def _entropy(self) -> random.Random:
        return random.Random(f"entropy {self._entropy_salt} {self._who}")

    @cached_property
    def python_random(self) -> random.Random:
        return random.Random(self._entropy.getrandbits(64))

    @cached_property
    def numpy_random(self) -> np.random.RandomState:
        return np.random.RandomState(self._entropy.getrandbits(32))

    def generators(self) -> dict[str, object]:
        """The global generators that the program has touched."""
        names = {"python_random": "random", "numpy_random": "np.random", "_torch_state": "torch"}
        made = ((shown, vars(self).get(name)) for name, shown in names.items())
        return {f"the global generator of {shown}": it for shown, it in made if it is not None}

    def _note(self, source: str, what: str) -> None:
        """Remember the program's line that led here, unless it merely imports a library."""
        frame: FrameType | None = sys._getframe()
        while frame and not frame.f_code.co_filename.startswith((self._image, "<frozen importlib")):
            frame = frame.f_back
        if frame and (file := frame.f_code.co_filename).startswith(self._image):
            site = f"{what} at {file[len(self._image) + 1 :]}, line {frame.f_lineno}"
            self._uses.setdefault(source, {})[site] = None

    # PyTorch's generator cannot be routed, so it is swapped as processes take turns.

    def enter(self, torch: Any) -> None:
        if self._torch_state is None:
            self._uses.setdefault(ENTROPY, {})["torch's global generator"] = None
            torch.default_generator.manual_seed(self._entropy.getrandbits(63))
        else:
            torch.set_rng_state(self._torch_state)
        torch.set_grad_enabled(self._torch_grad)

    def leave(self, torch: Any) -> None:
        self._torch_state, self._torch_grad = torch.get_rng_state(), torch.is_grad_enabled()

    def read_clock(self, name: str) -> float:
        self._note(CLOCK, f"time.{name}()")
        ticks, longest_s = self._ticks
        self._now_s += ticks.random() * longest_s
        return int(self._now_s * 1e9) if name.endswith("_ns") else self._now_s

    def sleep(self, seconds: float) -> None:
        self._now_s += seconds

    def urandom(self, count: int) -> bytes:
        self._note(ENTROPY, "a generator without a seed")
        return self._entropy.randbytes(count)

    def seed(
        self, real: Callable[..., None], it: random.Random, a: Any = None, *rest: Any, **more: Any
    ) -> None:
        real(it, self.urandom(16) if a is None else a, *rest, **more)

    def draw(self, module: str, name: str, /, *args: Any, **kwargs: Any) -> Any:
        self._note(ENTROPY, f"{module}.{name}()")
        generator = self.python_random if module == "random" else self.numpy_random
        return getattr(generator, name)(*args, **kwargs)

    def getpid(self, real: Callable[[], int]) -> int:
        """Libraries detect a fork by it, so only the program's own calls get a false one."""
        if not sys._getframe(3).f_code.co_filename.startswith(self._image):
            return real()
        self._note(ENTROPY, "os.getpid()")
        return _FIRST_PID + self._entropy_salt % 1000 * 1000 + self._who


@contextmanager
def virtualised() -> Iterator[None]:
    """Route the standard sources to the running process's `ambient`, if it is a simulated one."""
    with ExitStack() as undo:

        def route(home: object, name: str, instead: Callable[..., Any]) -> None:
            real = getattr(home, name)

            def routed(*args: Any, **kwargs: Any) -> Any:
                ambient = getattr(getcurrent(), "ambient", None)
                return instead(ambient, *args, **kwargs) if ambient else real(*args, **kwargs)

            setattr(home, name, routed)
            undo.callback(setattr, home, name, real)

        def call(method: Callable[..., Any], *first: object) -> Callable[..., Any]:
            return lambda ambient, *args, **kwargs: method(ambient, *first, *args, **kwargs)

        for name in (*_CLOCKS, *map("{}_ns".format, _CLOCKS)):
            route(time, name, partial(Ambient.read_clock, name=name))
        route(time, "sleep", Ambient.sleep)
        route(os, "urandom", Ambient.urandom)
        route(random, "_urandom", Ambient.urandom)  # behind `secrets`, and so numpy's default seed
        route(random.Random, "seed", call(Ambient.seed, random.Random.seed))
        route(os, "getpid", call(Ambient.getpid, os.getpid))
        route(os, "_exit", lambda _, status: sys.exit(status))
        for module, shown, cls in (
            (random, "random", random.Random),
            (np.random, "np.random", np.random.RandomState),
        ):
            for name in module.__all__:
                if hasattr(cls, name):
                    route(module, name, call(Ambient.draw, shown, name))
        yield
