"""Joins the ranks' printed lines into one stream."""

import time
from collections import Counter, OrderedDict

from distlog.record.entries import Line

# Long enough for the same line to come from the other ranks.
_HOLD_SECONDS = 1.0
_REMEMBERED_LINES = 10_000


class LineMerger:
    """Two ranks print the same line when the step, the text and the repeat within that step are the same."""

    def __init__(self) -> None:
        self._repeats: dict[int, tuple[int, Counter[int]]] = {}
        self._held: dict[tuple[int, int, int], tuple[float, str, list[int]]] = {}
        self._shown: OrderedDict[tuple[int, int, int], None] = OrderedDict()

    def add(self, rank: int, step: int, text: str) -> None:
        counted_step, repeats = self._repeats.get(rank, (None, Counter()))
        if counted_step != step or len(repeats) > 2 * _REMEMBERED_LINES:
            self._repeats[rank] = step, (repeats := Counter())
        repeats[hash(text)] += 1
        key = (step, hash(text), repeats[hash(text)])
        if key not in self._shown:
            # Rank 0's lines keep rank 0's order.
            since, _, ranks = (self._held.pop if rank == 0 else self._held.get)(key, (time.time(), text, []))
            ranks.append(rank)
            self._held[key] = since, text, ranks

    def due(self, *, everything: bool) -> list[Line]:
        """Rank 0's lines at once and unmarked; the others' after a moment, marked with their ranks."""
        lines = []
        for key, (since, text, ranks) in list(self._held.items()):
            if 0 in ranks or everything or time.time() - since >= _HOLD_SECONDS:
                lines.append(Line(since, text, () if 0 in ranks else tuple(sorted(ranks))))
                del self._held[key]
                self._shown[key] = None
        while len(self._shown) > _REMEMBERED_LINES:
            self._shown.popitem(last=False)
        return lines
