"""Release 0.1.0 wrote each run's checkpoint after 2 steps, and its state.npz after all 6."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from meshd.programs.fit.model import Model
from support.daemons import cli
from support.tables import flags

RELEASED = Path(__file__).parent / "released" / "fit"
COMMON = {
    "data": RELEASED / "table.csv", "epochs": 2, "learning_rate": 0.05, "batch_size": 4,
    "loss": "cross_entropy",
}  # fmt: skip


@pytest.mark.parametrize(
    ("run", "settings", "classes", "warnings"),
    [
        (
            "marks",
            {"target": "weight", "ignore": "code", "layers": 3},
            ["0.0", "1.5", "NA"],
            ["a new run would refuse it", "8 of 12 rows have no target"],
        ),
        (
            "codes",
            {"target": "code", "ignore": "weight", "model": RELEASED / "merged.onnx"},
            [1.1, 2.5],
            ["would also train 'b2'", "left out as row labels: 'unnamed: 0'"],
        ),
        (
            "labels",
            {"target": "code", "ignore": "weight", "layers": 3},
            [1.1, 2.5],
            ["a new run would read 'size'", "a new run would read '1.1', '1.10', '2.5'"],
        ),
    ],
)
@pytest.mark.slow
def test_a_checkpoint_ends_as_its_unbroken_run(tmp_path, run, settings, classes, warnings):
    shutil.copytree(RELEASED / run / "checkpoints", saved := tmp_path / "checkpoints")
    done = cli("run", "fit", *flags(COMMON | settings), "--checkpoints", saved, "--out", tmp_path)
    assert done.returncode == 0, done.stderr
    for text in "resuming from the checkpoint of step 2", *warnings:
        assert text in done.stdout + done.stderr
    metadata = Model.load(tmp_path / "model.onnx").metadata
    assert json.loads(metadata["input_columns"]) == ["unnamed: 0", "size"]
    assert json.loads(metadata["classes"]) == classes
    with (
        np.load(RELEASED / run / "state.npz") as expected,
        np.load(tmp_path / "state.npz") as state,
    ):
        assert state.files == expected.files
        for name in expected.files:  # the last bits of a product depend on the processor
            np.testing.assert_allclose(state[name], expected[name], 1e-5, 1e-7, err_msg=name)
