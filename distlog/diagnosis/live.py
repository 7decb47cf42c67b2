"""The diagnosis of a running job, which keeps only its latest steps."""

import numpy as np

from distlog.diagnosis.examiner import STEPS_IN_VIEW, Examiner
from distlog.diagnosis.work import views_of
from distlog.record.entries import Finding
from distlog.record.timings import Timings


class LiveDiagnosis:
    def __init__(self) -> None:
        self._examiner = Examiner()
        self._recent: Timings | None = None

    def add(self, timings: Timings) -> list[Finding]:
        """Take the next steps, and return what has changed."""
        if not timings.steps:
            return []
        self._recent = (timings if self._recent is None else _joined(self._recent, timings))[-STEPS_IN_VIEW:]
        views = views_of(self._recent)
        return self._examiner.explain(views, self._examiner.look(views))


def _joined(old: Timings, new: Timings) -> Timings:
    """Ranks come and go, and a phase or a gauge may first appear at any step."""
    ranks = tuple(sorted({*old.ranks, *new.ranks}))
    phases = tuple(dict.fromkeys((*old.phases, *new.phases)))
    parts = [_widened(part, ranks, phases) for part in (old, new)]
    gauges = {
        name: np.concatenate([part.gauges.get(name, np.zeros(part.seconds.shape[:2])) for part in parts])
        for name in {*old.gauges, *new.gauges}
    }
    seconds = np.concatenate([part.seconds for part in parts])
    return Timings(old.steps + new.steps, ranks, phases, seconds, new.info, gauges)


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
