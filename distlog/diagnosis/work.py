"""Each rank's own work, apart from its waiting, and what the job would gain if that work changed."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from distlog.record.timings import Floats, Timings


@dataclass(frozen=True)
class Work:
    """Arrays are by step, then rank, then phase. NaN marks a step that a rank did not finish."""

    timings: Timings
    by_phase: Floats
    stages: list[list[int]]  # the columns of the ranks that should take equally long

    @cached_property
    def own(self) -> Floats:
        return np.asarray(self.by_phase.sum(axis=2))

    @cached_property
    def wall(self) -> Floats:
        return self.timings.wall

    def typical(self, values: Floats) -> Floats:
        """Each rank's value replaced by its stage's lower median, which with two ranks is the faster one."""
        typical = np.empty_like(values)
        for stage in self.stages:
            typical[:, stage] = lower_median(values[:, stage])
        return typical

    def job_seconds(self, since: int) -> float:
        """Wall time from row `since` on, as the rank that took longest saw it."""
        return float(np.nansum(self.wall[since:], axis=0).max())

    def seconds_saved(self, before: Floats, after: Floats, since: int) -> float:
        """Replay the job with other own work: a step lasts as long as its slowest rank."""
        return float(np.nansum(slowest(before[since:]) - slowest(after[since:])))


def views_of(timings: Timings) -> list[Work]:
    """The ways to read `timings` that cannot blame a waiting rank, the most telling first."""
    stages = _stages(timings)
    certain = Work(timings, _certain_work(timings, stages), stages)
    if any(info.hidden_waits for info in timings.info.values()):
        return [certain]
    # A collective that nobody timed, such as the script's own, makes all ranks look alike in the first.
    return [Work(timings, measured_work(timings), stages), certain]


def measured_work(timings: Timings) -> Floats:
    return np.asarray(timings.seconds * [phase != "wait" for phase in timings.phases])


def lower_median(values: Floats) -> Floats:
    """Over ranks, leaving out NaN, which sorts last."""
    middle = (np.count_nonzero(~np.isnan(values), axis=1, keepdims=True) - 1) // 2
    return np.take_along_axis(np.sort(values, axis=1), middle, axis=1)


def slowest(values: Floats) -> Floats:
    longest: Floats = np.fmax.reduce(values, axis=1)
    return longest


def _stages(timings: Timings) -> list[list[int]]:
    stages: dict[str | None, list[int]] = {}
    for column, rank in enumerate(timings.ranks):
        stages.setdefault(timings.info[rank].stage if rank in timings.info else None, []).append(column)
    return list(stages.values())


def _certain_work(timings: Timings, stages: list[list[int]]) -> Floats:
    """Own work when any phase but `data` may include waiting.

    Ranks end backward together, so the one whose two passes are shortest came last, and the others waited for
    it. Extra time in forward counts only if it fits into those shortest passes. Other extra time is dropped.
    """
    work = measured_work(timings)
    backward = timings.phase("backward") + timings.phase("wait")
    for stage in stages:
        passes = timings.phase("forward")[:, stage] + backward[:, stage]
        room = np.fmin.reduce(passes, axis=1, keepdims=True) - backward[:, stage]
        for index, phase in enumerate(timings.phases):
            if phase != "data":
                seconds = work[:, stage, index]
                least = np.fmin.reduce(seconds, axis=1, keepdims=True)
                work[:, stage, index] = np.minimum(seconds, np.fmax(least, room * (phase == "forward")))
    return work
