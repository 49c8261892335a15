import http.client
import json
import shutil
import socket
import subprocess
from contextlib import closing

import pytest
from prometheus_client.parser import text_string_to_metric_families

from support.daemons import kill, pids, until

AWKWARD = 'a"b\\\n{x}'


@pytest.fixture
def daemon(serve, write_program):
    daemon = serve("--http", "127.0.0.1:0")
    body = f"""
        async def step(self):
            time.sleep(self.ctx.rank / 100)
            await self.ctx.barrier()
            self.ctx.metric({AWKWARD!r}, 1.5)
    """
    daemon.client.load(write_program(body, "policy = 'on_demand'"), n=2)
    daemon.client.advance("it", 10)
    daemon.client.task("it", 3)
    return daemon


def fetch(daemon, path, method="GET"):
    with closing(http.client.HTTPConnection("127.0.0.1", daemon.port("HTTP"), timeout=60)) as web:
        web.request(method, path)
        response = web.getresponse()
        return response.status, response.read().decode()


def test_it_reads_and_only_reads(daemon):
    with socket.create_connection(("127.0.0.1", daemon.port("HTTP"))) as rude:
        rude.sendall(b"\xff\x00 nonsense\r\n\r\n")
    assert fetch(daemon, "/healthz") == (200, "ok\n")
    assert json.loads(fetch(daemon, "/status")[1]) == daemon.client.status()
    assert (fetch(daemon, "/status", "POST")[0], fetch(daemon, "/load")[0]) == (405, 404)


def scrape(daemon):
    families = text_string_to_metric_families(fetch(daemon, "/metrics")[1])
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


def test_no_counter_falls_in_a_recovery_or_a_reset(serve, write_program, tmp_path):
    body = """
        async def step(self):
            if self.ctx.step == 0 and (TMP / "killed").exists():
                while not (TMP / "go").exists(): time.sleep(0.005)
            if self.ctx.step == 1 and not (TMP / "killed").exists(): time.sleep(1000)
    """
    daemon, highest = serve("--http", "127.0.0.1:0"), {}

    def check():
        for series, value in scrape(daemon).items():
            if series[0].startswith("meshd") and series[0].endswith("_total"):
                assert value >= highest.get(series, 0), series
                highest[series] = value
        return highest

    daemon.client.load(write_program(body, "view_bytes = 50_000_000"))  # so it commits seldom
    until(lambda: check()["meshd_steps_total", "it", "0"] == 1)
    (tmp_path / "killed").touch()
    kill(pids(daemon.client.status("it"))[0])
    status = daemon.status_when("it", lambda now: now["recoveries"] and now["state"] == "running")
    assert status["members"][0]["counters"]["steps"] == 0
    assert check()["meshd_recoveries_total", "it"] == 1
    (tmp_path / "go").touch()
    daemon.client.reset("it")
    until(lambda: check()["meshd_steps_total", "it", "0"] > 1)


def test_metrics_tell_who_waits_and_keep_names_as_text(daemon):
    values = scrape(daemon)
    assert values["meshd_step", "it"] == values["meshd_steps_total", "it", "1"] == 10
    assert values["meshd_round_wait_seconds_total", "it", "0"] > 0
    assert values["meshd_program_metric", "it", AWKWARD] == 1.5
    assert values["meshd_task_latency_seconds_count", "it"] == 1
    assert (
        values["meshd_restarts_total", "it", "0"] == values["meshd_beats_missed_total", "it"] == 0
    )


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool, from Prometheus")
def test_promtool_accepts_the_metrics(daemon):
    command = ["promtool", "check", "metrics"]
    done = subprocess.run(
        command, input=fetch(daemon, "/metrics")[1], text=True, capture_output=True
    )
    assert done.returncode == 0, done.stderr
