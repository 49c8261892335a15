"""The flow to solve: where it is known, and which of that the network is told."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import meshd
from meshd.programs.kit.weights import Array

from .grids import FIELDS, read_grid
from .settings import Data, or_else

KOVASZNAY_REYNOLDS = 20


@dataclass(frozen=True)
class Case:
    """What "auto" means for one kind of data."""

    steps: int
    viscosity: float
    physics_weight: float
    labelled_rim: int
    labelled_share: float


KOVASZNAY = Case(10_000, 1 / KOVASZNAY_REYNOLDS, 1, labelled_rim=1, labelled_share=0)
MINDFLOW = Case(20_000, 1 / 5600, 10, labelled_rim=5, labelled_share=0)
NAMED_COLUMNS = Case(20_000, 1 / 5600, 10, labelled_rim=1, labelled_share=0.02)


class Flow:
    def __init__(self, grid: Array, case: Case, labelled: Array) -> None:
        self.case = case
        self.shape = grid.shape[:2]
        table = grid.reshape(-1, grid.shape[2])
        self.points, self.truth = table[:, :2], table[:, 2:]
        self.labelled = np.flatnonzero(labelled)
        self.unlabelled = np.flatnonzero(~labelled)

    @property
    def laminar(self) -> bool:
        return not self.truth[:, FIELDS.index("uu") :].any()


def open_flow(data: Data, rng: np.random.Generator) -> Flow:
    if data.data_path:
        grid, named = read_grid(Path(data.data_path))
        case = NAMED_COLUMNS if named else MINDFLOW
    else:
        grid, case = kovasznay(), KOVASZNAY

    rim = or_else(data.labelled_rim, case.labelled_rim)
    share = or_else(data.labelled_share, case.labelled_share)
    rows, columns, _ = grid.shape
    labelled = np.ones((rows, columns), bool)
    inside = labelled[rim : max(rim, rows - rim), rim : max(rim, columns - rim)]
    inside[...] = rng.permutation(inside.size).reshape(inside.shape) < round(share * inside.size)
    labelled &= ~np.isnan(grid[..., 2:]).all(-1)

    if labelled.all() or not labelled.any():
        extent, remedy = ("every", "lower") if labelled.any() else ("no", "raise")
        raise meshd.InputError(
            f"{extent} point of the {rows} by {columns} grid is labelled: {remedy} "
            f"data.labelled_rim ({rim}) or data.labelled_share ({share:g})"
        )
    return Flow(grid, case, labelled)


def kovasznay(rows: int = 129, columns: int = 97) -> Array:
    """The wake behind a row of bars: an exact solution, with no stresses."""
    x, y = np.meshgrid(np.linspace(-0.5, 1, columns), np.linspace(-0.5, 1.5, rows))
    rate = KOVASZNAY_REYNOLDS / 2 - math.hypot(KOVASZNAY_REYNOLDS / 2, math.tau)
    wake = np.exp(rate * x)
    u = 1 - wake * np.cos(math.tau * y)
    v = rate / math.tau * wake * np.sin(math.tau * y)
    p = (1 - wake**2) / 2
    zero = np.zeros_like(x)
    return np.stack([x, y, u, v, p, zero, zero, zero], -1, dtype=np.float32)
