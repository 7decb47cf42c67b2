"""Keeps a fault that strikes a thousand ranks from being said a thousand times."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator

from distlog.record.entries import Finding, Line
from distlog.record.text import name_ranks
from distlog.transport.threads import Deadline

_SAID_ALONE = 8
_FORGET_SECONDS = 30.0


class Crowd:
    """The first few of a kind are said one by one, and the rest together. Every rank is still named."""

    def __init__(self) -> None:
        self._said: Counter[str] = Counter()
        self._forget = Deadline(0)
        self._held: defaultdict[str, dict[int, Finding | Line]] = defaultdict(dict)

    def add(self, rank: int, what: str, entry: Finding | Line) -> Iterator[Finding | Line]:
        """`what` completes a sentence about several ranks, and tells which entries are of a kind."""
        if not self._forget.left:
            self._said.clear()
        self._forget = Deadline(_FORGET_SECONDS)
        self._said[what] += 1
        if self._said[what] <= _SAID_ALONE:
            yield entry
        else:
            self._held[what][rank] = entry

    def due(self) -> Iterator[Finding | Line]:
        while self._held:
            what, entries = self._held.popitem()
            first, text = next(iter(entries.values())), f"{name_ranks(entries)} also {what}"
            if isinstance(first, Line):
                yield Line(time.time(), text)
            else:
                ranks = tuple(sorted(entries)) if first.ranks else ()
                evidence = {"cause": first.evidence["cause"]} if ranks else {"ranks": sorted(entries)}
                yield Finding(first.kind, ranks, None, first.step, first.cost, f"{text}.", evidence)
