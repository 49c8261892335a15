"""Halve an even number, and triple an odd one and add 1. Every number tried so far falls to 1."""

import meshd


class Collatz(meshd.Program):
    def item(self, item: object) -> dict[str, int]:
        if type(item) is not int or item < 1:
            raise meshd.InputError(f"an item must be a whole number from 1 up, not {item!r}")
        number, steps, peak = item, 0, item
        while number > 1:
            number = 3 * number + 1 if number % 2 else number // 2
            steps, peak = steps + 1, max(peak, number)
        return {"steps": steps, "peak": peak}
