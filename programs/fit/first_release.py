"""A run that meshd 0.1.0 began keeps its columns, classes and weights. This says how a new run's
would differ."""

from pathlib import Path

import numpy as np

import meshd
from meshd.programs.kit.wording import listed

from .dataset import Dataset, read_columns
from .model import Model
from .settings import Settings, for_a_new_run


def read_otherwise_today(
    settings: Settings, loss: str, model: Model | None, data: Dataset
) -> list[str]:
    found, settings = [], for_a_new_run(settings)
    try:
        restored = Model.load(Path(settings.model)) if model else None
        if model and restored:
            found += restored.warnings
            if added := sorted(restored.graph.weights.keys() - model.graph.weights.keys()):
                found.append(
                    f"the model stays as the checkpoint has it; a new run would also train "
                    f"{listed(added)}, which its exporter dropped or merged"
                )
        columns = read_columns(settings, restored)
        today = Dataset(columns, settings, loss, restored, np.arange(len(columns.inputs)))
    except meshd.InputError as error:
        classes = f", with the classes {listed(data.classes)}" if data.classes else ""
        kept = f"the table stays as the checkpoint has it{classes}"
        return [*found, f"{kept}; a new run would refuse it: {error}"]
    for what, old, new in (
        ("inputs", data.input_names, today.input_names),
        ("classes", data.classes, today.classes),
    ):
        if old != new:
            found.append(
                f"the {what} stay {listed(old)}, as the checkpoint has them; a new run would read "
                f"{listed(new)}"
            )
    return found
