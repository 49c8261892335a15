"""Telling the user: lists in messages, and lines that a group prints once."""

from collections.abc import Callable, Collection, Sequence

import meshd

MAX_LISTED = 12
MAX_ITEM_LENGTH = 60


def listed(items: Collection[object], spell: Callable[[object], str] = repr) -> str:
    """Of a bounded length, since the items may come from any file."""
    shown = [spell(item)[:MAX_ITEM_LENGTH] for item in items]
    if len(shown) > MAX_LISTED:
        shown[MAX_LISTED - 3 : -3] = ["..."]
    return ", ".join(shown) or "none"


def there_are(names: Collection[str]) -> str:
    """The end of a message about an unknown name."""
    return f"there {'is' if len(names) == 1 else 'are'} {listed(names)}"


def joined(words: Sequence[str]) -> str:
    """As in "a, b and c"."""
    *others, last = words
    return f"{', '.join(others)} and {last}" if others else last


def say(ctx: meshd.Context, text: str) -> None:
    if ctx.rank == 0:
        print(text)


def warn(ctx: meshd.Context, text: str) -> None:
    say(ctx, f"warning: {text}")
