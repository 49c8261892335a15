"""The JSON form of a network. Every number in it is one that a chip works with."""

from typing import Literal

from msgspec import Struct, field

VERSION = 1
MAX_FILE_BYTES = 512 << 20
VOLTAGE_BOUND = 2**23 - 1
MAX_SUM = 2**21 - 1  # of the weights that reach a neuron in one step
MAX_WORD = 2**30  # of a weight or a parameter
MAX_BURST = 255  # spikes of one neuron in one step

PerNeuron = int | list[int]
Reset = Literal["zero", "subtract", "subtract_late", "multispike"]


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
    bias_u: PerNeuron = 0  # arrives in every step, as a weight does
    reset: Reset = "zero"
    start: PerNeuron = 1  # the first step that it takes part in
    initial_v: PerNeuron = 0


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
    """`neurons`, `scale`, `weights`, `offset` and `filter` apply in that order."""

    name: str
    block: str | list[str]
    key: Literal["current", "voltage", "spiked"]
    weights: list[list[float]] | None = None
    filter: float = 0.0  # a time constant, in steps
    neurons: list[int] | None = None  # numbered through its blocks
    scale: list[float] | None = None
    offset: list[float] | None = None

    @property
    def blocks(self) -> list[str]:
        return [self.block] if isinstance(self.block, str) else self.block


class Form(Struct, forbid_unknown_fields=True):
    blocks: list[Block]
    inputs: list[Input] = []
    connections: list[Connection] = []
    probes: list[Probe] = []
    version: int = VERSION
