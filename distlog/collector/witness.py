"""Keeps what each rank has lately gathered about itself, to explain findings with."""

import sys
from collections import defaultdict, deque

from distlog.collector.roster import Roster
from distlog.diagnosis.evidence import explain
from distlog.record.entries import Finding, Step
from distlog.record.messages import Report, Stay
from distlog.record.timings import timings_of

_STEPS = 256
_STAYS = 500  # 20 s or more


class Witness:
    def __init__(self, roster: Roster) -> None:
        self._roster = roster
        self._steps: deque[Step] = deque(maxlen=_STEPS)
        self._stays: defaultdict[int, deque[Stay]] = defaultdict(lambda: deque(maxlen=_STAYS))
        self._vitals: dict[int, dict[str, float]] = {}

    def note(self, rank: int, report: Report) -> None:
        self._stays[rank] += (
            Stay(s.step, sys.intern(s.phase), sys.intern(s.line), s.seconds) for s in report.stays
        )
        if report.vitals:
            self._vitals[rank] = report.vitals

    def add(self, step: Step) -> None:
        self._steps.append(Step(step.step, step.wall_time, step.ranks, times=step.times, gauges=step.gauges))

    def explain(self, finding: Finding) -> Finding:
        return explain(finding, timings_of(list(self._steps), self._roster.info), self._stays, self._vitals)
