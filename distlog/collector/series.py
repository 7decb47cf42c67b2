"""Turns finished steps into the curves that sinks draw."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator

from distlog.record.entries import Histograms, Sample, Scalars, Step
from distlog.record.points import Window
from distlog.record.values import Number


class Series:
    """Never lets a key's step go back: TensorBoard would erase every point after it."""

    def __init__(self, every: int, user_keys: Container[str]) -> None:
        self._every = every
        self._user_keys = user_keys
        self._latest: dict[str, int] = {}
        self._samples: dict[int, Sample] = {}
        self._steps: list[Step] = []

    def add(self, step: Step) -> Iterator[Scalars | Histograms]:
        if self._steps and self._steps[-1].step // self._every != step.step // self._every:
            yield from self.finish()
        self._steps.append(step)
        yield from self._histograms(step)
        if (step.step + 1) % self._every == 0:
            yield from self.finish()

    def add_late(self, step: Step) -> Iterator[Scalars | Histograms]:
        """Of a step that was already drawn, only the keys that nobody has logged since can still be."""
        yield from self._histograms(step)
        if self._every == 1:
            yield from self._rising(step.step, step.wall_time, {k: v.result for k, v in step.totals.items()})

    def finish(self) -> Iterator[Scalars]:
        """End the current window."""
        steps, self._steps, window = self._steps, [], Window()
        for step in steps:
            window.add(step.step, step.wall_time, step.totals)
        for point in window.points():
            yield from self._rising(point.step, point.wall_time, point.values)
        if timed := [step for step in steps if step.times]:
            yield from self._spread(timed[-1].step, timed[-1].wall_time, "time_ms", _mean_times(timed))

    def add_sample(self, sample: Sample) -> Iterator[Scalars]:
        """Rank 0's samples set the pace, and each comes with the latest of the others."""
        self._samples[sample.rank] = sample
        if sample.rank == 0:
            every = [other.values for other in self._samples.values()]
            by_name = {name: [values[name] for values in every if name in values] for name in sample.values}
            yield from self._spread(sample.step, sample.wall_time, "system", by_name)

    def _spread(
        self, step: int, wall: float, group: str, by_name: dict[str, list[float]]
    ) -> Iterator[Scalars]:
        values: dict[str, Number] = {
            tag: summarize(over_ranks)
            for name, over_ranks in by_name.items()
            for label, summarize in (("min", min), ("median", statistics.median), ("max", max))
            if (tag := f"{group}/{name}/{label}") not in self._user_keys
        }
        return self._rising(step, wall, values)

    def _rising(self, step: int, wall_time: float, values: dict[str, Number]) -> Iterator[Scalars]:
        if names := self._claim(step, values):
            yield Scalars(step, wall_time, {name: values[name] for name in names})

    def _histograms(self, step: Step) -> Iterator[Histograms]:
        if names := self._claim(step.step, step.histograms):
            yield Histograms(step.step, step.wall_time, {name: step.histograms[name] for name in names})

    def _claim(self, step: int, names: Iterable[str]) -> list[str]:
        fresh = [name for name in names if self._latest.get(name, -1) < step]
        self._latest.update(dict.fromkeys(fresh, step))
        return fresh


def _mean_times(steps: list[Step]) -> dict[str, list[float]]:
    """Each rank's milliseconds a step, in all and by phase."""
    counts: Counter[int] = Counter()
    sums: defaultdict[str, Counter[int]] = defaultdict(Counter)
    for step in steps:
        for rank, times in zip(step.ranks, zip(*step.times.values(), strict=True), strict=True):
            if wall := sum(times):
                counts[rank] += 1
                for phase, time in (*zip(step.times, times, strict=True), ("step", wall)):
                    sums[phase][rank] += time
    return {
        phase: [total[rank] / count / 1e3 for rank, count in counts.items()] for phase, total in sums.items()
    }
