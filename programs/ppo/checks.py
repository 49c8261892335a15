"""Reading what an environment returns. What cannot be learned from raises `Unusable`."""

import math
import reprlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from meshd.programs.kit.weights import Array

MAX_MAGNITUDE = float(np.finfo(np.float32).max)
FINITE = f"a finite number within ±{MAX_MAGNITUDE:.2g}"


class Unusable(Exception):
    """The caller adds which environment it was, and where."""


def read_reward(reward: Any) -> float:
    try:
        number = float(reward if isinstance(reward, float) else _real(reward).item())
    except (TypeError, ValueError, OverflowError):
        raise Unusable(f"the reward is {_shown(reward)}, and must be one real number") from None
    if not abs(number) <= MAX_MAGNITUDE:
        raise Unusable(f"the reward is {number:g}, and must be {FINITE}")
    return number


def read_flag(name: str, flag: Any) -> bool:
    try:
        return bool(flag)
    except (TypeError, ValueError, RuntimeError):
        raise Unusable(f"`{name}` is {_shown(flag)}, and must be True or False") from None


class ObservationReader:
    """Flattens the observations of one episode to float32."""

    def __init__(self, space: spaces.Space[Any]) -> None:
        self._space = space
        self._layouts: dict[str, tuple[int, ...]] = {}  # of each part with several axes

    def __call__(self, seen: Any) -> Array:
        if isinstance(self._space, spaces.Box):
            return self._numbers("the observation", seen, self._space.shape)
        self._check("the observation", seen, self._space)
        try:
            flat = spaces.flatten(self._space, seen)
        except (TypeError, ValueError, LookupError):
            raise _outside("the observation", seen, self._space) from None
        return self._numbers("the flattened observation", flat, (spaces.flatdim(self._space),))

    def _check(self, name: str, seen: Any, space: spaces.Space[Any]) -> None:
        """Gymnasium's `flatten` trusts each part's size, and takes -1 for the last choice."""
        if isinstance(space, spaces.Dict | spaces.Tuple):
            parts = space.spaces
            for key, inner in parts.items() if isinstance(parts, Mapping) else enumerate(parts):
                try:
                    part = seen[key]
                except (TypeError, LookupError):
                    raise Unusable(
                        f"{name} is {_shown(seen)}, and lacks the part {key!r} of its space"
                    ) from None
                self._check(f"{name}[{key!r}]", part, inner)
        elif isinstance(space, spaces.Box | spaces.MultiBinary):
            self._numbers(name, seen, space.shape)
        elif isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            self._numbers(name, seen, space.shape or ())
            counts = space.n if isinstance(space, spaces.Discrete) else space.nvec
            choices = np.ravel(seen).astype(np.float64) - np.ravel(space.start)
            if ((choices < 0) | (choices >= np.ravel(counts)) | (choices % 1 != 0)).any():
                raise _outside(name, seen, space)

    def _numbers(self, name: str, seen: Any, shape: tuple[int, ...]) -> Array:
        try:
            given = _real(seen)
            values = given.flatten() if given.dtype == np.float32 else _narrowed(given)
        except (TypeError, ValueError, OverflowError):
            raise Unusable(
                f"{name} is {_shown(seen)}, and must be real numbers of shape {shape}"
            ) from None
        if values.size != math.prod(shape):
            raise Unusable(f"{name} has the shape {given.shape}, and its space has {shape}")
        if given.ndim > 1 and len(layout := given.squeeze().shape) > 1:
            first = self._layouts.setdefault(name, layout)
            if layout != first:
                raise Unusable(f"{name} has the shape {layout}, and had {first} before")
        finite = np.isfinite(values)
        if not finite.all():
            index = np.unravel_index(finite.argmin(), given.shape)
            at = f" at {list(map(int, index))}" if index else ""
            raise Unusable(f"{name} has {given[index]}{at}, and each value must be {FINITE}")
        return values


def _real(value: Any) -> Array:
    """numpy would drop a mask or an imaginary part, and read None as NaN."""
    if value is None or np.ma.is_masked(value):
        raise TypeError
    try:
        array = np.asarray(value)
    except (TypeError, RuntimeError):  # a tensor with a gradient, or of a type that numpy lacks
        array = np.asarray(value.tolist() if hasattr(value, "tolist") else float(value))
    if array.dtype.kind in "cmM":
        raise TypeError
    return array


def _narrowed(given: Array) -> Array:
    with np.errstate(over="ignore"):  # the infinity is then refused
        return given.astype(np.float32).ravel()


def _outside(name: str, seen: Any, space: spaces.Space[Any]) -> Unusable:
    return Unusable(f"{name} is {_shown(seen)}, which is not in its space, {space}")


def _shown(value: Any) -> str:
    if np.ma.is_masked(value):
        return "masked"
    if isinstance(value, np.ndarray) and value.ndim:
        return f"an array of {value.dtype} with the shape {value.shape}"
    return reprlib.repr(value)
