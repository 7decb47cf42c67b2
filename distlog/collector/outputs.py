"""Hands entries to the sinks, each on a thread of its own, so that a bad one affects nothing else."""

import logging
import time
from collections.abc import Callable, Sequence

from distlog.record import codec
from distlog.record.entries import Entry, Shown, Start, Stored, Trouble
from distlog.record.text import one_line
from distlog.sinks import Sink
from distlog.transport.backlog import Backlog
from distlog.transport.threads import Deadline, start_thread

_decode = codec.decoder(list[Entry])


class _Feed:
    def __init__(self, name: str, sink: Sink, complain: Callable[[str, str], None]) -> None:
        self.name = name
        self.lost = 0
        self.backlog = Backlog()
        self._sink = sink
        self._complain = complain
        self.thread = start_thread(f"sink-{name}", self._run)

    def put(self, batch: bytes, entries: int) -> None:
        if not self.backlog.put(batch):
            self.lost += entries
            self._complain(f"{self.name} cannot keep up, so entries are being dropped", self.name)

    def _run(self) -> None:
        backlog = self.backlog
        while True:
            with backlog.changed:
                backlog.changed.wait_for(lambda: backlog or backlog.ended)
            if not backlog:
                break
            entries = _decode(backlog.first())
            if not self._survive(self._sink.write, entries):
                self.lost += len(entries)
            backlog.done()
        self._survive(self._sink.close)

    def _survive(self, method: Callable[..., None], *arguments: object) -> bool:
        try:
            method(*arguments)
        except Exception as error:  # noqa: BLE001 - a sink may raise anything, and training must go on
            # One full disk fails several sinks, and is said once.
            cause = f"errno {error.errno}" if isinstance(error, OSError) and error.errno else self.name
            self._complain(
                f"cannot write to {self.name} ({type(error).__name__}: {error}); training goes on", cause
            )
            return False
        return True


class Outputs:
    def __init__(self, record: Sink, sinks: Sequence[tuple[str, Sink]]) -> None:
        self._causes: set[str] = set()
        self._record = _Feed("the run record", record, self.complain)
        self._others = [_Feed(name, sink, self.complain) for name, sink in sinks]
        self._all = [self._record, *self._others]

    def put(self, entries: Sequence[Entry]) -> None:
        # The record was opened with its start.
        stored = [entry for entry in entries if isinstance(entry, Stored) and not isinstance(entry, Start)]
        shown = [entry for entry in entries if isinstance(entry, Shown)]
        for feeds, batch in (([self._record], stored), (self._others, shown)):
            if batch:
                encoded = codec.encode(batch)
                for feed in feeds:
                    feed.put(encoded, len(batch))

    def complain(self, text: str, cause: str) -> None:
        """Warn of a fault in the logging itself, and record it, once for each cause."""
        if cause not in self._causes:
            self._causes.add(cause)
            warn(text)
            self.put([Trouble(time.time(), one_line(text))])

    def flush(self, deadline: Deadline) -> bool:
        return all([feed.backlog.wait_handled(deadline) for feed in self._all])  # noqa: C419 - wait for each

    def close(self, patience: float) -> None:
        """Wait for as long as some sink takes a batch every `patience` seconds."""
        while (before := self._waiting()) and not self.flush(Deadline(patience)) and self._waiting() < before:
            pass
        for feed in self._all:
            if feed.backlog:
                self.complain(f"{feed.name} is not responding, and lacks the end of the run", feed.name)
            if feed.lost:
                self.put([Trouble(time.time(), f"{feed.lost} entries could not be written to {feed.name}")])
        for feed in self._all:
            feed.backlog.end()
        deadline = Deadline(min(patience, 2) if self._waiting() else patience)
        for feed in self._all:
            feed.thread.join(deadline.left)

    def _waiting(self) -> int:
        return sum(len(feed.backlog) for feed in self._all)


def warn(text: str) -> None:
    logging.getLogger("distlog").warning("distlog: %s", one_line(text))
