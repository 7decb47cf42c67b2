"""The diagnosis of a running job, which keeps only its latest steps."""

from collections import deque
from collections.abc import Sequence

import numpy as np

from distlog.diagnosis.examiner import STEPS_IN_VIEW, Examiner
from distlog.diagnosis.work import views_of
from distlog.record.entries import Finding
from distlog.record.timings import Timings


class LiveDiagnosis:
    def __init__(self) -> None:
        self._examiner = Examiner()
        self._parts: deque[Timings] = deque()
        self._steps = 0

    def add(self, timings: Timings) -> None:
        if timings.steps:
            self._parts.append(timings)
            self._steps += len(timings.steps)
            while self._steps - len(self._parts[0].steps) >= STEPS_IN_VIEW:
                self._steps -= len(self._parts.popleft().steps)

    @property
    def recent(self) -> Timings:
        """The steps in view."""
        if len(self._parts) > 1 or self._steps > STEPS_IN_VIEW:
            self._parts = deque([_joined(self._parts)[-STEPS_IN_VIEW:]])
            self._steps = len(self._parts[0].steps)
        return self._parts[0]

    def look(self) -> list[Finding]:
        """What has changed since the last look."""
        views = views_of(self.recent)
        return self._examiner.explain(views, self._examiner.look(views))


def _joined(parts: Sequence[Timings]) -> Timings:
    """Ranks come and go, and a phase or a gauge may first appear at any step."""
    ranks = tuple(sorted(set().union(*{part.ranks for part in parts})))
    phases = tuple(dict.fromkeys(phase for part in parts for phase in part.phases))
    parts = [_widened(part, ranks, phases) for part in parts]
    gauges = {
        name: np.concatenate([part.gauges.get(name, np.zeros(part.seconds.shape[:2])) for part in parts])
        for name in {name for part in parts for name in part.gauges}
    }
    steps = tuple(step for part in parts for step in part.steps)
    return Timings(
        steps, ranks, phases, np.concatenate([part.seconds for part in parts]), parts[-1].info, gauges
    )


def _widened(timings: Timings, ranks: tuple[int, ...], phases: tuple[str, ...]) -> Timings:
    if (timings.ranks, timings.phases) == (ranks, phases):
        return timings
    columns = np.searchsorted(ranks, timings.ranks)
    seconds = np.zeros((len(timings.steps), len(ranks), len(phases)))
    seconds[:, columns[:, None], [phases.index(phase) for phase in timings.phases]] = timings.seconds
    seconds[~(seconds.sum(axis=2) > 0)] = np.nan
    gauges = {name: np.zeros(seconds.shape[:2]) for name in timings.gauges}
    for name, values in gauges.items():
        values[:, columns] = timings.gauges[name]
    return Timings(timings.steps, ranks, phases, seconds, timings.info, gauges)
