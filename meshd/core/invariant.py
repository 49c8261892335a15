"""The core's check on itself."""


def invariant(holds: bool, what: str) -> None:
    """Unlike `assert`, this stays on under `python -O`. A broken one fails its group."""
    if not holds:
        raise AssertionError(f"an invariant of the core is broken: {what}")
