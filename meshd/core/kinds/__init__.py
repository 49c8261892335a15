"""What to publish, for each kind of program. The rest of the core uses only `base.Kind`.

To add a kind, implement `base.Kind` and list it here.
"""

from meshd.core.events import Ready
from meshd.core.kinds.base import Kind, KindDependencies, UnknownKind
from meshd.core.kinds.consumer import ConsumerKind
from meshd.core.kinds.job import JobKind
from meshd.core.kinds.script.kind import ScriptKind
from meshd.core.kinds.step import StepKind
from meshd.core.kinds.task import TaskKind
from meshd.errors import Reshaped
from meshd.program.kinds import ProgramKind

_KINDS: dict[ProgramKind, type[StepKind | TaskKind]] = {
    ProgramKind.STEP: StepKind,
    ProgramKind.TASK: TaskKind,
    ProgramKind.JOB: JobKind,
    ProgramKind.CONSUMER: ConsumerKind,
}


def first_kind(dependencies: KindDependencies) -> Kind:
    """A script is known to be one. A program shows its kind only once it is constructed."""
    return ScriptKind(dependencies) if dependencies.spec.script else UnknownKind(dependencies)


def kind_for(ready: Ready, dependencies: KindDependencies) -> Kind:
    """From the first worker that has constructed the program."""
    kind, before = _KINDS[ready.kind], dependencies.origin.inherited_from
    if before and issubclass(kind, StepKind) != issubclass(_KINDS[before], StepKind):
        raise Reshaped(f"the view is a {before} program's")
    return kind(dependencies, ready)
