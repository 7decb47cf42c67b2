"""The few lines that end a run: where the time went, the verdict, and why."""

import time
from collections.abc import Iterable

from distlog.collector.progress import PhaseMeans
from distlog.diagnosis.suspects import SHORTEST_WINDOW
from distlog.record.entries import Finding, Line
from distlog.record.text import duration, name_ranks
from distlog.record.timings import Timings

_MAX_FINDINGS = 5


class Summary:
    def __init__(self) -> None:
        self._steps = 0  # after the first
        self._phases = PhaseMeans()
        self._findings: dict[object, Finding] = {}

    def add(self, timings: Timings) -> None:
        self._steps += len(timings.steps)
        self._phases.add(timings)

    def note(self, findings: Iterable[Finding]) -> None:
        self._findings |= {
            (f.kind, f.ranks, f.phase, f.evidence.get("key")): f for f in findings if f.kind != "recovered"
        }

    def lines(self) -> list[Line]:
        if self._steps < SHORTEST_WINDOW:  # too few to show a fault
            return []
        phases = self._phases.seconds()
        total = sum(phases.values())
        shares = ", ".join(
            f"{phase} {part / total:.0%}" for phase, part in phases.items() if part >= total / 100
        )
        lines = [f"summary: {self._steps + 1:,} steps of {duration(total)}, spent in {shares}."]
        findings = sorted(self._findings.values(), key=lambda finding: -finding.cost)
        lines += [f"verdict: {_in_short(finding)}" for finding in findings[:_MAX_FINDINGS]] or [
            "verdict: no fault found."
        ]
        if len(findings) > _MAX_FINDINGS:
            lines.append(f"verdict: train.log has {len(findings) - _MAX_FINDINGS} more findings.")
        return [Line(time.time(), line) for line in lines]


def _in_short(finding: Finding) -> str:
    who = f", {name_ranks(finding.ranks)}" if finding.ranks else ""
    where = f" in {finding.phase}" if finding.phase else ""
    cost = f", costing {finding.cost:.0%} when found" if 0 < finding.cost < 1 else ""
    why = f" {finding.evidence['why']}" if "why" in finding.evidence else ""
    return f"{finding.kind}{who}{where}, from step {finding.step}{cost}.{why}"
