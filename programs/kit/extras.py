"""Saying what to install."""

from importlib.util import find_spec

import meshd
from meshd.programs.kit.wording import joined


def need(extra: str, *modules: str) -> None:
    if missing := [module for module in modules if find_spec(module) is None]:
        raise meshd.InputError(
            f"this needs {joined(missing)}, from meshd's `{extra}` extra: run "
            f"`pip install '.[{extra}]'` in meshd's folder"
        )
