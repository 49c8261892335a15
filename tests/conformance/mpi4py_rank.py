"""One rank's run of one module of mpi4py's suite: `mpi4py_rank.py SUITE MODULE RESULTS`."""

import json
import sys
import unittest
from pathlib import Path

from mpi4py import MPI


def tests_in(suite):
    for test in suite:
        yield from tests_in(test) if isinstance(test, unittest.TestSuite) else [test]


folder, module, results = sys.argv[1:]
sys.path.insert(0, folder)
outcomes = {}
for test in tests_in(unittest.defaultTestLoader.loadTestsFromName(module)):
    outcomes[test.id()] = ["failed", "its run ended before it did"]
path = Path(results, f"{MPI.COMM_WORLD.rank}.json")
path.write_text(json.dumps(outcomes))


class Result(unittest.TestResult):
    def startTest(self, test):
        self.failures, self.errors, self.skipped = [], [], []

    def stopTest(self, test):
        skips = [reason for skipped, reason in self.skipped if skipped is test]
        outcomes[test.id()] = ["skipped", skips[0]] if skips else ["passed", ""]
        for _, traceback in self.failures + self.errors:
            outcomes[test.id()] = ["failed", traceback]
        path.write_text(json.dumps(outcomes))


unittest.defaultTestLoader.loadTestsFromName(module).run(Result())
