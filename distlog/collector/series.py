"""Turns finished steps into the curves that sinks draw."""

import statistics
from collections.abc import Iterable, Iterator, KeysView, Mapping
from typing import TypeVar

from distlog.collector.phase_curves import PhaseCurves, Points
from distlog.record.entries import Histograms, Sample, Scalars, Start, Step
from distlog.record.points import Window
from distlog.record.timings import Timings
from distlog.record.values import Number

Value = TypeVar("Value")


class Series:
    """Never lets a key's step go back: TensorBoard would erase every point after it."""

    def __init__(self, start: Start, user_keys: KeysView[str]) -> None:
        self._every = start.every
        self._user_keys = user_keys
        self._latest: dict[str, int] = {}
        self._samples: dict[int, Sample] = {}
        self._window = Window()
        self._last_step = 0
        self._phases = PhaseCurves(start.every, start.world_size)
        self._wall_times: dict[int, float] = {}

    def add(self, steps: list[Step], timings: Timings) -> Iterator[Scalars | Histograms]:
        for step in steps:
            if step.step // self._every != self._last_step // self._every:
                yield from self._end_window()
            self._last_step = step.step
            yield from self.add_late(step)
            if self._every > 1:
                self._window.add(step.step, step.wall_time, step.totals)
                if (step.step + 1) % self._every == 0:
                    yield from self._end_window()
        if timings.steps:
            self._wall_times |= {step.step: step.wall_time for step in steps}
            yield from self._times(self._phases.add(timings))
            self._wall_times = {timings.steps[-1]: self._wall_times[timings.steps[-1]]}

    def add_late(self, step: Step) -> Iterator[Scalars | Histograms]:
        """Of a step that was already drawn, only the keys that nobody has logged since can still be."""
        if histograms := self._rising(step.step, step.histograms):
            yield Histograms(step.step, step.wall_time, histograms)
        if self._every == 1:
            yield from self._scalars(step.step, step.wall_time, {k: v.result for k, v in step.totals.items()})

    def add_sample(self, sample: Sample) -> Iterator[Scalars]:
        """Rank 0's samples set the pace, and each comes with the latest of the others."""
        self._samples[sample.rank] = sample
        if sample.rank == 0:
            every = [other.values for other in self._samples.values()]
            by_name = {name: [values[name] for values in every if name in values] for name in sample.values}
            spreads = {
                f"system/{name}/{label}": summarize(over_ranks)
                for name, over_ranks in by_name.items()
                for label, summarize in (("min", min), ("median", statistics.median), ("max", max))
            }
            yield from self._scalars(sample.step, sample.wall_time, self._not_the_users(spreads))

    def finish(self) -> Iterator[Scalars]:
        yield from self._end_window()
        yield from self._times(self._phases.finish())

    def _end_window(self) -> Iterator[Scalars]:
        if self._every > 1:
            window, self._window = self._window, Window()
            for point in window.points():
                yield from self._scalars(point.step, point.wall_time, point.values)

    def _times(self, curves: Iterable[Points]) -> list[Scalars]:
        return [Scalars(step, self._wall_times[step], self._not_the_users(values)) for step, values in curves]

    def _not_the_users(self, values: dict[str, Number]) -> dict[str, Number]:
        if self._user_keys.isdisjoint(values):
            return values
        return {tag: value for tag, value in values.items() if tag not in self._user_keys}

    def _scalars(self, step: int, wall_time: float, values: Mapping[str, Number]) -> list[Scalars]:
        return [Scalars(step, wall_time, rising)] if (rising := self._rising(step, values)) else []

    def _rising(self, step: int, values: Mapping[str, Value]) -> dict[str, Value]:
        latest = self._latest
        fresh = {name: value for name, value in values.items() if latest.get(name, -1) < step}
        latest.update(dict.fromkeys(fresh, step))
        return fresh
