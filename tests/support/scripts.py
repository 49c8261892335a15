"""Running a test's script under `meshd exec`."""

import json
import os
import subprocess
import textwrap
from pathlib import Path

from support.peers import exec_line

WITH_MPI = (
    "import os, signal, sys, time; from pathlib import Path; import numpy as np; "
    "from mpi4py import MPI; from support.in_script import *; import support.in_script as _it; "
    "world = MPI.COMM_WORLD; rank, size = world.rank, world.size; "
    "snapshot = lambda: _it.snapshot(lambda stale: world.allreduce(stale, MPI.LOR))"
)


class Scripts:
    """The prelude shares the script's first line, so the next is line 2."""

    def __init__(self, folder):
        self.folder = folder / "work"
        self.marks = folder / "marks"
        self.folder.mkdir()
        self.marks.mkdir()
        (self.marks / "notes").touch()
        tests = str(Path(__file__).parents[1])
        self.environment = os.environ | {"MARKS": str(self.marks), "PYTHONPATH": tests}

    def write(self, source, prelude=WITH_MPI):
        (self.folder / "it.py").write_text(prelude + "\n" + textwrap.dedent(source).lstrip("\n"))

    def line(self, *options, n=2):
        return [*exec_line(n, "--status", self.marks / "status", *map(str, options)), "it.py"]

    def start(self, source, *options, n=2, prelude=WITH_MPI, **streams):
        self.write(source, prelude)
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE) | streams
        return subprocess.Popen(
            self.line(*options, n=n), cwd=self.folder, env=self.environment, **pipes
        )

    def run(self, source, *options, n=2, prelude=WITH_MPI, stdin=b"", status=0):
        with self.start(source, *options, n=n, prelude=prelude) as process:
            try:
                out, err = process.communicate(stdin, timeout=170)
            finally:
                process.kill()
        self.out, self.err = out.decode(errors="replace"), err.decode(errors="replace")
        assert process.returncode == status, self.err
        return self.out

    @property
    def status(self):
        return json.loads((self.marks / "status").read_text())

    @property
    def notes(self):
        return (self.marks / "notes").read_text().splitlines()
