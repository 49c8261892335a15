"""Gymnasium environments for ppo's workers. Their arithmetic is the same on every processor."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box


class Cart(gymnasium.Env):
    """Is rewarded for staying near 0."""

    action_space = Box(-1, 1, (1,))
    observation_space = Box(-9, 9, (2,))
    grip = 0.25

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age, self.x = 0, self.np_random.integers(-8, 8) / 8
        return np.float32([self.x, 0]), {}

    def step(self, action):
        self.age, self.x = self.age + 1, self.x + self.grip * float(action[0])
        return np.float32([self.x, self.age]), -abs(self.x), False, False, {}


class Worn(Cart):
    """Loses grip with each reset."""

    def reset(self, *, seed=None, options=None):
        self.grip /= 2
        return super().reset(seed=seed)


class Failing(Cart):
    """Gives one infinite reward, in the second evaluation episode."""

    def step(self, action):
        seen, reward, *rest = super().step(action)
        return seen, np.inf if (self.np_random_seed, self.age) == (10_001, 4) else reward, *rest


for kind in (Cart, Worn, Failing):
    gymnasium.register(f"{kind.__name__}-v0", kind)
