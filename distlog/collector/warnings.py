"""Says each message of the ranks' `logging` once, with the ranks that gave it."""

import time
from collections.abc import Iterator

from distlog.record.entries import Line

# Long enough for the same message to come from the other ranks.
_HOLD_SECONDS = 1.0
_REMEMBERED = 10_000


class WarningMerger:
    def __init__(self) -> None:
        self._held: dict[tuple[str, str], tuple[float, set[int]]] = {}
        self._shown: dict[int, None] = {}

    def add(self, rank: int, place: str, text: str) -> None:
        self._held.setdefault((place, text), (time.time(), set()))[1].add(rank)

    def due(self, *, everything: bool) -> Iterator[Line]:
        for (place, text), (since, ranks) in list(self._held.items()):
            if everything or time.time() - since >= _HOLD_SECONDS:
                del self._held[place, text]
                lines = (
                    [f"also logged that at {place}"]
                    if hash((place, text)) in self._shown
                    else text.split("\n")
                )
                self._shown[hash((place, text))] = None
                yield from (Line(since, line, tuple(sorted(ranks))) for line in lines)
        while len(self._shown) > _REMEMBERED:
            del self._shown[next(iter(self._shown))]
