import numpy as np
import pytest

import meshd
from meshd.testing import simulate
from support.daemons import cli, kill, pids, run_json

SMALL = {"rows": 13, "columns": 17}
SMALL_FLAGS = "--set", "rows=13", "--set", "columns=17"


def serial(steps, rows, columns):
    y, x = np.ogrid[:rows, :columns]
    radius = min(rows, columns) // 6
    u = np.where((x - columns // 2) ** 2 + (y - rows // 2) ** 2 <= radius**2, 100.0, 20.0)
    u[:, 0] = 60.0
    for _ in range(steps):
        around = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]
        u[1:-1, 1:-1] += 0.2 * (around - 4 * u[1:-1, 1:-1])
    return u


def test_every_size_gives_the_bits_of_a_serial_loop(client):
    statuses = []
    for size, link in ((1, "auto"), (2, "auto"), (5, "relay"), (13, "auto"), (16, "auto")):
        client.load("heat", n=size, steps=120, link=link, set=SMALL)
        statuses.append(client.wait("heat"))
        assert client.get("heat", "u")["values"].tobytes() == serial(120, **SMALL).tobytes()
        client.unload("heat")
    assert len({(status["digest"], status["metrics"]["hottest"]) for status in statuses}) == 1


def test_so_do_resizes_and_kills_while_it_runs(daemon, client):
    shape = {"rows": 61, "columns": 47}  # large enough not to have settled by the end
    step = client.load("heat", n=2, steps=10**9, set=shape)["step"]
    for size in (5, 1, 3):
        status = client.resize("heat", size)
        assert status["step"] >= step
        kill(pids(status)[-1])
        step = daemon.status_when("heat", lambda it, s=status: it["step"] > s["step"])["step"]
    client.stop("heat")
    got = client.get("heat", "u")
    assert got["values"].tobytes() == serial(got["step"], **shape).tobytes()


@pytest.mark.slow
def test_so_does_chaos_from_a_checkpoint_of_another_size(tmp_path):
    flags = "heat", *SMALL_FLAGS, "--checkpoints", tmp_path / "saved"
    run_json(*flags, "-n", 4, "--steps", 30)
    done = cli("run", *flags, "-n", 3, "--steps", 90, "--chaos", 1, "--out", tmp_path)
    assert "resuming from the checkpoint of step 30" in done.stderr
    assert done.stdout.splitlines()[1].split() == [
        "digest",
        run_json("heat", *SMALL_FLAGS, "--steps", 90)["digest"],
    ]
    with np.load(tmp_path / "state.npz") as arrays:
        assert arrays["u"].tobytes() == serial(90, **SMALL).tobytes()
    assert (tmp_path / "heat.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_the_simulator_finds_nothing():
    report = simulate("heat", 3, steps=40, seeds=40, config=SMALL)
    assert report.digest == run_json("heat", *SMALL_FLAGS, "--steps", 40)["digest"]


def test_an_unstable_rate_is_refused(client):
    with pytest.raises(meshd.InputError, match=r"'rate' cannot be 0\.3"):
        client.load("heat", set={"rate": 0.3})
