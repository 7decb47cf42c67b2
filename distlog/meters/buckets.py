"""Finds the buckets of floats on the CPU from their bits, since a search or a sort takes many times as long.

Read as unsigned integers, the floats of one bucket form an unbroken stretch. A float's sign, exponent and
first four mantissa bits name a cell that spans 6.25% at most, so at most one stretch starts inside a cell.
A table gives each cell a number to add, after which those same bits hold the number of the stretch.
"""

import functools
import math
import sys
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from distlog.record.values import BUCKET_LIMITS

# A search among these puts -inf before the real buckets, and inf and NaN after them.
EDGES = np.array([-math.inf, *BUCKET_LIMITS[:-1], sys.float_info.max])
SLOTS = len(EDGES) + 1
_BLOCK = 1 << 16  # with its two work arrays, it stays in a core's cache from one pass to the next
Floats = NDArray[np.floating[Any]]


def count_floats(values: Floats) -> tuple[NDArray[Any], list[float]]:
    """The count of each slot, and the min, max, sum and sum of squares of each block's finite values."""
    table, figures = _table(values.dtype), []
    stretches = np.empty(len(values), np.int16)
    wide, bits = np.empty(_BLOCK, np.float64), np.empty(_BLOCK, table.unsigned)
    for start in range(0, len(values), _BLOCK):
        block = values[start : start + _BLOCK]
        figures += _describe(block, wide)
        table.look_up(block, wide.view(np.int64), bits, out=stretches[start : start + _BLOCK])
    counts = torch.from_numpy(stretches).bincount(minlength=len(table.slots))  # numpy's would widen them
    return np.bincount(table.slots, counts.numpy(), SLOTS), figures


def _describe(block: Floats, work: Floats) -> list[float]:
    low, high = float(block.min()), float(block.max())
    if not -math.inf < low <= high < math.inf:
        block = block[np.isfinite(block)]
        low, high = float(block.min(initial=math.inf)), float(block.max(initial=-math.inf))
    work[: len(block)] = block
    wide = torch.from_numpy(work[: len(block)])  # numpy's dot would start threads of its own
    return [low, high, wide.sum().item(), wide.dot(wide).item()]


class _Table:
    def __init__(self, floats: np.dtype[Any]) -> None:
        self.unsigned = np.dtype(f"u{floats.itemsize}")
        self._shift = self.unsigned.type(np.finfo(floats).nmant - 4)
        starts = self._starts(floats)
        ends = np.roll(starts, -1) - 1
        self.slots = EDGES.searchsorted(ends.view(floats))  # of each stretch
        cells = np.arange(1 << (8 * floats.itemsize - int(self._shift)), dtype=self.unsigned) << self._shift
        stretches = starts.searchsorted(cells, side="right") - 1
        last = cells + (cells[1] - 1)
        carry = last - np.minimum(last, ends[stretches])  # makes the next stretch's floats carry over
        self._addends = (stretches.astype(self.unsigned) << self._shift) - cells + carry

    def look_up(self, block: Floats, cells: NDArray[Any], sums: NDArray[Any], out: NDArray[Any]) -> None:
        """Put each value's stretch in `out`. `cells` and `sums` are room to work in."""
        bits, cells, sums = block.view(self.unsigned), cells[: len(block)], sums[: len(block)]
        np.right_shift(bits, self._shift, out=cells, casting="unsafe")
        self._addends.take(cells, out=sums, mode="wrap")  # the default mode would copy `sums`
        sums += bits
        np.right_shift(sums, self._shift, out=out, casting="unsafe")

    def _starts(self, floats: np.dtype[Any]) -> NDArray[Any]:
        """The bits of each stretch's first float, counting away from zero."""
        limits = EDGES[1:-1]
        nearest = limits.astype(floats)
        falls_short = (nearest <= limits) == (limits >= 0)
        others = np.array([0.0, math.inf, -0.0, -math.inf], floats)
        return np.sort(np.append(nearest.view(self.unsigned) + falls_short, others.view(self.unsigned)))


_table = functools.cache(_Table)
