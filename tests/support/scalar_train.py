"""`train`, one number at a time. It shares no code with the program, and does not use numpy."""

import math
import struct
from functools import cache


def bits(value):
    return struct.unpack("I", struct.pack("f", value))[0]


def from_bits(word):
    return struct.unpack("f", struct.pack("I", word))[0]


def f(value):
    """Round to float32 and flush. A double holds enough bits that rounding twice is harmless."""
    value = from_bits(bits(value))
    return math.copysign(0.0, value) if abs(value) < 2.0**-126 else value


@cache
def sample(i):
    x = f(-1 + f(2 * i / 255))
    u = math.pi * (1 - x if x > 0.5 else -1 - x if x < -0.5 else x)
    s = 1.0
    for k in range(11, 0, -1):
        s = 1 - ((u * u) / (2 * k * (2 * k + 1))) * s
    return x, f(u * s)


class ScalarTrain:
    def __init__(self, size):
        self.size, self.step = size, 0
        self.params, self.loss = [0.0] * 4, [0.0] * 256
        self.lr, self.inv = f(0.005), f(1 / (32 * size))

    def _lane(self, index):
        (a, b, c, d), (x, y) = self.params, sample(index % 256)
        x2 = f(x * x)
        x3 = f(x2 * x)
        e = f(f(f(f(a + f(b * x)) + f(c * x2)) + f(d * x3)) - y)
        g = f(2 * e)
        return [f(e * e), g, f(g * x), f(g * x2), f(g * x3)]

    def run(self, steps):
        def add(left, right):
            return [f(a + b) for a, b in zip(left, right, strict=True)]

        for _ in range(steps):
            total = None
            for rank in range(self.size):
                lanes = [self._lane(8 * lane + self.size * self.step + rank) for lane in range(32)]
                for apart in (16, 8, 4, 2, 1):
                    lanes = [add(lanes[lane], lanes[lane + apart]) for lane in range(apart)]
                total = lanes[0] if total is None else add(total, lanes[0])
            for i in range(4):
                self.params[i] = f(self.params[i] - f(f(self.lr * total[i + 1]) * self.inv))
            self.loss[self.step % 256] = f(total[0] * self.inv)
            self.step += 1
        return self
