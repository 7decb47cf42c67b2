"""Turns merged steps into the points that sinks plot: logged values, throughput, phase times, system use."""

import functools
import statistics
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, KeysView, Mapping, Sequence
from itertools import compress
from typing import Generic, TypeVar

import numpy as np

from distlog.diagnosis.own_work import own_work_of
from distlog.diagnosis.stats import mean
from distlog.schema.entries import Histograms, Points, Sample, Scalars, Start, Step, UnmergedScalars
from distlog.schema.rows import Floats
from distlog.schema.timings import Timings
from distlog.schema.totals import CACHED_LAYOUTS, Layout, Totals, merge_totals, results_of
from distlog.schema.values import Number, Total
from distlog.utils.gil import sharing_gil

_THROUGHPUT_TAGS = {key: f"throughput/{key}_per_s" for key in ("samples", "tokens", "flops")}
_STATISTICS = {"min": min, "median": statistics.median, "max": max}
_MAX_UNMERGED_BYTES = 1 << 20
Point = TypeVar("Point", Points, Scalars)


class Curves:
    """Emits each key's points in rising step order. An older point would make TensorBoard drop newer ones."""

    def __init__(self, start: Start, user_keys: KeysView[str]) -> None:
        self._every = start.every
        self._user_keys = user_keys
        self._last_steps = _LastSteps()  # of the logged values
        self._last_histogram_steps: dict[str, int] = {}
        self._last_sample_step = -1
        self._samples: dict[int, Sample] = {}  # each rank's latest system sample
        self._values, self._rates = _ValueWindow(start.every), _ValueWindow(start.every)
        self._phases = _PhaseWindow(start.every, start.world_size, "time_ms")
        self._host_phases = _PhaseWindow(start.every, start.world_size, "host_time_ms")

    def add(
        self, steps: list[Step], timings: Timings, wall_times: Mapping[int, float], rates: list[Points]
    ) -> Iterator[Points | Scalars | Histograms]:
        """Add steps that are later than all before. `wall_times` has an item for each step of `timings`."""
        values = self._values.add([Points(step.step, step.wall_time, step.totals) for step in steps])
        self._last_steps.add(values)
        yield from values
        yield from self._histograms(steps)
        yield from self._throughput(self._rates.add(rates))
        points = self._phases.add_timings(timings, wall_times, own_work_of(timings))
        if timings.host_seconds is not None:
            points += self._host_phases.add_timings(timings.on_host_clock(), wall_times)
        # Few users log a key with the name of such a curve, so all the points are tested together first.
        is_clash = not self._user_keys.isdisjoint(self._phases.tags | self._host_phases.tags)
        yield from map(self._without_user_keys, points) if is_clash else points

    def add_late(self, step: Step) -> Iterator[Points | Histograms]:
        """Add data that some ranks sent after their step was emitted. Keys with a newer point are dropped."""
        yield from self._histograms([step])
        last_steps = self._last_steps.by_key()
        kept = {key for key in step.totals.layout.names if last_steps.get(key, -1) < step.step}
        if self._every == 1 and kept:
            self._last_steps.add([point := Points(step.step, step.wall_time, step.totals.select(kept))])
            yield point

    def add_sample(self, sample: Sample, is_reporting: Callable[[int], bool]) -> Iterator[Scalars]:
        """Each system sample from rank 0 gives one point, from the latest samples of the live ranks."""
        self._samples[sample.rank] = sample
        if sample.rank == 0 and sample.step > self._last_sample_step:
            self._last_sample_step, point = sample.step, Scalars(sample.step, sample.wall_time, {})
            latest = sharing_gil(self._samples.items())
            samples = [other.values for rank, other in latest if rank == 0 or is_reporting(rank)]
            for name in sample.values:
                values = [other[name] for other in sharing_gil(samples) if name in other]
                for label, statistic in _STATISTICS.items():
                    point.values[f"system/{name}/{label}"] = statistic(values)  # type: ignore[operator]
            if (point := self._without_user_keys(point)).values:
                yield point

    def finish(self) -> Iterator[Points | Scalars]:
        """Emit the points of the last window of `every` steps, which may be incomplete."""
        yield from self._values.flush()
        yield from self._throughput(self._rates.flush())
        yield from map(self._without_user_keys, [*self._phases.flush(), *self._host_phases.flush()])

    def _throughput(self, rates: Iterable[Points]) -> Iterator[UnmergedScalars]:
        """Convert throughput points to `UnmergedScalars`, so that the run record stores them.

        They cannot be recomputed later, because the run record may downsample the step times.
        """
        if points := list(rates):
            for point, values in zip(points, results_of([point.totals for point in points]), strict=True):
                own = self._without_user_keys(Scalars(point.step, point.wall_time, values))
                yield UnmergedScalars(point.step, point.wall_time, own.values)

    def _histograms(self, steps: list[Step]) -> Iterator[Histograms]:
        """Yield the steps' histograms, without the keys that already have one at that step or a later one."""
        last_steps = self._last_histogram_steps
        for step in steps:
            if step.histograms and (
                kept := {k: one for k, one in step.histograms.items() if last_steps.get(k, -1) < step.step}
            ):
                last_steps.update(dict.fromkeys(kept, step.step))
                yield Histograms(step.step, step.wall_time, kept)

    def _without_user_keys(self, point: Scalars) -> Scalars:
        """Drop distlog's own tags from the point if the user logs keys with the same names."""
        if self._user_keys.isdisjoint(point.values):
            return point
        values = {tag: value for tag, value in point.values.items() if tag not in self._user_keys}
        return Scalars(point.step, point.wall_time, values)


class _LastSteps:
    """Remembers the last step of each key, at a cost that does not grow with the keys in a point."""

    def __init__(self) -> None:
        self._by_key: dict[str, int] = {}
        self._by_layout: dict[Layout, int] = {}  # newer than `_by_key`, and oldest first

    def add(self, points: Iterable[Points]) -> None:
        by_layout = self._by_layout
        for point in points:
            by_layout.pop(point.totals.layout, None)
            by_layout[point.totals.layout] = point.step
            if len(by_layout) > CACHED_LAYOUTS:
                self.by_key()

    def by_key(self) -> dict[str, int]:
        for layout, step in self._by_layout.items():
            self._by_key |= dict.fromkeys(layout.names, step)
        self._by_layout.clear()
        return self._by_key


def throughput(steps: list[Step], timings: Timings, peak_flops: float | None) -> list[Points]:
    """Compute each step's throughput. Each rate is a time-weighted mean, so it merges like a logged value.

    A folded step has none, because only the time of its last step is known.
    """
    has_counts = (s for s in steps if not s.totals.layout.positions.keys().isdisjoint(_THROUGHPUT_TAGS))
    if not (counted := [step for step in has_counts if step.folded_from is None]) or not timings.steps:
        return []
    step_seconds, points = dict(zip(timings.steps, mean(timings.wall).tolist(), strict=True)), []
    for step in (step for step in counted if step.step in step_seconds):
        seconds, rates = step_seconds[step.step], {}
        for key, tag in _THROUGHPUT_TAGS.items():
            if (total := step.totals.get(key)) and total.reduce == "sum":
                rates[tag] = Total("mean", total.value, seconds, 0)
                if key == "flops" and peak_flops:
                    peak = peak_flops * len(step.ranks) * seconds
                    rates["throughput/mfu"] = Total("mean", total.value, peak, 0)
        points.append(Points(step.step, step.wall_time, Totals.from_dict(rates)))
    return points


class _Window(ABC, Generic[Point]):
    """Accumulates the steps that share `step // every`, and emits their points when that window ends."""

    def __init__(self, every: int) -> None:
        self._every = every
        self._last_step, self._last_wall_time = 0, 0.0

    def _begin_step(self, step: int, wall_time: float) -> list[Point]:
        """Call this before accumulating a step. If the step is in a new window, flush the previous window."""
        points = self.flush() if step // self._every != self._last_step // self._every else []
        self._last_step, self._last_wall_time = step, wall_time
        return points

    def _end_step(self) -> list[Point]:
        return self.flush() if (self._last_step + 1) % self._every == 0 else []

    @abstractmethod
    def flush(self) -> list[Point]:
        """End the current window, and return its points."""


class _ValueWindow(_Window[Points]):
    """Merges logged values over a window, in the same way as the reader of the run record.

    Each key's point is placed at the last step of the window in which that key was logged.
    """

    def __init__(self, every: int) -> None:
        super().__init__(every)
        self._parts: list[Totals] = []
        self._size = 0
        self._last_steps, self._wall_times = _LastSteps(), dict[int, float]()

    def add(self, points: Iterable[Points]) -> list[Points]:
        if self._every == 1:
            return [point for point in points if point.totals.layout.names]
        ended = []
        for point in points:
            ended += self._begin_step(point.step, point.wall_time)
            self._parts.append(point.totals)
            self._size += 200 + point.totals.size
            if self._size > _MAX_UNMERGED_BYTES:
                self._parts, self._size = merge_totals([self._parts]), 0
            self._last_steps.add([point])
            self._wall_times[point.step] = point.wall_time
            ended += self._end_step()
        return ended

    def flush(self) -> list[Points]:
        (totals,), keys = merge_totals([self._parts]), defaultdict[int, set[str]](set)
        for key, step in self._last_steps.by_key().items():
            keys[step].add(key)
        points = [Points(step, self._wall_times[step], totals.select(keys[step])) for step in sorted(keys)]
        self._parts, self._size, self._last_steps, self._wall_times = [], 0, _LastSteps(), {}
        return points


class _PhaseWindow(_Window[Scalars]):
    """Averages each rank's phase times over a window, before `_phase_points` compares the ranks."""

    def __init__(self, every: int, world_size: int, prefix: str) -> None:
        super().__init__(every)
        self.tags = {f"{prefix}/slowest_rank"}  # of all the points that it may have emitted
        self._prefix = prefix
        self._sums = defaultdict[str, Floats](lambda: np.zeros(world_size))
        self._counts, self._own_work = np.zeros(world_size), np.zeros(world_size)

    def add_timings(
        self, timings: Timings, wall_times: Mapping[int, float], own_work: Floats | None = None
    ) -> list[Scalars]:
        """With `own_work`, which is by step and rank, the points also name the rank that has most of it."""
        own_work = np.zeros(timings.seconds.shape[:2]) if own_work is None else np.fmax(own_work, 0)
        self.tags.update(_phase_tags(self._prefix, timings.phases))
        if self._every == 1 and timings.steps:
            points = _phase_points(self._prefix, timings.ranks, timings.phases, timings.seconds, own_work)
            return [*map(Scalars, timings.steps, map(wall_times.__getitem__, timings.steps), points)]
        ranks, ended = np.array(timings.ranks), []
        for step, seconds, own in zip(timings.steps, timings.seconds, own_work, strict=True):
            ended += self._begin_step(step, wall_times[step])
            self._counts[ranks] += seconds[:, 0] >= 0  # NaN if the rank did not finish the step
            self._own_work[ranks] += own
            for phase, by_rank in zip(timings.phases, np.fmax(seconds.T, 0), strict=True):
                self._sums[phase][ranks] += by_rank
            ended += self._end_step()
        return ended

    def flush(self) -> list[Scalars]:
        if not len(ranks := np.flatnonzero(self._counts)):
            return []
        means = np.array([*self._sums.values()]).T[ranks] / self._counts[ranks, None]
        own_work = self._own_work[ranks] / self._counts[ranks]
        (values,) = _phase_points(self._prefix, ranks.tolist(), (*self._sums,), means[None], own_work[None])
        self._sums.clear()
        self._counts[:] = self._own_work[:] = 0
        return [Scalars(self._last_step, self._last_wall_time, values)]


def _phase_points(
    prefix: str, ranks: Sequence[int], phases: tuple[str, ...], seconds: Floats, own_work: Floats
) -> list[dict[str, Number]]:
    """For each step, return the min, median and max over ranks of every phase, and the slowest rank."""
    wall = seconds.sum(axis=2)
    ordered = np.concatenate([seconds.swapaxes(1, 2), wall[:, None]], axis=1)  # by step, phase and rank
    ordered.sort()  # a missing rank is NaN, which sorts last
    counts = (wall >= 0).sum(axis=1).tolist()
    # The lowest, the two middle and the highest of the ranks that finished each step.
    positions = [(0, (count - 1) // 2, count // 2, count - 1) for count in counts]
    if len({*counts}) == 1:
        picked = ordered[:, :, positions[0]] * 1e3
    else:
        picked = np.take_along_axis(ordered, np.array(positions)[:, None], axis=2) * 1e3
    picked[:, :, 1] = (picked[:, :, 1] + picked[:, :, 2]) / 2
    spreads = picked.take((0, 1, 3), axis=2).reshape(len(counts), -1).tolist()
    occurred = (picked[:, :, 3] > 0).repeat(3, axis=1).tolist()
    tags, slowest_tag = _phase_tags(prefix, phases), f"{prefix}/slowest_rank"
    slowest, most_work = own_work.argmax(axis=1).tolist(), own_work.max(axis=1).tolist()
    points = []
    for row, values in enumerate(spreads):
        points.append(point := dict(compress(zip(tags, values, strict=True), occurred[row])))
        if counts[row] > 1 and most_work[row] > 0:
            point[slowest_tag] = ranks[slowest[row]]
    return points


@functools.lru_cache(64)
def _phase_tags(prefix: str, phases: tuple[str, ...]) -> tuple[str, ...]:
    names = ["step (phase)" if phase == "step" else phase for phase in phases]  # "step" is the whole step
    return tuple(f"{prefix}/{phase}/{label}" for phase in (*names, "step") for label in _STATISTICS)
