"""`make bench`: prints a Markdown table. Run it while nothing else does."""

import math
import sys

from measures import MEASURES

if __name__ == "__main__":
    print("| Measure; peer | meshd | Peer | Result | Target |\n|---|---|---|---|---|")
    for measure in MEASURES:
        if sys.argv[1:] and measure.__name__ not in sys.argv[1:]:
            continue
        for row in measure():
            met = row.figure >= row.target if row.at_least else row.figure <= row.target
            verdict = "" if met else ", missed"
            target = (
                f"{'≥' if row.at_least else '≤'} {row.target:g}{row.unit}{verdict}"
                if row.target < math.inf
                else ""
            )
            result = f"{row.figure:.2f}{row.unit}"
            print(f"| {row.measure} | {row.ours} | {row.peer} | {result} | {target} |", flush=True)
