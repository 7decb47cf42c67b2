"""Finds the single pauses in a job's steps: checkpoints, evaluations, compilations and unexplained delays."""

from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from distlog.diagnosis.own_work import MIN_PAUSE_SECONDS, MIN_STALL_SECONDS
from distlog.diagnosis.stats import lower_median, mean, quantile, slowest
from distlog.schema.rows import Floats
from distlog.schema.timings import Timings, concatenate_timings, pause_kind

_USUAL_STEPS = 16  # a step is compared with the median of this many earlier ones, and of the new ones
_MAX_NEW_STEPS = 32
_MAX_SKIPPED_TIMES = 1 << 15  # in a larger batch, the extra copy would cost more than it saves
_MAX_DELAYS = 1024


class Pause(NamedTuple):
    step: int
    time: float  # the job's time before that step
    seconds: float
    phase: str
    ranks: tuple[int, ...]  # empty if most ranks paused, or if it is not known which did


class PauseFinder:
    """Follows a job whose steps must be given in order."""

    def __init__(self) -> None:
        self.time = 0.0  # the job's time so far
        self.rank_count = 0
        # The step and the seconds of recent unexplained delays, down to a quarter of the shortest pause.
        self.delays = deque[tuple[int, float]](maxlen=_MAX_DELAYS)
        self._recent: list[Timings] = []  # empty, or one item

    def add(self, timings: Timings) -> Iterator[Pause]:
        timings = replace(timings, gauges={}, host_seconds=None)
        if not timings.ranks or self._skip_if_steady(timings):
            return
        for start in range(0, len(timings.steps), _MAX_NEW_STEPS):
            new = timings[start : start + _MAX_NEW_STEPS]
            joined = concatenate_timings([*self._recent, new])
            self._recent, self.rank_count = [joined[-_USUAL_STEPS:]], len(joined.ranks)
            yield from self._find(joined, len(joined.steps) - len(new.steps))

    def _skip_if_steady(self, timings: Timings) -> bool:
        """Pass over several blocks of steps at once, if none of them can have a pause."""
        if len(timings.steps) <= _MAX_NEW_STEPS or timings.seconds.size > _MAX_SKIPPED_TIMES:
            return False
        joined = concatenate_timings([*self._recent, timings])
        if not _is_steady(joined.phases, slowest(wall := joined.wall)):
            return False
        durations = mean(wall[-len(timings.steps) :])
        for start in range(0, len(durations), _MAX_NEW_STEPS):  # so that the sum is rounded as in `_find`
            self.time += float(durations[start : start + _MAX_NEW_STEPS].sum())
        self._recent, self.rank_count = [joined[-_USUAL_STEPS:]], len(joined.ranks)
        return True

    def _find(self, timings: Timings, first_new: int) -> Iterator[Pause]:
        wall = timings.wall
        durations = np.nan_to_num(mean(wall[first_new:]))
        times = self.time + np.cumsum(durations) - durations
        self.time += float(durations.sum())
        longest_wall = slowest(wall)
        if _is_steady(timings.phases, longest_wall):
            return
        is_named = np.array([pause_kind(phase) is not None for phase in timings.phases])
        named = timings.seconds[:, :, is_named].sum(axis=2)
        # The other ranks wait for a pause in the same step or in the next, and not always in `wait`.
        longest_named = np.nan_to_num(slowest(named))
        spill = longest_named + np.append(0, longest_named[:-1])
        usual = quantile(slowest(wall - named))
        delays = np.nan_to_num(longest_wall) - spill - usual
        limit = max(MIN_PAUSE_SECONDS, usual)
        # Of several long steps in a row, only the first counts.
        is_delay = (delays > limit / 4) & (np.append(0, delays[:-1]) < delays / 3)
        for row in np.flatnonzero(is_delay | (longest_named > MIN_STALL_SECONDS)).tolist():
            if row < first_new:
                continue
            step, time = timings.steps[row], float(times[row - first_new])
            for index in np.flatnonzero(is_named):
                seconds = timings.seconds[row, :, index]
                if (longest := float(np.nanmax(seconds))) > MIN_STALL_SECONDS:
                    ranks = _minority(timings, seconds, longest / 10)
                    yield Pause(step, time, longest, timings.phases[index], ranks)
            if is_delay[row]:
                self.delays.append((step, float(delays[row])))
            if is_delay[row] and delays[row] > limit:
                yield Pause(step, time, float(delays[row]), *_locate(timings, row, delays[row]))


def _is_steady(phases: tuple[str, ...], longest_wall: Floats) -> bool:
    """A quick answer for most steps: they have no phase for a pause, and take about equally long."""
    return not any(map(pause_kind, phases)) and bool(np.ptp(longest_wall) <= MIN_PAUSE_SECONDS / 4)


def _locate(timings: Timings, row: int, delay: float) -> tuple[str, tuple[int, ...]]:
    """Return the phase and the ranks of an unexplained pause."""
    earlier = timings.seconds[max(row - 7, 0) : row] if row else timings.seconds
    usual = lower_median(earlier.reshape(len(earlier), -1).T).reshape(earlier.shape[1:])
    excess = {
        phase: np.nan_to_num(timings.seconds[row, :, index] - usual[:, index])
        + 0 * timings.seconds[row, :, 0]
        for index, phase in enumerate(timings.phases)
        if pause_kind(phase) is None
    }
    waited = excess.pop("wait", None)
    own = sum(excess.values(), np.zeros(len(timings.ranks)))
    if np.nanmax(own) < delay / 2:
        # A rank that waits when no other is late has stalled in the wait itself, as when it lacks the GIL.
        is_known = waited is not None and not timings.has_hidden_waits and not np.isnan(own).any()
        is_known = is_known and len({*map(timings.stage, timings.ranks)}) == 1
        return "wait", _minority(timings, waited, delay / 2) if is_known and waited is not None else ()

    def priority(phase: str) -> tuple[bool, bool, bool, float]:
        """Waiting that is not timed can be in any phase but `data`, and is most often in `backward`."""
        is_long = (longest := float(np.nanmax(excess[phase]))) > float(delay) / 2
        return is_long, is_long and phase == "data", is_long and phase != "backward", longest

    phase = max(excess, key=priority)
    if timings.has_hidden_waits and phase != "data":
        return phase, ()
    return phase, _minority(timings, excess[phase] if priority(phase)[0] else own, delay / 2)


def _minority(timings: Timings, seconds: Floats, limit: float) -> tuple[int, ...]:
    """Return the ranks whose `seconds` exceed `limit`, unless they are over half of the ranks with a time."""
    columns = np.flatnonzero(seconds > limit)
    is_minority = 2 * len(columns) <= np.count_nonzero(seconds == seconds)
    return tuple(timings.ranks[column] for column in columns) if is_minority else ()
