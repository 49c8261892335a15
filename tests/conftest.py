import itertools
import os
import signal
import tempfile
import textwrap
from pathlib import Path

import psutil
import pytest
from hypothesis import settings

from support.daemons import Daemon
from support.scripts import Scripts

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
signal.signal(signal.SIGHUP, signal.SIG_DFL)  # under nohup, commands would inherit "ignore"


@pytest.fixture(autouse=True)
def leave_nothing_behind(monkeypatch, tmp_path):
    """Each test has its own temporary folder and default socket, and must end what it starts."""
    with tempfile.TemporaryDirectory(prefix="meshd-test-") as folder:
        monkeypatch.setenv("TMPDIR", folder)
        monkeypatch.setattr(tempfile, "tempdir", folder)
        monkeypatch.setenv("XDG_CACHE_HOME", folder)
        for name in ("MESHD_SOCKET", "XDG_RUNTIME_DIR"):
            monkeypatch.delenv(name, raising=False)
        yield
    strays = psutil.Process().children(recursive=True)
    for stray in strays:
        stray.kill()
    psutil.wait_procs(strays, 10)  # or their zombies would fail every later test
    assert not strays


@pytest.fixture
def serve(tmp_path):
    """Starts daemons, all on the same socket."""
    started = []

    def start(*flags, **options):
        started.append(Daemon(tmp_path, *flags, **options))
        return started[-1]

    yield start
    for daemon in started:
        daemon.close()


@pytest.fixture
def daemon(serve):
    return serve()


@pytest.fixture
def client(daemon):
    return daemon.client


@pytest.fixture
def scripts(tmp_path):
    return Scripts(tmp_path)


@pytest.fixture(params=["relay", "direct"])
def link(request):
    return request.param


@pytest.fixture
def write_program(tmp_path):
    """Makes a program named "it" from its class body. `self.ctx` and `self.v` are given."""
    numbers = itertools.count()

    def write(body, manifest="") -> Path:
        folder = tmp_path / f"program{next(numbers)}"
        folder.mkdir()
        (folder / "program.toml").write_text(f'name = "it"\n{textwrap.dedent(manifest)}')
        (folder / "program.py").write_text(
            "import os, signal, sys, time\nfrom pathlib import Path\n"
            "import numpy as np\nimport meshd\n"
            f"TMP = Path({os.fspath(tmp_path)!r})\n"
            "def first_time(name):\n"
            "    return not (TMP / name).exists() and not (TMP / name).touch()\n"
            "class It(meshd.Program):\n"
            "    def __init__(self, ctx):\n"
            "        self.ctx = ctx\n"
            "        self.v = ctx.array('v', 4, np.int64)\n"
            + textwrap.indent(textwrap.dedent(body), "    ")
        )
        return folder

    return write
