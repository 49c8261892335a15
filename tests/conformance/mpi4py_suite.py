"""Runs mpi4py's own tests under `meshd exec` and under Open MPI: `mpi4py_suite.py SUITE
[MODULE]...`

A test counts unless both skip it, and has passed only if it passes here on every rank.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from support.peers import exec_line, mpirun_line

HERE = Path(__file__).parent
LEAST_TESTS, LEAST_SHARE = 1100, 0.95
WORST_FIRST = ["failed", "skipped", "passed"]


def run(launcher, size, suite, module):
    with tempfile.TemporaryDirectory() as results:
        script = [sys.executable, HERE / "mpi4py_rank.py", suite, module, results]
        line = ["timeout", "600", *launcher(size), *script]
        ended = subprocess.run(line, cwd=results, capture_output=True, stdin=subprocess.DEVNULL)
        ranks = [json.loads(path.read_text()) for path in Path(results).glob("*.json")]
    if ended.returncode:
        print(
            f"{module} at {size} ranks exited {ended.returncode}:\n{ended.stderr.decode()[-2000:]}"
        )
    if not ranks:
        sys.exit(f"{module} did not start")
    return {
        test: min((rank[test] for rank in ranks), key=lambda it: WORST_FIRST.index(it[0]))
        for test in ranks[0]
    }


def skipped_by_open_mpi(size, suite, module):
    """Its runs are kept beside the suite, since they do not change."""
    kept = suite.parent / f"open-mpi-{module}-{size}.json"
    if not kept.exists():
        kept.write_text(json.dumps(run(mpirun_line, size, suite, module)))
    return {test for test, (how, _) in json.loads(kept.read_text()).items() if how == "skipped"}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", type=Path)
    parser.add_argument("modules", nargs="*")
    parser.add_argument("--sizes", type=int, nargs="+", default=[1, 2, 3, 4])
    parser.add_argument("--verbose", action="store_true")
    options = parser.parse_args()
    suite = options.suite.absolute()
    listed = (HERE / "mpi4py_modules.txt").read_text().splitlines()[1:]
    is_good = True
    for size in options.sizes:
        counts = Counter()
        for module in options.modules or listed:
            excused = skipped_by_open_mpi(size, suite, module)
            for test, (how, why) in run(exec_line, size, suite, module).items():
                counts["skipped by both" if how == "skipped" and test in excused else how] += 1
                if how == "failed" or (how == "skipped" and test not in excused):
                    print(f"{how}: {test}: {why if options.verbose else why.splitlines()[-1:]}")
        total = counts.total() - counts["skipped by both"]
        print(f"{size} ranks: {counts['passed']} of {total} pass; {dict(counts)}", flush=True)
        is_good &= counts["passed"] >= LEAST_SHARE * total
        is_good &= total >= LEAST_TESTS or bool(options.modules)
    return not is_good


if __name__ == "__main__":
    sys.exit(main())
