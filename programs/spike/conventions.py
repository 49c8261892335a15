"""What a NIR file leaves unsaid: how its equations become steps, and what a spike resets."""

from dataclasses import dataclass, field
from typing import NamedTuple, cast

import meshd
from meshd.programs.kit.weights import Shape
from meshd.programs.kit.wording import listed

from .form import Reset
from .neurons import RESETS

DEFAULT_DT = 0.001
SNNTORCH_DT = 1e-4


class _Defaults(NamedTuple):
    dt: float | None  # where the library leaves no choice
    rule: str
    reset: Reset


_EXPORTERS = {
    "": _Defaults(None, "exact", "zero"),
    "snntorch": _Defaults(SNNTORCH_DT, "euler", "subtract_late"),
    "norse": _Defaults(None, "euler", "zero"),
    "sinabs": _Defaults(1.0, "exact", "multispike"),
}


class Conventions:
    """The settings, with the exporter's choice for each that is left at its default.

    `narrow_voltage` is for a checkpoint that was begun with voltages of 24 bits.
    """

    def __init__(
        self, dt: float = DEFAULT_DT, exporter: str = "", rule: str = "auto", reset: str = "auto",
        *, narrow_voltage: bool = False,
    ) -> None:  # fmt: skip
        self.exporter = _choice("exporter", exporter, *_EXPORTERS)
        rule = _choice("rule", rule, "auto", "exact", "euler")
        reset = _choice("reset", reset, "auto", *RESETS)
        defaults = _EXPORTERS[self.exporter]
        if defaults.dt and dt not in (DEFAULT_DT, defaults.dt):
            raise meshd.InputError(
                f"{self.exporter} writes its files for dt={defaults.dt:g}, not {dt:g}: leave dt out"
            )
        self.dt = defaults.dt or dt
        self.rule = defaults.rule if rule == "auto" else rule
        self.reset = defaults.reset if reset == "auto" else cast(Reset, reset)
        self.rule_is_chosen = bool(self.exporter) or rule != "auto"
        self.is_plain = (self.exporter, self.rule, self.reset) == ("", "exact", "zero")
        self.narrow_voltage = narrow_voltage

    def refuse_without_nir(self) -> None:
        if not self.is_plain:
            raise meshd.InputError(
                "exporter, rule and reset are for a network in NIR; in JSON, a block has its own "
                "`reset`"
            )


def _choice(setting: str, given: str, *choices: str) -> str:
    if (word := given.strip().lower()) not in choices:
        raise meshd.InputError(f"{setting} cannot be {given[:80]!r}: it takes {listed(choices)}")
    return word


@dataclass
class Findings:
    """What the user should know of how a NIR graph was read."""

    errors: dict[str, float] = field(default_factory=dict)  # of quantising, and relative
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    input_shapes: list[Shape] = field(default_factory=list)
    lag: int = 0  # the steps by which the last output follows the exporter's own
