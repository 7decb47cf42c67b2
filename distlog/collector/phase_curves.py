"""Each phase's time as three curves: the fastest rank's, the median and the slowest rank's."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import compress

import numpy as np

from distlog.record.timings import Floats, Timings

SLOWEST_RANK = "time_ms/slowest_rank"
Points = tuple[int, dict[str, float]]  # a step, and values by tag


class PhaseCurves:
    """With `every` above 1, a point is of each rank's mean over the window's steps."""

    def __init__(self, every: int, world_size: int) -> None:
        self._every = every
        self._world_size = world_size
        self._sums = defaultdict[str, Floats](lambda: np.zeros(world_size))
        self._counts = np.zeros(world_size)
        self._last_step = 0

    def add(self, timings: Timings) -> Iterator[Points]:
        if self._every == 1:
            yield from _points(timings.steps, timings.ranks, timings.phases, timings.seconds)
            return
        ranks = np.array(timings.ranks)
        for step, seconds in zip(timings.steps, timings.seconds, strict=True):
            if step // self._every != self._last_step // self._every:
                yield from self.finish()
            self._last_step = step
            self._counts[ranks] += seconds[:, 0] >= 0
            for phase, column in zip(timings.phases, np.fmax(seconds.T, 0), strict=True):
                self._sums[phase][ranks] += column
            if (step + 1) % self._every == 0:
                yield from self.finish()

    def finish(self) -> Iterator[Points]:
        """End the current window."""
        if len(ranks := np.flatnonzero(self._counts)):
            means = np.array([*self._sums.values()]).T[ranks] / self._counts[ranks, None]
            yield from _points([self._last_step], ranks.tolist(), list(self._sums), means[None])
            self._sums.clear()
            self._counts[:] = 0


def _points(
    steps: Sequence[int], ranks: Sequence[int], phases: Sequence[str], seconds: Floats
) -> Iterator[Points]:
    wall = seconds.sum(axis=2)
    ordered = np.sort(np.dstack([seconds, wall]), axis=1) * 1e3  # NaN, for a missing rank, sorts last
    last, rows = (wall >= 0).sum(axis=1) - 1, np.arange(len(steps))
    medians = (ordered[rows, last // 2] + ordered[rows, (last + 1) // 2]) / 2
    spreads = np.dstack([ordered[:, 0], medians, ordered[rows, last]])
    happened = np.repeat(spreads[:, :, 2] > 0, 3, axis=1).tolist()
    tags = [f"time_ms/{phase}/{end}" for phase in (*phases, "step") for end in ("min", "median", "max")]
    slowest = np.fmax(wall - seconds[:, :, phases.index("wait")], 0).argmax(axis=1).tolist()
    for row, values in enumerate(spreads.reshape(len(steps), -1).tolist()):
        points = dict(compress(zip(tags, values, strict=True), happened[row]))
        if last[row] > 0:
            points[SLOWEST_RANK] = ranks[slowest[row]]
        yield steps[row], points
