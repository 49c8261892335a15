"""Heat spreads over a plate whose edges keep their temperature. Each member has a band of rows."""

from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

import meshd
from meshd.programs.kit.settings import checked

ROOM, WALL, SPOT = 20.0, 60.0, 100.0  # degrees
STEPS_PER_METRIC = 100

Length = Annotated[int, Meta(ge=3, le=2**20)]


class Settings(Struct, frozen=True):
    rows: Length
    columns: Length
    rate: Annotated[float, Meta(gt=0, le=0.25)]


def first_plate(rows: int, columns: int, band: slice = slice(None)) -> NDArray[np.float64]:
    """A warm left edge, and a hot disc in the middle."""
    y, x = np.arange(rows)[band, None] - rows // 2, np.arange(columns) - columns // 2
    plate = np.where(x * x + y * y <= (min(rows, columns) // 6) ** 2, SPOT, ROOM)
    plate[:, 0] = WALL
    return plate


class Heat(meshd.Program):
    def __init__(self, ctx: meshd.Context) -> None:
        self.ctx = ctx
        self.settings = settings = checked(ctx.config, Settings)
        ctx.default_steps(5000)
        self.u = ctx.array("u", (settings.rows, settings.columns), np.float64, split=True)
        self.band = band = ctx.rows(settings.rows)
        # With more members than rows, the last ones have no band and no neighbours.
        self.above = ctx.rank - 1 if 0 < band.start < band.stop else None
        self.below = ctx.rank + 1 if band.stop < settings.rows else None
        self.padded = np.empty((len(self.u) + 2, settings.columns))  # scratch: the band and halos

    def init(self) -> None:
        self.u[:] = first_plate(self.settings.rows, self.settings.columns, self.band)

    async def step(self) -> None:
        ctx, u, padded = self.ctx, self.u, self.padded
        if len(u):
            await ctx.sendrecv(u[0], self.above, self.below, out=padded[-1])
            await ctx.sendrecv(u[-1], self.below, self.above, out=padded[0])
            padded[1:-1] = u
            # The plate's own first and last rows stay as they are.
            top, bottom = int(self.above is None), len(u) - int(self.below is None)
            p = padded[top : bottom + 2]
            around = p[:-2, 1:-1] + p[2:, 1:-1] + p[1:-1, :-2] + p[1:-1, 2:]
            u[top:bottom, 1:-1] += self.settings.rate * (around - 4 * p[1:-1, 1:-1])
        if (ctx.step + 1) % STEPS_PER_METRIC == 0:
            ctx.metric("hottest", await ctx.allreduce(u.max(initial=ROOM), op="max"))

    async def export(self, folder: Path) -> None:
        bands = await self.ctx.gather(self.u)
        if bands and find_spec("matplotlib"):
            from .picture import draw

            draw(folder / "heat.png", np.concatenate(bands), self.ctx.step, (ROOM, SPOT))
