"""What all ranks print, on its way through their transcripts to the two screens."""

import trio

from meshd.daemon.scripts.console import Streams
from meshd.daemon.scripts.transcript import Transcript


class Printing:
    """A `stream` is 0 for stdout and 1 for stderr."""

    def __init__(self, streams: Streams, size: int) -> None:
        self._screens = streams.stdout, streams.stderr
        self._transcripts = [(Transcript(), Transcript()) for _ in range(size)]

    def feed(self, rank: int, stream: int, data: bytes) -> None:
        if data and (new := self._transcripts[rank][stream].feed(data)):
            self.show(rank, stream, new)

    def finish(self, rank: int) -> None:
        for stream, transcript in enumerate(self._transcripts[rank]):
            if rest := transcript.finish():
                self.show(rank, stream, rest)

    def show(self, rank: int, stream: int, data: bytes) -> None:
        self._screens[stream].show(rank, data, trio.current_time())

    @property
    def due_s(self) -> float:
        """When `flush` will have something to do."""
        return min(screen.due_s for screen in self._screens)

    def flush(self, now_s: float) -> None:
        for screen in self._screens:
            screen.flush(now_s)

    # Snapshots and recoveries.

    def keep(self) -> None:
        for pair in self._transcripts:
            for transcript in pair:
                transcript.keep()

    def rewind(self, rank: int) -> None:
        for transcript in self._transcripts[rank]:
            transcript.rewind()

    def start_over(self) -> None:
        self._transcripts = [(Transcript(), Transcript()) for _ in self._transcripts]
