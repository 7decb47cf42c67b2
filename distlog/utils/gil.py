"""Keeps rank 0's work for a wide job from holding the GIL against the training thread.

CPython takes the GIL from a busy thread only after another has waited for 5 ms, and never during a call into
C. Work that grows with the number of ranks is therefore done in short pieces, with a pause between them.
"""

import time
from collections.abc import Collection, Iterable, Iterator
from itertools import chain, islice
from typing import TypeVar

# Work on fewer ranks is short anyway, and a pause can cost 5 ms if the training thread runs pure Python.
MANY_RANKS = 128
# After such a slow pause the work goes on for longer, or rank 0 would get only a sixth of a core.
_WORK_SECONDS, _LONG_WORK_SECONDS, _SLOW_PAUSE_SECONDS = 0.001, 0.003, 0.005
# After a shorter sleep, this thread often has the GIL back before the waiting thread's core has woken.
_PAUSE_SECONDS = 0.0003
_next_pause = 0.0  # shared by all threads, as the GIL is
Item = TypeVar("Item")


def share_gil(ranks: int) -> None:
    """Pause if the work since the last pause was long enough. Call it between pieces of work on `ranks`."""
    global _next_pause
    if ranks >= MANY_RANKS and (began := time.perf_counter()) > _next_pause:
        time.sleep(_PAUSE_SECONDS)
        now = time.perf_counter()
        _next_pause = now + (_LONG_WORK_SECONDS if now - began > _SLOW_PAUSE_SECONDS else _WORK_SECONDS)


def sharing_gil(by_rank: Collection[Item], piece: int = 256) -> Iterable[Item]:
    """Iterate over an item for each rank, and call `share_gil` before each `piece` of them."""
    return by_rank if len(by_rank) < MANY_RANKS else chain.from_iterable(_pieces(by_rank, piece))


def _pieces(by_rank: Collection[Item], size: int) -> Iterator[Iterable[Item]]:
    items = iter(by_rank)
    for _ in range(0, len(by_rank), size):
        share_gil(len(by_rank))
        yield islice(items, size)
