"""The kinds of program. The core has a module for each."""

from enum import StrEnum

from meshd.program.manifest import Manifest, Policy


class ProgramKind(StrEnum):
    TASK = "task"
    STEP = "step"
    SCRIPT = "script"
    JOB = "job"
    CONSUMER = "consumer"  # it has an inbox, and no `step`


def kind_of_program(has_step: bool, manifest: Manifest) -> ProgramKind:
    if manifest.policy is Policy.JOB:
        return ProgramKind.JOB
    if has_step:
        return ProgramKind.STEP
    return ProgramKind.CONSUMER if manifest.inbox else ProgramKind.TASK
