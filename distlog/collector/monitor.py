"""Findings while the job runs, each said once."""

import math
from collections import defaultdict, deque
from collections.abc import Iterator

from distlog.collector.roster import Roster
from distlog.diagnosis.examiner import STEPS_IN_VIEW
from distlog.diagnosis.live import LiveDiagnosis
from distlog.diagnosis.memory import MemoryWatch
from distlog.record.entries import Finding, Sample, Step
from distlog.record.text import name_ranks
from distlog.record.timings import timings_of
from distlog.transport.threads import Deadline

_INTERVAL_SECONDS = 1.0
# A look takes longer the more ranks and new steps there are, so jobs with more than this get fewer.
_RANKS_A_LOOK, _STEPS_A_LOOK = 512, 128


class Monitor:
    def __init__(self, roster: Roster) -> None:
        self._roster = roster
        self._diagnosis = LiveDiagnosis()
        self._memory = MemoryWatch()
        self._steps: deque[Step] = deque(maxlen=STEPS_IN_VIEW)
        self._found: list[Finding] = []
        self._started = False
        self._due = Deadline(_INTERVAL_SECONDS)
        self._said: set[tuple[str, object]] = set()

    def add(self, step: Step) -> None:
        # The first step also holds whatever the script did between `init` and its loop.
        if self._started:
            self._steps.append(
                Step(step.step, step.wall_time, step.ranks, times=step.times, gauges=step.gauges)
            )
        self._started = True

    def add_sample(self, sample: Sample) -> None:
        self._found += self._memory.add(sample)

    def slow_ranks(self, *, final: bool) -> Iterator[Finding]:
        """What has changed since the last call, in the times and in the samples."""
        found, self._found = self._found, []
        if self._steps and (final or not self._due.left):
            load = max(self._roster.world_size / _RANKS_A_LOOK, len(self._steps) / _STEPS_A_LOOK, 1)
            self._due = Deadline(load * _INTERVAL_SECONDS)
            timings = timings_of(list(self._steps), self._roster.info)
            self._steps.clear()
            found += self._diagnosis.add(timings)
        yield from found

    def nonfinite(self, parts: list[Step]) -> Iterator[Finding]:
        """A finding for each key that is NaN or infinite for the first time in this step."""
        culprits: defaultdict[str, dict[int, str]] = defaultdict(dict)
        for part in parts:
            for name, total in part.totals.items():
                if not math.isfinite(total.value):
                    culprits[name].update(dict.fromkeys(part.ranks, str(total.value)))
            for name, histogram in part.histograms.items():
                if histogram.nonfinite:
                    culprits[name].update(dict.fromkeys(part.ranks, "partly NaN or infinite"))
        for name, faults in culprits.items():
            if ("nonfinite", name) not in self._said:
                self._said.add(("nonfinite", name))
                step, ranks = parts[0].step, tuple(sorted(faults))
                message = (
                    f"{name!r} is {' or '.join(sorted(set(faults.values())))} on {name_ranks(ranks)}, "
                    f"first at step {step}. Look at that step's batch, the learning rate and the loss scale."
                )
                yield Finding("nonfinite", ranks, None, step, 0.0, message, {"key": name})
