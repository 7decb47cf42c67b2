"""Findings while the job runs, each said once."""

from collections.abc import Iterator

from distlog.collector.witness import Witness
from distlog.diagnosis.live import LiveDiagnosis
from distlog.diagnosis.memory import MemoryWatch
from distlog.record.entries import Finding, Sample
from distlog.record.timings import Timings
from distlog.transport.threads import Deadline

# A look takes milliseconds from rank 0, and more with more ranks, so very wide jobs get fewer.
_INTERVAL_SECONDS, _SECONDS_A_RANK = 2.9, 0.002


class Monitor:
    def __init__(self, world_size: int) -> None:
        self.witness = Witness()
        self._interval = max(_INTERVAL_SECONDS, world_size * _SECONDS_A_RANK)
        self._diagnosis = LiveDiagnosis()
        self._memory = MemoryWatch()
        self._has_news = False
        self._found: list[Finding] = []
        self._due = Deadline(self._interval)

    def add(self, timings: Timings) -> None:
        self._diagnosis.add(timings)
        self._has_news |= bool(timings.steps)

    def add_sample(self, sample: Sample) -> None:
        self._found += self._memory.add(sample)

    def slow_ranks(self, *, final: bool) -> Iterator[Finding]:
        """What has changed since the last call, in the times and in the samples."""
        found, self._found = self._found, []
        yield from found
        if self._has_news and (final or not self._due.left):
            self._due, self._has_news = Deadline(self._interval), False
            for finding in self._diagnosis.look():
                yield self.witness.explain(finding, self._diagnosis.recent)
