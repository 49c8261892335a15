"""How much to grant at a time, and how often to commit and to save."""

GRANT_S = 0.04  # long enough for the daemon to cost little, short enough to have little to redo
_LONGEST_GRANT_S = 0.2
GRANTS_AHEAD = 2
MAX_GRANT_STEPS = 1 << 18
CHECKPOINT_GAP_S = 1.0
REPLICATED_CHECKPOINT_GAP_S = 0.1  # a takeover starts from the deputy's last checkpoint
MAX_GAP_S = 60.0  # between two commits or two checkpoints, whatever they cost
SAMPLE_S = 0.1  # how often the core looks at a group that is busy
_LONGEST_TRUSTED_GAP_S = 0.3
_MAX_GROWTH = 4
_SMALL_COMMIT_S, _LARGE_COMMIT_S = 0.0008, 0.008
_DAEMONS_PART_S = 0.002  # of any but a small commit, since each member first asks it for room


def time_present_s(since_s: float, now_s: float) -> float:
    """The time between two looks at the clock. After a long gap it was the daemon that was away,
    paused or starved, and that counts against nobody."""
    return now_s - since_s if now_s - since_s <= _LONGEST_TRUSTED_GAP_S else 0.0


class GrantSize:
    def __init__(self) -> None:
        self.steps = 1
        self.since_s = 0.0
        self.length_s = GRANT_S
        self.step_s = GRANT_S  # as the last grant took them

    def follow_commits(self, gap_s: float) -> None:
        """Grants that are shorter than the gap between commits would only wake the daemon more."""
        self.length_s = max(GRANT_S, min(gap_s, _LONGEST_GRANT_S))

    def started(self, now_s: float) -> None:
        """The members were idle until now."""
        self.since_s = now_s

    def finished(self, steps: int, now_s: float, *, cut_short: bool = False) -> None:
        took_s, self.since_s = now_s - self.since_s, now_s
        if cut_short and (not steps or took_s < GRANT_S / 4):
            return  # too short to tell the pace
        self.step_s = took_s / max(1, steps)
        fitting = steps * self.length_s / max(took_s, 1e-6)
        self.steps = int(
            max(1, min(fitting, max(self.steps, steps * _MAX_GROWTH), MAX_GRANT_STEPS))
        )


class Spacing:
    """Keeps a chore to a share of the time, and to a highest rate."""

    def __init__(self, least_gap_s: float, share: float) -> None:
        self.next_s = 0.0
        self._least_gap_s = least_gap_s
        self._share = share

    def done(self, cost_s: float, now_s: float) -> None:
        self.next_s = now_s + max(self._least_gap_s, min(cost_s / self._share, MAX_GAP_S))


def commit_spacing() -> Spacing:
    """A small view is committed after every grant, so a recovery has little to redo."""
    return Spacing(least_gap_s=0.75 * GRANT_S, share=0.025)


def commit_cost_s(members_cpu_s: float) -> float:
    """What a commit costs the run, given the time that the slowest member spent on it."""
    if members_cpu_s <= _SMALL_COMMIT_S:
        return members_cpu_s
    # A long copy also empties the caches, so the steps after it are slower.
    return members_cpu_s + _DAEMONS_PART_S + max(0.0, members_cpu_s - _LARGE_COMMIT_S)


def checkpoint_spacing(least_gap_s: float) -> Spacing:
    return Spacing(least_gap_s, share=0.05)
