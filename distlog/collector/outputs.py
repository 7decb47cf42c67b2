"""Hands each entry to the sinks that it is for."""

import logging
import time
from collections.abc import Sequence
from typing import Any

from distlog.collector.feed import Feed
from distlog.record import codec
from distlog.record.entries import Entry, Line, Shown, Trouble
from distlog.record.text import one_line
from distlog.sinks import Sink
from distlog.transport.threads import Deadline


class _Warnings:
    def write(self, entries: Sequence[Entry]) -> None:
        for entry in entries:
            if isinstance(entry, Trouble):
                warn(entry.text)

    def close(self) -> None:
        """The logger is the program's."""


class Outputs:
    def __init__(self) -> None:
        self._causes: set[str] = set()
        self._feeds: dict[Any, list[Feed]] = {}
        self.add("the warnings", _Warnings(), kinds=Trouble)  # standard error can block too

    def add(self, name: str, sink: Sink, *, kinds: Any = Shown, on_disk: bool = False) -> Feed:
        feed = Feed(name, sink, self.complain, on_disk=on_disk)
        # A new dict, since other threads may be going through the old one.
        self._feeds = {**self._feeds, kinds: [*self._feeds.get(kinds, ()), feed]}
        return feed

    def put(self, entries: Sequence[Entry]) -> None:
        for kinds, feeds in self._feeds.items():
            if batch := [entry for entry in entries if isinstance(entry, kinds)]:
                encoded = codec.encode(batch)  # compact, and no sink can change what another gets
                for feed in feeds:
                    feed.put(encoded, len(batch))

    def complain(self, text: str, cause: str) -> None:
        """Warn of a fault in the logging itself, and record it, once for each cause."""
        if cause not in self._causes:
            self._causes.add(cause)
            self.put([Trouble(time.time(), one_line(text))])

    def flush(self, deadline: Deadline) -> bool:
        return all([feed.backlog.wait_handled(deadline) for feed in self._all()])  # noqa: C419 - wait for each

    def close(self, patience: float) -> None:
        """Wait for each sink for as long as it takes some batch every `patience` seconds."""
        feeds, first_batch = self._all(), Deadline(patience)
        stuck = [feed for feed in feeds if not feed.backlog.wait_handled(first_batch, patience)]
        for feed in stuck:
            feed.give_up()
        if lost := ", ".join(f"{feed.lost:,} for {feed.name}" for feed in feeds if feed.lost):
            self.put([Line(time.time(), f"distlog: entries that could not be written: {lost}")])
        deadline, working = Deadline(patience), [feed for feed in feeds if feed not in stuck]
        for feed in working:
            feed.backlog.wait_handled(deadline)
            feed.backlog.end()
        for feed in working:
            feed.thread.join(deadline.left)

    def _all(self) -> list[Feed]:
        return [feed for feeds in self._feeds.values() for feed in feeds]


def warn(text: str) -> None:
    logging.getLogger("distlog").warning("distlog: %s", one_line(text))
