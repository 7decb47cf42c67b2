"""Chooses the points of a long curve that a picture must keep."""

from collections.abc import Sequence

import numpy as np

from distlog.record.overview import Ints
from distlog.record.timings import Floats


def telling_points(lows: Sequence[Floats], highs: Sequence[Floats], limit: int) -> Ints:
    """The indices of about `limit` points: the two ends, and from each of many equal stretches the lowest
    of each of `lows`, the highest of each of `highs`, and the first that is NaN or infinite in any.
    """
    length = len(lows[0])
    if length <= limit:
        return np.arange(length)
    width = -(-length // max(1, limit // (len(lows) + len(highs))))
    scores = [np.where(np.isfinite(values), values, -np.inf) for values in (*(-low for low in lows), *highs)]
    scores.append(np.where(np.isinf(scores).any(axis=0), 1.0, 0.0))
    padded = np.pad(scores, ((0, 0), (0, -length % width)), constant_values=-np.inf)
    best = padded.reshape(len(scores), -1, width).argmax(axis=2) + np.arange(0, length, width)
    broken = best[-1][scores[-1][best[-1]] > 0]
    return np.unique([0, length - 1, *best[:-1].flat, *broken])


def short(values: Floats) -> list[float]:
    """Seven digits are all that a picture needs, and half the size."""
    return [float(f"{value:.7g}") for value in values.tolist()]
