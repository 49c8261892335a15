import asyncio
import json
import os
import subprocess
import sys

import pytest

from meshd.cli.top import Top, sparkline
from support.daemons import SHIPPED, cli


@pytest.mark.slow
def test_new_writes_a_program_that_runs_passes_its_test_and_is_plotted(tmp_path):
    assert cli("new", "mine", cwd=tmp_path).returncode == 0
    assert cli("new", "mine", cwd=tmp_path).returncode == 2
    subprocess.run([sys.executable, "-m", "pytest", "-q", "mine"], cwd=tmp_path, check=True)
    done = cli("run", "mine", "-n", 2, "--steps", 300, "--out", "out", cwd=tmp_path)
    assert "all 2 members hold the same bits" in done.stdout
    assert (tmp_path / "out/metrics.png").read_bytes().startswith(b"\x89PNG")


def test_the_catalog_shows_descriptions_settings_and_broken_manifests(
    serve, write_program, tmp_path
):
    write_program("pass", "description = 'Does it'\n[config]\nlr = 0.5")
    write_program("pass", "nodes = 0")
    shown = serve("--programs", tmp_path).cli("catalog").stdout
    assert "Does it" in shown and "seed=0  lr=0.5" in shown and "`nodes`" in shown
    without_daemon = json.loads(cli("catalog", "--json").stdout)["programs"]
    assert [program["name"] for program in without_daemon] == SHIPPED


def test_req_input_and_peek(daemon, write_program):
    body = "def request(self, body): return body + self.ctx.take_input()"
    daemon.client.load(write_program(body, "view_bytes = 8\ninput = '0:8'"))
    assert daemon.cli("input", "it", "π").stdout == "queued 2 bytes at step 0\n"
    assert daemon.cli("req", "it", input="\x1b").stdout == "\x1bπ"
    assert daemon.cli("peek", "it", 0, 4).stdout.split() == ["00000000", "cf800000", "...."]


def test_completion_offers_the_loaded_groups(daemon):
    daemon.client.load("hello")
    assert "_MESHD_COMPLETE" in cli("completion", "bash").stdout
    asked = {"_MESHD_COMPLETE": "bash_complete", "COMP_WORDS": "meshd stop h", "COMP_CWORD": "2"}
    assert (
        cli(env=os.environ | asked | {"MESHD_SOCKET": str(daemon.socket)}).stdout == "plain,hello\n"
    )
    assert cli("--version").stdout.startswith("meshd 0.")


def test_sparklines_span_their_range_and_skip_what_is_not_finite():
    assert sparkline([-1e308, float("nan"), 1e308]) == "▁ █"


def test_top_shows_markup_as_text_and_its_keys_work(daemon, client, write_program):
    client.load(write_program("async def step(self): self.ctx.metric('[red]x', self.ctx.step)"))

    async def drive(top):
        async def until(condition):
            async with asyncio.timeout(60):
                while not condition():
                    await pilot.pause(0.05)

        async with top.run_test(size=(76, 30)) as pilot:
            await until(lambda: "[red]x" in top.export_screenshot())
            await pilot.press("x")
            await until(lambda: client.status("it")["state"] == "stopped")
            await pilot.press("r", "r")
            await until(lambda: client.status("it")["step"] == 0)
            await pilot.press("s")
            await until(lambda: client.status("it")["step"] > 0)
            client.load("collatz")
            client.job_submit("collatz", 3)
            await until(lambda: "done-with-failures" in top.export_screenshot())

    asyncio.run(drive(Top(daemon.socket)))
