"""The transcript and the screen, without processes."""

from hypothesis import given
from hypothesis import strategies as st

from meshd.daemon.scripts.console import SharedScreen
from meshd.daemon.scripts.transcript import Transcript
from meshd.script.messages import OUTPUT_MARK

TEXT = st.lists(st.sampled_from([b"a", b"\n", b"\xff", b"word\n"]), max_size=6).map(b"".join)


@given(st.lists(TEXT, max_size=6), st.data())
def test_output_is_shown_once_wherever_it_is_cut_off(texts, data):
    parts = [OUTPUT_MARK + calls.to_bytes(8) + text for calls, text in enumerate(texts, 1)]
    stream, transcript, shown, kept = b"".join(parts), Transcript(), b"", 0
    for end in [*data.draw(st.lists(st.integers(0, len(stream)), max_size=4)), len(stream)]:
        transcript.rewind()
        for at in range(kept, end):
            shown += transcript.feed(stream[at : at + 1])
            if stream[at : at + 1] == b"\n" and data.draw(st.booleans()):
                transcript.keep()
                kept = at + 1
    assert shown + transcript.finish() == b"".join(texts)


def test_an_open_line_holds_the_others_back_for_a_moment():
    shown = []
    screen = SharedScreen(shown.append, tags=False)
    screen.show(0, b"50%", 0.0)
    assert not shown and screen.due_s < 0.1
    screen.flush(0.06)
    screen.show(1, b"one\n", 0.1)
    screen.show(0, b" 100%\nagain", 0.2)
    screen.flush(0.3)
    screen.show(1, b"two\n", 0.4)
    screen.flush(screen.due_s)
    assert b"".join(shown) == b"50% 100%\none\nagain\ntwo\n"
