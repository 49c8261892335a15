"""The docs' examples run, and their tables match the code.

A fenced block with `title="PATH"` is written there. `sh` and `python` blocks are run in order,
with a daemon up. Other blocks are only shown.
"""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from meshd.cli import meshd
from meshd.cli.by_task import TASKS
from meshd.core.status import GroupStatus, MemberStatus, PipeStatus, ScriptStatus
from meshd.daemon.job_reports import JobStatus
from meshd.program.manifest import Manifest
from support.daemons import cli

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
BLOCK = re.compile(r'^```(\w+)(?: title="(\S+)")?\n(.*?)^```', re.MULTILINE | re.DOTALL)
RUNNERS = {"sh": ["bash", "-euc"], "python": [sys.executable, "-c"]}


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if any(b[0] in RUNNERS for b in BLOCK.findall(page.read_text()))],
    ids=lambda page: page.stem,
)
@pytest.mark.slow
def test_the_examples_run(page, daemon, tmp_path):
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    environment = os.environ | {"MESHD_SOCKET": str(daemon.socket), "PATH": path}
    for language, file, text in BLOCK.findall(page.read_text()):
        if file:
            (tmp_path / file).parent.mkdir(exist_ok=True)
            (tmp_path / file).write_text(text)
        elif language in RUNNERS:
            subprocess.run([*RUNNERS[language], text], cwd=tmp_path, env=environment, check=True)


def test_the_readme_shows_what_make_run_prints():
    output = re.sub(r"  timeouts \d+", "", cli("run", "train", "-n", 2, "--steps", 20000).stdout)
    assert f"$ make run\n{output}```" in PAGES[0].read_text()


def test_the_simulators_page_shows_a_real_finding(tmp_path):
    page = (ROOT / "docs/guides/simulator.md").read_text()
    (tmp_path / "forgetful").mkdir()
    for _, file, text in BLOCK.findall(page):
        if file:
            (tmp_path / file).write_text(text)
    output = cli("sim", "forgetful", "-n", 2, "--seeds", 10, cwd=tmp_path).stdout
    assert "hidden_state" in output and f"--seeds 10\n{output}```" in page


def test_links_lead_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            file = page.parent / target if target else page
            assert file.exists(), (page, target)
            if anchor:
                headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
                assert anchor in [h.lower().replace(" ", "-") for h in headings], (page, anchor)


@pytest.mark.parametrize("name", ["commands.md", "control.md", "python.md"])
def test_the_generated_reference_is_up_to_date(name):
    if name == "python.md":
        pytest.importorskip("torch")
    page = runpy.run_path(str(ROOT / "docs/generate.py"))["page"](name)
    assert (ROOT / "docs/reference" / name).read_text() == page, "run `make reference`"


def test_help_lists_every_command_under_one_task():
    assert sorted(name for names in TASKS.values() for name in names) == sorted(meshd.commands)
    assert "Watch a group:\n  status " in cli("--help").stdout


def test_the_reference_is_complete():
    control = (ROOT / "docs/reference/control.md").read_text()
    for status in (GroupStatus, MemberStatus, PipeStatus, ScriptStatus):
        assert all(f"`{field}`" in control for field in status.__dataclass_fields__)
    jobs = (ROOT / "docs/guides/jobs.md").read_text()
    assert all(f"`{field}`" in jobs for field in JobStatus.__dataclass_fields__)
    manifest = (ROOT / "docs/reference/manifest.md").read_text()
    for key in Manifest.__struct_encode_fields__:
        assert f"`{key}`" in manifest


def test_troubleshooting_quotes_real_messages():
    source = " ".join(
        path.read_text() for d in ("meshd", "relay") for path in (ROOT / d).rglob("*.py")
    )
    quoted = re.findall(
        r"^\| ``? ?(.+?) ?``? \|", (ROOT / "docs/guides/troubleshooting.md").read_text(), re.M
    )
    assert len(quoted) > 15 and [message for message in quoted if message not in source] == []
