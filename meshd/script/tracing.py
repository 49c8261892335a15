"""A rank under `--trace`. It records each call, which therefore takes no shortcut."""

import sys
from threading import get_ident

from meshd.debugging.spans import Spans
from meshd.script import places
from meshd.script.engine import engine


def trace_calls(spans: Spans) -> None:
    enter, leave = engine.enter, engine.leave
    depths: dict[int, int] = {}  # by thread

    def traced_enter(*, counts: bool = True) -> None:
        if not (depth := depths.get(get_ident(), 0)) and not engine.refusal:
            text, where = places.describe_call(sys._getframe(1))
            spans.begin(
                0, text.partition("(")[0].replace("exec_module", "import"), f"{text} at {where}"
            )
        depths[get_ident()] = depth + 1
        enter(counts=counts)

    def traced_leave() -> None:
        leave()
        engine.endpoint.is_quiet &= spans.is_full
        depths[get_ident()] -= 1
        if not depths[get_ident()]:
            spans.end(0)

    vars(engine).update(enter=traced_enter, leave=traced_leave)
    engine.endpoint.is_quiet = False
