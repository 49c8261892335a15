"""Tables for `fit`, read as the program reads them."""

import tomllib
from pathlib import Path

import numpy as np

from meshd.programs import fit
from meshd.programs.fit.dataset import Dataset, read_columns
from meshd.programs.fit.settings import read_settings

DEFAULTS = tomllib.loads(Path(fit.__file__).with_name("program.toml").read_text())["config"]


def flags(config):
    return [f"--set={key}={value}" for key, value in config.items()]


def saved(folder, content):
    """Text or bytes as a CSV file, or arrays by name as an .npz file."""
    if isinstance(content, dict):
        np.savez(path := folder / "t.npz", **content)
    else:
        path = folder / "t.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return str(path)


def dataset(loaded=None, training=None, **given):
    config = DEFAULTS | given
    settings = read_settings(config, ())
    columns = read_columns(settings, loaded)
    rows = np.arange(len(columns.inputs)) if training is None else np.array(training)
    return Dataset(columns, settings, config["loss"], loaded, rows)
