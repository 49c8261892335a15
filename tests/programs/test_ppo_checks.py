"""What ppo takes from an environment, and what it refuses."""

import re
from decimal import Decimal

import numpy as np
import pytest
from gymnasium import spaces

from meshd.programs.ppo.checks import ObservationReader, Unusable, read_flag, read_reward

PAIR = spaces.Box(-9, 9, (2,))
PARTS = spaces.Dict(
    gear=spaces.Discrete(3, start=1), legs=spaces.Tuple([PAIR, spaces.Box(0, 9, (1,), np.int64)])
)


class Tracked:
    """Like a tensor that has a gradient."""

    def __array__(self, dtype=None, copy=None):
        raise RuntimeError("detach it first")

    def tolist(self):
        return [2.0]


@pytest.mark.parametrize(
    "reward",
    [2, 2.0, np.float32(2), np.int8(2), np.array(2.0), np.float32([2]), Decimal(2), Tracked()],
)
def test_any_one_real_number_is_a_reward(reward):
    number = read_reward(reward)
    assert number == 2 and type(number) is float


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        (np.nan, "nan, and must be a finite number"),
        (np.float32([-np.inf]), "-inf, and must be a finite number"),
        (1e200, "1e+200, and must be a finite number within ±3.4e+38"),
        (np.zeros(2), "an array of float64 with the shape (2,), and must be one real number"),
        ([], "[], and must be one"),
        (None, "None, and must be one"),
        ("high", "'high', and must be one"),
        ({"speed": 1}, "{'speed': 1}, and must be one"),
        (1j, "1j, and must be one"),
        (np.ma.masked, "masked, and must be one"),
    ],
)
def test_other_rewards_are_named(reward, message):
    with pytest.raises(Unusable, match=re.escape(f"the reward is {message}")):
        read_reward(reward)


@pytest.mark.parametrize(
    "seen", [[1, 0], (1.0, 0.0), np.float32([1, 0]), np.float64([[1], [0]]), np.bool_([1, 0])]
)
def test_an_observation_is_copied_to_flat_float32(seen):
    values = ObservationReader(PAIR)(seen)
    assert values.tolist() == [1, 0] and values.dtype == np.float32
    assert not np.shares_memory(values, seen)


@pytest.mark.parametrize(
    ("space", "seen", "message"),
    [
        (PAIR, np.float32([0, np.nan]), " has nan at [1], and each value must be a finite"),
        (PAIR, [-np.inf, 0], " has -inf at [0]"),
        (PAIR, [0, 1e39], " has 1e+39 at [1]"),
        (PAIR, [0, None], " has None at [1]"),
        (PAIR, 1.0, " has the shape (), and its space has (2,)"),
        (PAIR, np.zeros((2, 2)), " has the shape (2, 2), and its space has (2,)"),
        (PAIR, None, " is None, and must be real numbers of shape (2,)"),
        (PAIR, {"x": 1}, " is {'x': 1}, and must be real"),
        (PAIR, [1, [2]], " is [1, [2]], and must be real"),
        (PAIR, np.complex64([1, 1j]), " is an array of complex64"),
        (PAIR, np.ma.array([1, 2], mask=[0, 1]), " is masked"),
        (PARTS, {"gear": 1}, " is {'gear': 1}, and lacks the part 'legs'"),
        (PARTS, {"gear": 0, "legs": ([1, 2], [3])}, "['gear'] is 0, which is not in its space"),
        (PARTS, {"gear": 1, "legs": ([1], [2, 3])}, "['legs'][0] has the shape (1,)"),
        (PARTS, {"gear": 1, "legs": ([1, 2], [np.nan])}, "['legs'][1] has nan at [0]"),
        (spaces.MultiDiscrete([2, 2]), np.array([2, 0]), " is an array of int64 with the shape"),
        (spaces.Discrete(2), "1", " is '1', which is not in its space, Discrete(2)"),
    ],
)
def test_other_observations_are_named(space, seen, message):
    with pytest.raises(Unusable, match=re.escape(f"the observation{message}")):
        ObservationReader(space)(seen)


def test_axes_may_not_change_places_within_an_episode():
    read = ObservationReader(spaces.Box(0, 9, (2, 3)))
    grid = np.arange(6).reshape(2, 3)
    assert read(grid).tolist() == read(grid[None]).tolist() == [0, 1, 2, 3, 4, 5]
    with pytest.raises(Unusable, match=re.escape("has the shape (3, 2), and had (2, 3) before")):
        read(grid.T)


def test_a_flag_is_one_truth_value():
    assert read_flag("terminated", np.array([True])) is True
    with pytest.raises(Unusable, match="`terminated` is an array of bool"):
        read_flag("terminated", np.array([True, False]))
