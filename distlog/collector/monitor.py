"""Findings while the job runs, each said once."""

import math
from collections import defaultdict, deque
from collections.abc import Iterator

from distlog.collector.roster import Roster
from distlog.diagnosis.straggler import LONGEST_WINDOW
from distlog.diagnosis.verdict import diagnose
from distlog.record.entries import Finding, Step
from distlog.record.text import name_ranks
from distlog.record.timings import timings_of
from distlog.transport.threads import Deadline

_INTERVAL_SECONDS = 1.0


class Monitor:
    def __init__(self, roster: Roster) -> None:
        self._roster = roster
        # More than the longest window, to see where a fault that fills it began.
        self._recent: deque[Step] = deque(maxlen=LONGEST_WINDOW * 5 // 4)
        self._changed = False
        self._due = Deadline(_INTERVAL_SECONDS)
        self._said: set[tuple[str, object]] = set()

    def add(self, step: Step) -> None:
        self._recent.append(Step(step.step, step.wall_time, step.ranks, times=step.times, gauges=step.gauges))
        self._changed = True

    def slow_ranks(self, *, final: bool) -> Iterator[Finding]:
        if self._roster.world_size == 1 or not self._changed or (self._due.left and not final):
            return
        self._changed, self._due = False, Deadline(_INTERVAL_SECONDS)
        for finding in diagnose(timings_of(list(self._recent), self._roster.info)):
            subjects = {(finding.kind, rank) for rank in finding.ranks or [None]}
            if not subjects <= self._said:
                self._said |= subjects
                yield finding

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
