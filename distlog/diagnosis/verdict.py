"""The diagnosis of a whole run: the looks that rank 0 takes while it goes on, priced over all its steps."""

from collections.abc import Iterable

import numpy as np

from distlog.diagnosis.examiner import STEPS_IN_VIEW, Changes, Examiner
from distlog.diagnosis.memory import MemoryWatch
from distlog.diagnosis.stats import lower_median, mean, slowest
from distlog.diagnosis.suspects import LONGEST_WINDOW
from distlog.diagnosis.work import views_of
from distlog.record.entries import Finding, Sample
from distlog.record.timings import Timings

KINDS = ("straggler", "rotating", "imbalance", "stage", "slowdown", "input_bound", "memory")


def diagnose(timings: Timings, samples: Iterable[Sample] = ()) -> list[Finding]:
    memory = MemoryWatch()
    findings = _from_timings(_after_start_up(timings)) + [
        found for one in samples for found in memory.add(one)
    ]
    return sorted(findings, key=lambda finding: finding.step)


def covers(finding: Finding) -> bool:
    """Whether `diagnose` looks for such findings. A job that recovers from a hang is not among them."""
    return finding.kind in KINDS or (finding.kind == "recovered" and finding.evidence.get("from") in KINDS)


def slowdown(timings: Timings) -> float:
    """The job's time over its time with each step's work spread evenly over all ranks."""
    timings = _after_start_up(timings)
    if np.isnan(timings.seconds).all():
        return 1.0
    views = views_of(timings)
    work = views.pick(views.hidden_waits)
    # The slowest rank's wait is communication, which evenly spread work would still pay for.
    wall = np.fmax(lower_median(work.timings.wall), slowest(work.own))
    return float(wall.sum() / (wall - slowest(work.own) + mean(work.own)).sum())


def _from_timings(timings: Timings) -> list[Finding]:
    if np.isnan(timings.seconds).all():
        return []
    views, examiner, changes = views_of(timings), Examiner(), Changes([], [], [])
    steps = len(views.measured)
    # A long or a wide run gets fewer looks, to be done in seconds.
    stride = min(max(8, steps // 2000, len(timings.ranks) // 256), LONGEST_WINDOW)
    for end in [*range(stride, steps, stride), steps]:
        new = examiner.look(views.last(STEPS_IN_VIEW, end))
        changes.suspects += new.suspects
        changes.recovered += new.recovered
        changes.cases += new.cases
    return examiner.explain(views, changes)


def _after_start_up(timings: Timings) -> Timings:
    """The first step also holds whatever the script did between `init` and its loop."""
    return timings[1:] if len(timings.steps) > 1 else timings
