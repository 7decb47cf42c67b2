"""Sums up the job's progress every few seconds."""

import time
from collections import Counter

from distlog.record.entries import Progress, Start, Step
from distlog.record.values import Number
from distlog.transport.threads import Deadline

_INTERVAL_SECONDS = 3.0


class PhaseMeans:
    def __init__(self) -> None:
        self._microseconds: Counter[str] = Counter()
        self._rank_steps = 0

    def add(self, step: Step) -> None:
        self._microseconds.update({phase: sum(times) for phase, times in step.times.items()})
        self._rank_steps += sum(map(any, zip(*step.times.values(), strict=True)))

    def seconds(self) -> dict[str, float]:
        """For each step and rank, the longest phase first."""
        return {phase: total / self._rank_steps / 1e6 for phase, total in self._microseconds.most_common()}


class ProgressMeter:
    def __init__(self, start: Start) -> None:
        self._start = start
        self._steps_done = start.start_step
        self._due = Deadline(_INTERVAL_SECONDS)
        self._values: dict[str, Number] = {}
        self._phases = PhaseMeans()
        self._changed = False

    def add(self, step: Step) -> None:
        self._changed = True
        self._values.update((name, total.result) for name, total in step.totals.items())
        if step.times:
            self._steps_done = step.step + 1
        # The first step also holds the script's start-up, which says nothing of its speed.
        if step.step > self._start.start_step:
            self._phases.add(step)

    def due(self, *, final: bool) -> list[Progress]:
        if not self._changed or (self._due.left and not final):
            return []
        progress = Progress(
            time.time(), self._steps_done, self._start.total_steps, self._values, self._phases.seconds()
        )
        self._values, self._phases, self._changed = {}, PhaseMeans(), False
        self._due = Deadline(_INTERVAL_SECONDS)
        return [progress]
