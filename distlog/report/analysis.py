"""The verdict on a whole run."""

import json
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from distlog.diagnosis import verdict
from distlog.record.entries import Finding, Sample
from distlog.record.history import History
from distlog.record.timings import Timings


class Analysis(NamedTuple):
    timings: Timings
    slowdown: float
    findings: list[Finding]  # in the order in which they began


def analysis_of(
    timings: Timings, recorded: Sequence[Finding] = (), samples: Sequence[Sample] = ()
) -> Analysis:
    """What timings can show is diagnosed again, because the live findings knew only part of the run."""
    findings = [_with_live_evidence(found, recorded) for found in verdict.diagnose(timings, samples)]
    findings += [found for found in recorded if not verdict.covers(found)]
    return Analysis(timings, verdict.slowdown(timings), sorted(findings, key=lambda found: found.step))


def analysis_of_run(history: History) -> Analysis:
    return analysis_of(history.timings, history.findings, history.samples)


def _with_live_evidence(finding: Finding, recorded: Sequence[Finding]) -> Finding:
    """Some evidence, such as the line of code, could be gathered only while the job ran."""
    evidence = finding.evidence
    for live in reversed(recorded):  # a later report knew more
        same_ranks = live.ranks == finding.ranks or not set(live.ranks).isdisjoint(finding.ranks)
        if same_ranks and (live.kind, live.phase) == (finding.kind, finding.phase):
            evidence = evidence | {key: value for key, value in live.evidence.items() if key not in evidence}
    why = "" if "why" in finding.evidence else evidence.get("why", "")
    return msgspec.structs.replace(finding, message=f"{finding.message} {why}".rstrip(), evidence=evidence)


def as_json(analysis: Analysis) -> str:
    findings = [msgspec.structs.asdict(finding) for finding in analysis.findings]
    # msgspec writes NaN and inf, which JSON lacks, as null. The second pass escapes all but ASCII.
    strict = msgspec.json.encode({"slowdown": analysis.slowdown, "findings": findings})
    return json.dumps(json.loads(strict), indent=2)
