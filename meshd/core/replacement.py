"""Replacing a group's code, view or size: a reset, an upgrade, a rollback or a resize.

A successor is started beside the old group, and takes its place only once the state file says so.
Until then the old one is at most paused, so whatever goes wrong, it simply goes on.

The daemon carries out the current phase, and reports its outcome. `TRANSITIONS` is all that
decides what comes next.
"""

from enum import Enum, auto

from meshd.core.invariant import invariant
from meshd.program.manifest import Manifest


class Phase(Enum):
    STORE_IMAGE = auto()  # make the new image durable
    PAUSE = auto()  # bring the old group to a hold, and commit there
    INHERIT = auto()  # start the successor on the old view, and save its first checkpoint
    START_FRESH = auto()  # start it on a zeroed view instead
    LIST = auto()  # write the state file, with the successor in it
    REPLICATE = auto()  # in a cluster, wait until the deputy has all that
    SWITCH = auto()  # give the successor the name, end the old group, and resume
    UNLIST = auto()  # write the state file, with the old group in it again
    ABANDON = auto()  # end the successor, and let the old group go on
    REPLACED = auto()
    FAILED = auto()


class ViewFate(Enum):
    ZEROED = auto()
    KEPT_IF_POSSIBLE = auto()
    KEPT = auto()  # or else the replacement fails


class Outcome(Enum):
    DONE = auto()
    FAILED = auto()
    VIEW_UNUSABLE = auto()  # there is no view to keep, or the new code has another layout


TRANSITIONS = {
    (Phase.STORE_IMAGE, Outcome.DONE): Phase.PAUSE,
    (Phase.STORE_IMAGE, Outcome.VIEW_UNUSABLE): Phase.START_FRESH,
    (Phase.STORE_IMAGE, Outcome.FAILED): Phase.ABANDON,
    (Phase.PAUSE, Outcome.DONE): Phase.INHERIT,
    (Phase.PAUSE, Outcome.VIEW_UNUSABLE): Phase.START_FRESH,
    (Phase.PAUSE, Outcome.FAILED): Phase.ABANDON,
    (Phase.INHERIT, Outcome.DONE): Phase.LIST,
    (Phase.INHERIT, Outcome.VIEW_UNUSABLE): Phase.START_FRESH,
    (Phase.INHERIT, Outcome.FAILED): Phase.ABANDON,
    (Phase.START_FRESH, Outcome.DONE): Phase.LIST,
    (Phase.START_FRESH, Outcome.FAILED): Phase.ABANDON,
    # A write that fails may have landed all the same, so it is taken back.
    (Phase.LIST, Outcome.DONE): Phase.REPLICATE,
    (Phase.LIST, Outcome.FAILED): Phase.UNLIST,
    (Phase.REPLICATE, Outcome.DONE): Phase.SWITCH,
    (Phase.REPLICATE, Outcome.FAILED): Phase.UNLIST,
    (Phase.SWITCH, Outcome.DONE): Phase.REPLACED,
    (Phase.SWITCH, Outcome.FAILED): Phase.ABANDON,  # the group has been unloaded meanwhile
    # If this fails too, no group's journal is written until the state file has been.
    (Phase.UNLIST, Outcome.DONE): Phase.ABANDON,
    (Phase.UNLIST, Outcome.FAILED): Phase.ABANDON,
    (Phase.ABANDON, Outcome.DONE): Phase.FAILED,
}


class Replacement:
    def __init__(self, old: Manifest, new: Manifest, fate: ViewFate) -> None:
        self.phase = Phase.STORE_IMAGE
        self.kept_view = False
        self._must_keep = fate is ViewFate.KEPT
        self._may_keep = fate is not ViewFate.ZEROED and (
            (old.view_abi, old.view_bytes, old.inbox_shape)
            == (new.view_abi, new.view_bytes, new.inbox_shape)
        )

    @property
    def over(self) -> bool:
        return self.phase in (Phase.REPLACED, Phase.FAILED)

    def advance(self, outcome: Outcome) -> None:
        if (self.phase, outcome) == (Phase.STORE_IMAGE, Outcome.DONE) and not self._may_keep:
            outcome = Outcome.VIEW_UNUSABLE
        if outcome is Outcome.VIEW_UNUSABLE and self._must_keep:
            outcome = Outcome.FAILED
        invariant((self.phase, outcome) in TRANSITIONS, f"{self.phase} cannot end as {outcome}")
        if self.phase is Phase.INHERIT:
            self.kept_view = outcome is Outcome.DONE
        self.phase = TRANSITIONS[self.phase, outcome]
