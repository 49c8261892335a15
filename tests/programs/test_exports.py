"""What the shipped programs do alike when they write their results."""

import pytest

from support.daemons import cli

FIT = ["fit", "--set=data=table.csv", "--set=target=y"]
PPO = ["ppo", "--set=horizon=4", "--set=eval_episodes=0", "--set=max_episode_steps=4"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "name"),
    [
        (FIT, "model.onnx"),
        (FIT, "predictions.png"),
        (["rans"], "model.onnx"),
        (["rans"], "fields.png"),
        (PPO, "policy.onnx"),
        (PPO, "policy.png"),
        (["spike"], "probes.npz"),
        (["spike"], "raster.png"),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else value,
)
def test_a_file_that_cannot_be_written_is_named(command, name, tmp_path):
    (tmp_path / "table.csv").write_text("x,y\n1,2\n3,4\n")
    (blocked := tmp_path / "out" / name).mkdir(parents=True)
    done = cli("run", *command, "--steps", 1, "--out", blocked.parent, cwd=tmp_path)
    assert f"cannot write {blocked}: Is a directory" in done.stderr
    assert done.returncode == 2 and "Traceback" not in done.stderr
    assert not list(blocked.parent.glob("*.partial"))
