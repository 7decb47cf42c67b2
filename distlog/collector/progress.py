"""Sums up the job's progress every few seconds."""

import time
from collections import defaultdict

from distlog.record.entries import Progress, Start, Step
from distlog.record.timings import Timings
from distlog.record.values import Total, merge_by_name
from distlog.transport.threads import Deadline

_INTERVAL_SECONDS = 3.0


class PhaseMeans:
    def __init__(self) -> None:
        self._seconds = defaultdict[str, float](float)
        self._rank_steps = 0

    def add(self, timings: Timings) -> None:
        finished = timings.seconds[timings.seconds[:, :, 0] >= 0]
        self._rank_steps += len(finished)
        for phase, seconds in zip(timings.phases, finished.sum(axis=0).tolist(), strict=True):
            self._seconds[phase] += seconds

    def seconds(self) -> dict[str, float]:
        """For each step and rank, the longest phase first."""
        phases = sorted(self._seconds.items(), key=lambda phase: -phase[1])
        return {phase: total / self._rank_steps for phase, total in phases if total}


class ProgressMeter:
    def __init__(self, start: Start) -> None:
        self._start = start
        self._steps_done = start.start_step
        self._due = Deadline(_INTERVAL_SECONDS)
        self._totals: dict[str, Total] = {}
        self._rates: dict[str, Total] = {}
        self._phases = PhaseMeans()
        self._changed = False

    def add(self, steps: list[Step], timings: Timings, rates: list[Step]) -> None:
        self._changed = True
        self._rates = merge_by_name([self._rates, *(step.totals for step in rates)])
        for step in steps:
            self._totals |= step.totals
            if step.times:
                self._steps_done = step.step + 1
        self._phases.add(timings)

    def due(self, *, final: bool) -> list[Progress]:
        if not self._changed or (self._due.left and not final):
            return []
        values, rates = (
            {name: one.result for name, one in some.items()} for some in (self._totals, self._rates)
        )
        progress = Progress(
            time.time(), self._steps_done, self._start.total_steps, values, self._phases.seconds(), rates
        )
        self._totals, self._rates, self._phases, self._changed = {}, {}, PhaseMeans(), False
        self._due = Deadline(_INTERVAL_SECONDS)
        return [progress]
