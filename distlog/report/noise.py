"""How far two runs' figures can differ by chance."""

import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from distlog.record.timings import Floats

BLOCKS = 10
# Student's t for 99% is 3.25 with that many blocks. Each known change of pace uses one of them up.
_DEVIATIONS = 3.5
_POINTS, _LEAST_POINTS = 30, 6
_USUAL = 0.8


class Estimate(NamedTuple):
    value: float
    error: float  # the standard error; NaN if there is too little to tell

    def margin(self, other: "Estimate") -> float:
        return _DEVIATIONS * math.hypot(self.error, other.error)


def mean_of(series: Floats, breaks: Sequence[int]) -> Estimate:
    """Neighbouring steps are alike, so the error comes from the means of long blocks of them.

    A change of level at one of the rows in `breaks` has a known cause, and so is not noise.
    """
    if len(series) < BLOCKS:
        return Estimate(float(series.mean()), math.nan)
    stretches = np.split(series, sorted(set(breaks)))
    # A short stretch would explain its own noise away.
    scatter = [part - (part if len(part) >= BLOCKS else series).mean() for part in stretches]
    blocks = [block.mean() for block in np.array_split(np.concatenate(scatter), BLOCKS)]
    return Estimate(float(series.mean()), float(np.std(blocks, ddof=1) / math.sqrt(BLOCKS)))


def last_of(curve: Floats) -> Estimate:
    """The error is the scatter of the latest points.

    Second differences take their trend out, and a quantile takes out a jump, such as a schedule's.
    """
    if len(curve) < _LEAST_POINTS:
        return Estimate(float(curve[-1]), math.nan)
    with np.errstate(all="ignore"):
        bend = np.quantile(abs(np.diff(curve[-_POINTS:], 2)), _USUAL)
    return Estimate(float(curve[-1]), float(bend / NormalDist(0, math.sqrt(6)).inv_cdf((1 + _USUAL) / 2)))
