"""What it costs to keep histories, and to watch the live page."""

import os
import shutil
import socket
import time
from pathlib import Path

import numpy as np
from bench import PROGRAMS, Row, daemon, until


def history():
    with daemon() as (client, _):
        client.load(PROGRAMS / "metered", n=2)
        client.wait("metered")
        took_us = np.diff(client.get("metered", "began_ns")["values"])[:-1].reshape(-1, 2) / 200e3
    ours, without = np.median(took_us, axis=0)
    percent = 100 * (1 - np.median(took_us[:, 1] / took_us[:, 0]))
    measure = "a step of train, with its metric and history; with no metric at all"
    yield Row(measure, f"{ours:.1f} µs", f"{without:.1f} µs", percent, 3, "%")


def history_memory():
    def peak_mib(steps):
        with daemon() as (client, pid):
            client.load(PROGRAMS / "noisy", steps=steps)
            worker = client.wait("noisy")["members"][0]["pid"]
            texts = [Path(f"/proc/{it}/status").read_text() for it in (pid, worker)]
        return sum(int(text.partition("VmHWM:")[2].split()[0]) for text in texts) / 1024

    long, short = peak_mib(10_000_000), peak_mib(1_000_000)
    measure = "peak memory of a worker and its daemon, ten million steps; one million"
    yield Row(measure, f"{long:.1f} MiB", f"{short:.1f} MiB", long / short, 1.5)


def page():
    from playwright.sync_api import sync_playwright

    def busy_percent(seconds=15):
        def used_s():
            fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
            return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

        before_s = used_s()
        time.sleep(seconds)
        return 100 * (used_s() - before_s) / seconds

    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    with daemon(flags=["--http", address]) as (client, pid), sync_playwright() as playwright:
        for name in map("g{}".format, range(32)):
            client.load(PROGRAMS / "noisy", n=2, name=name, set={"pause_s": 0.5})
            until(lambda name=name: client.status(name)["step"] > 5000)
            client.stop(name)
        closed = busy_percent()
        with playwright.chromium.launch(executable_path=shutil.which("chromium")) as browser:
            tab = browser.new_page(viewport={"width": 1440, "height": 1400})
            tab.goto(f"http://{address}/")
            tab.locator("#group-g1 canvas").first.wait_for()
            opened = busy_percent()
    measure = "the daemon with 32 groups and an open page; with none"
    yield Row(measure, f"{opened:.1f}% of a core", f"{closed:.1f}%", opened - closed, 3, "%")
