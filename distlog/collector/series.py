"""Turns finished steps into the curves that sinks draw."""

import statistics
from collections.abc import Iterable, Iterator, KeysView, Mapping
from typing import TypeVar

from distlog.collector.phase_curves import PhaseCurves, Points
from distlog.record.entries import Given, Histograms, Sample, Scalars, Start, Step
from distlog.record.points import Window
from distlog.record.timings import Timings
from distlog.record.values import Number

Value = TypeVar("Value")


class _Windows:
    """Makes points of steps, `every` at a time."""

    def __init__(self, every: int) -> None:
        self._every = every
        self._window = Window()
        self._last_step = 0

    def add(self, steps: list[Step]) -> Iterator[Scalars]:
        for step in steps:
            if self._every == 1:
                yield _point(step)
                continue
            if step.step // self._every != self._last_step // self._every:
                yield from self.finish()
            self._last_step = step.step
            self._window.add(step.step, step.wall_time, step.totals)
            if (step.step + 1) % self._every == 0:
                yield from self.finish()

    def finish(self) -> list[Scalars]:
        window, self._window = self._window, Window()
        return window.points()


class Series:
    """Never lets a key's step go back: TensorBoard would erase every point after it."""

    def __init__(self, start: Start, user_keys: KeysView[str]) -> None:
        self._every = start.every
        self._user_keys = user_keys
        self._latest: dict[str, int] = {}
        self._samples: dict[int, Sample] = {}
        self._values, self._rates = _Windows(start.every), _Windows(start.every)
        self._phases = PhaseCurves(start.every, start.world_size)
        self._wall_times: dict[int, float] = {}

    def add(self, steps: list[Step], timings: Timings, rates: list[Step]) -> Iterator[Scalars | Histograms]:
        yield from self._scalars(self._values.add(steps))
        yield from self._histograms(steps)
        yield from self._given(self._rates.add(rates))
        if timings.steps:
            self._wall_times |= {step.step: step.wall_time for step in steps}
            yield from self._times(self._phases.add(timings))
            self._wall_times = {timings.steps[-1]: self._wall_times[timings.steps[-1]]}

    def add_late(self, step: Step) -> Iterator[Scalars | Histograms]:
        """Of a step that was already drawn, only the keys that nobody has logged since can still be."""
        yield from self._histograms([step])
        yield from self._scalars([_point(step)] if self._every == 1 else [])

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
            yield from self._scalars([Scalars(sample.step, sample.wall_time, self._not_the_users(spreads))])

    def finish(self) -> Iterator[Scalars]:
        yield from self._scalars(self._values.finish())
        yield from self._given(self._rates.finish())
        yield from self._times(self._phases.finish())

    def _given(self, rates: Iterable[Scalars]) -> list[Given]:
        """The record keeps these, since it does not keep every step's times for ever."""
        return [
            Given(one.step, one.wall_time, self._not_the_users(one.values)) for one in rates if one.values
        ]

    def _times(self, curves: Iterable[Points]) -> list[Scalars]:
        return [Scalars(step, self._wall_times[step], self._not_the_users(values)) for step, values in curves]

    def _not_the_users(self, values: dict[str, Number]) -> dict[str, Number]:
        if self._user_keys.isdisjoint(values):
            return values
        return {tag: value for tag, value in values.items() if tag not in self._user_keys}

    def _scalars(self, points: Iterable[Scalars]) -> Iterator[Scalars]:
        for point in points:
            if rising := self._rising(point.step, point.values):
                yield Scalars(point.step, point.wall_time, rising)

    def _histograms(self, steps: list[Step]) -> Iterator[Histograms]:
        for step in steps:
            if step.histograms and (rising := self._rising(step.step, step.histograms)):
                yield Histograms(step.step, step.wall_time, rising)

    def _rising(self, step: int, values: Mapping[str, Value]) -> dict[str, Value]:
        latest = self._latest
        fresh = {name: value for name, value in values.items() if latest.get(name, -1) < step}
        latest.update(dict.fromkeys(fresh, step))
        return fresh


def _point(step: Step) -> Scalars:
    return Scalars(step.step, step.wall_time, {name: total.result for name, total in step.totals.items()})
