"""The live page, in a real browser."""

import json
import re
import shutil
import subprocess
import urllib.error
import urllib.request

import pytest

from support.daemons import MESHD, kill, pids, until

MARKUP = "<img src=x onerror=alert(1)>"
CURVES = f"""
    async def step(self):
        if not self.ctx.step: print({MARKUP!r})
        self.ctx.metric({MARKUP!r}, 1 / (1 + self.ctx.step))
        time.sleep(0.002)
"""


@pytest.fixture
def page():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium")
    with (
        playwright.sync_playwright() as it,
        it.chromium.launch(executable_path=chromium) as browser,
    ):
        yield browser.new_page(viewport={"width": 390, "height": 1600})


@pytest.mark.slow
def test_it_shows_everything_as_text_until_the_daemon_is_gone(serve, write_program, page):
    daemon = serve("--http", "127.0.0.1:0")
    client, address = daemon.client, f"http://127.0.0.1:{daemon.port('HTTP')}/"
    troubles, requested = [], []
    page.on("pageerror", lambda error: troubles.append(error))
    page.on("console", lambda message: troubles.append(message.text))
    page.on("request", lambda request: requested.append(request.url))
    victim = pids(client.load(write_program(CURVES), n=2))[1]
    client.load("sensor")
    client.load("collatz")
    client.job_submit("collatz", "1-50")
    page.goto(address)
    card = page.locator("#group-it")
    first = card.locator("h3", has_text="at step").text_content()
    assert first.startswith(MARKUP)
    until(lambda: card.locator("h3").text_content() != first)
    kill(victim)
    card.get_by_text("last recovery (dashed in the curves): rank 1 was killed").wait_for()
    assert MARKUP in card.locator(".log").text_content() and not page.locator("img").count()
    page.locator("#jobs").get_by_text("49 of 49").wait_for()
    page.locator("#pipes").get_by_text("it is not loaded").wait_for()
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    client.unload("it")
    card.wait_for(state="detached")
    assert not troubles and all(url.startswith(address) for url in requested)
    daemon.close()
    page.get_by_text("The daemon is gone").wait_for()


def test_a_run_serves_it_and_only_to_its_own_address(write_program):
    words = [*MESHD, "run", write_program(CURVES), "--http", "127.0.0.1:0"]
    with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as run:
        try:
            address = re.search(r"http://\S+", run.stderr.readline().decode())[0]
            get = urllib.request.build_opener(urllib.request.ProxyHandler({})).open

            def details():
                with get(f"{address}/live?group=it") as answer:
                    found = json.load(answer)["details"].get("it")
                return found and found["curves"] and found["lines"] and found

            assert until(details)["curves"][MARKUP]["values"][0] == 1
            with get(address) as answer:
                assert b"<title>meshd</title>" in answer.read()
            with pytest.raises(urllib.error.HTTPError, match="403") as refusal:
                get(urllib.request.Request(f"{address}/live", headers={"Host": "example.com"}))
            refusal.value.close()
        finally:
            run.terminate()
