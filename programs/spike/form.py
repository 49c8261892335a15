"""The JSON form of a network. Every number in it is one that a chip works with."""

from typing import Literal

from msgspec import Struct, field

VERSION = 1
VOLTAGE_BOUND = 2**23 - 1
MAX_SUM = 2**21 - 1  # of the weights that reach a neuron in one step

PerNeuron = int | list[int]


class Part(Struct, forbid_unknown_fields=True, omit_defaults=True):
    pass


class Input(Part):
    name: str
    size: int
    spikes: list[tuple[int, int]] = []  # step and index


class Block(Part):
    name: str
    size: int
    decay_u: PerNeuron
    decay_v: PerNeuron
    threshold: PerNeuron
    refractory: PerNeuron = 1
    vmin: PerNeuron = 0
    vmax: PerNeuron = VOLTAGE_BOUND
    bias: PerNeuron = 0


class Learning(Part):
    rate: float  # the change of a weight, for one fresh spike and one unit of error
    decay: int  # of the trace, in 4096ths


class Connection(Part):
    """Dense, with `weights[from][to]`, or sparse, with three lists of equal length."""

    source: str = field(name="from")
    target: str = field(name="to")
    weights: list[list[int] | int]
    sources: list[int] | None = None
    targets: list[int] | None = None
    learning: Learning | None = None


class Probe(Part):
    name: str
    block: str
    key: Literal["current", "voltage", "spiked"]
    weights: list[list[float]] | None = None
    filter: float = 0.0  # a time constant, in steps


class Form(Struct, forbid_unknown_fields=True):
    blocks: list[Block]
    inputs: list[Input] = []
    connections: list[Connection] = []
    probes: list[Probe] = []
    version: int = VERSION
