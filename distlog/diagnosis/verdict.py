"""The whole diagnosis, the same while a job runs and afterwards."""

import numpy as np

from distlog.diagnosis.rotating import find_rotating
from distlog.diagnosis.straggler import find_stragglers
from distlog.diagnosis.work import lower_median, slowest, views_of
from distlog.record.entries import Finding
from distlog.record.timings import Timings

KINDS = ("straggler", "rotating")  # those that timings alone can show


def diagnose(timings: Timings) -> list[Finding]:
    timings = _after_start_up(timings)
    if len(timings.ranks) < 2:
        return []
    for work in views_of(timings):
        if findings := find_stragglers(work) + find_rotating(work):
            return findings
    return []


def slowdown(timings: Timings) -> float:
    """The job's time over its time with each step's work spread evenly over all ranks."""
    timings = _after_start_up(timings)
    finished = ~np.isnan(timings.wall).all(axis=1)
    if not finished.any():
        return 1.0
    own = views_of(timings)[0].own[finished]
    # The slowest rank's wait is communication, which evenly spread work would still pay for.
    wall = np.fmax(lower_median(timings.wall)[finished, 0], slowest(own))
    return float(wall.sum() / (wall - slowest(own) + np.nanmean(own, axis=1)).sum())


def _after_start_up(timings: Timings) -> Timings:
    """The first step also holds whatever the script did between `init` and its loop."""
    return timings[1:] if len(timings.steps) > 1 else timings
