"""Findings while the job runs, each said once."""

from collections.abc import Iterator

from distlog.collector.witness import Witness
from distlog.diagnosis.live import LiveDiagnosis
from distlog.diagnosis.memory import MemoryWatch
from distlog.record.entries import Finding, Sample
from distlog.record.timings import Timings
from distlog.transport.threads import Deadline

_INTERVAL_SECONDS = 0.9
# A look takes longer the more ranks and new steps there are, so jobs with more than this get fewer.
_RANKS_A_LOOK, _STEPS_A_LOOK = 512, 128


class Monitor:
    def __init__(self, world_size: int) -> None:
        self.witness = Witness()
        self._world_size = world_size
        self._diagnosis = LiveDiagnosis()
        self._memory = MemoryWatch()
        self._new_steps = 0
        self._found: list[Finding] = []
        self._due = Deadline(_INTERVAL_SECONDS)

    def add(self, timings: Timings) -> None:
        self._diagnosis.add(timings)
        self._new_steps += len(timings.steps)

    def add_sample(self, sample: Sample) -> None:
        self._found += self._memory.add(sample)

    def slow_ranks(self, *, final: bool) -> Iterator[Finding]:
        """What has changed since the last call, in the times and in the samples."""
        found, self._found = self._found, []
        yield from found
        if self._new_steps and (final or not self._due.left):
            load = max(self._world_size / _RANKS_A_LOOK, min(self._new_steps / _STEPS_A_LOOK, 2.5), 1)
            self._due, self._new_steps = Deadline(load * _INTERVAL_SECONDS), 0
            for finding in self._diagnosis.look():
                yield self.witness.explain(finding, self._diagnosis.recent)
