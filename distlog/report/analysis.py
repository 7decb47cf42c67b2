"""The verdict on a whole run."""

import json
from collections.abc import Iterable
from typing import NamedTuple

import msgspec

from distlog.diagnosis import verdict
from distlog.record.entries import Finding
from distlog.record.timings import Timings


class Analysis(NamedTuple):
    timings: Timings
    slowdown: float
    findings: list[Finding]  # in the order in which they began


def analysis_of(timings: Timings, recorded: Iterable[Finding] = ()) -> Analysis:
    """What timings can show is diagnosed again, because the live findings knew only part of the run."""
    findings = verdict.diagnose(timings) + [found for found in recorded if found.kind not in verdict.KINDS]
    return Analysis(timings, verdict.slowdown(timings), sorted(findings, key=lambda found: found.step))


def as_json(analysis: Analysis) -> str:
    findings = [msgspec.structs.asdict(finding) for finding in analysis.findings]
    # msgspec writes NaN and inf, which JSON lacks, as null. The second pass escapes all but ASCII.
    strict = msgspec.json.encode({"slowdown": analysis.slowdown, "findings": findings})
    return json.dumps(json.loads(strict), indent=2)
