"""Phase times summed over stretches of steps, so that a run of any length fits a picture."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from distlog.record.timings import Floats, Timings

Ints = NDArray[np.int64]


class Overview(NamedTuple):
    """Column `c` covers steps `first[c]` to `last[c]`. Times are seconds; NaN where a rank has no step."""

    first: Ints
    last: Ints
    ranks: tuple[int, ...]
    phases: tuple[str, ...]
    counts: Ints  # by column and rank: the steps that it finished
    mean: Floats  # by column, rank and phase
    peak: Floats  # likewise: the longest that one step spent in the phase
    peak_own: Floats  # by column and rank: the longest that one step spent in all phases but `wait`


def overview_of(timings: Timings, columns: int) -> Overview:
    steps = np.array(timings.steps, np.int64)
    starts = np.arange(0, len(steps), max(1, -(-len(steps) // columns)))
    counts = np.add.reduceat(~np.isnan(timings.wall), starts, dtype=np.int64)
    with np.errstate(invalid="ignore"):
        mean = np.add.reduceat(np.nan_to_num(timings.seconds), starts) / counts[:, :, None]
    peak = np.fmax.reduceat(timings.seconds, starts)
    peak_own = np.fmax.reduceat(timings.wall - timings.phase("wait"), starts)
    last = np.maximum.reduceat(steps, starts)
    return Overview(steps[starts], last, timings.ranks, timings.phases, counts, mean, peak, peak_own)
