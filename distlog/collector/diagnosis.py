"""Runs the diagnosis periodically during training, and adds likely causes to its findings."""

import math
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence

import numpy.ma  # noqa: F401 - or `np.unique` imports it during training, which holds the GIL for 20 ms

from distlog.diagnosis.causes import add_causes, peer_ranks
from distlog.diagnosis.detector import SlidingWindowDiagnosis
from distlog.diagnosis.memory import MemoryDetector
from distlog.diagnosis.suspects import SuspectFinder
from distlog.schema.entries import Finding
from distlog.schema.findings import is_recovery
from distlog.schema.messages import RankReport, StackSample
from distlog.schema.timings import Timings
from distlog.utils import codec
from distlog.utils.gil import share_gil
from distlog.utils.threads import Deadline

# Each pass takes rank 0 some milliseconds, and longer with more ranks, so large jobs get fewer passes.
_MIN_INTERVAL_SECONDS, _INTERVAL_SECONDS_PER_RANK = 2.9, 0.002
# A new suspect learns of it with its next report, and sends its first dense samples with the one after that.
_SAMPLING_SECONDS = 1.9
_BUFFERED_REPORTS = 48  # 24 to 48 seconds of stack samples
_MAX_BUFFERED_REPORTS = 100_000  # of all ranks together, which is about 120 MB
_MAX_EVIDENCE_RANKS = 32  # the limit for a finding's ranks, and again for the peers they are compared with
_decode_stack_samples = codec.decoder(list[StackSample])
_decode_system_metrics = codec.decoder(dict[str, float])


class LiveDiagnosis:
    """Buffers each rank's recent stack samples and system metrics, still encoded, to explain findings."""

    def __init__(self, world_size: int) -> None:
        self._detector = SlidingWindowDiagnosis()
        self._memory = MemoryDetector()
        self._memory_findings: list[Finding] = []
        reports = min(_BUFFERED_REPORTS, math.ceil(_MAX_BUFFERED_REPORTS / world_size))
        self._stack_samples = defaultdict[int, deque[bytes]](lambda: deque(maxlen=reports))
        self._system_metrics: dict[int, bytes] = {}
        self._interval = max(_MIN_INTERVAL_SECONDS, world_size * _INTERVAL_SECONDS_PER_RANK)
        self._next_pass = Deadline(self._interval)
        self._has_new_steps = False
        self._suspect_finder = SuspectFinder()
        self._new_timings: deque[Timings] = deque()  # `check` looks at them, because it is allowed to fail
        self._samples_due: dict[int, Deadline] = {}  # by suspect: when its first dense samples will be here
        self._unexplained: list[tuple[Finding, Timings]] = []  # each with the window that it was found in
        self._explain_at = Deadline(0)

    @property
    def suspects(self) -> tuple[int, ...]:
        """The ranks that should sample densely. Any thread may read it."""
        return self._suspect_finder.ranks

    def add(self, timings: Timings) -> None:
        self._detector.add(timings)
        self._has_new_steps |= bool(timings.steps)
        self._new_timings.append(timings)

    def add_report(self, rank: int, report: RankReport) -> None:
        if report.stack_samples:
            self._stack_samples[rank].append(report.stack_samples)
        if report.system_metrics:
            self._system_metrics[rank] = report.system_metrics
        for sample in report.samples:
            self._memory_findings += self._memory.add(sample)

    def check(self, *, final: bool, is_sparse: bool = False) -> Iterator[Finding]:
        """Yield the new findings. If `is_sparse`, a finding may wait for its suspects' dense samples."""
        self._update_suspects()
        while self._memory_findings:
            yield self._memory_findings.pop(0)
        if final:
            yield from self._memory.flush()
        if self._has_new_steps and (final or not self._next_pass.left):
            self._next_pass, self._has_new_steps = Deadline(self._interval), False
            self._queue(self._detector.new_findings())
            self._explain_at = Deadline(self._seconds_until_sampled([one for one, _ in self._unexplained]))
        if final:
            self._queue(self._detector.deferred_findings())
        while self._unexplained and (final or not is_sparse or not self._explain_at.left):
            yield self._with_evidence(*self._unexplained.pop(0))

    def _queue(self, findings: list[Finding]) -> None:
        self._unexplained += [(finding, self._detector.recent_timings) for finding in findings]

    def _update_suspects(self) -> None:
        while self._new_timings:
            self._suspect_finder.add(self._new_timings.popleft())
            due = Deadline(_SAMPLING_SECONDS)
            self._samples_due = {rank: self._samples_due.get(rank, due) for rank in self.suspects}

    def _seconds_until_sampled(self, findings: list[Finding]) -> float:
        """Return how long the findings should wait for the dense samples of faults that have just begun."""
        if any(map(is_recovery, findings)):  # the fault may be over already
            return 0
        waits = [0.0]
        for finding in (finding for finding in findings if finding.kind in ("straggler", "input_bound")):
            ranks = self._suspects_among(finding.ranks or self.suspects)
            waits.append(min((self._samples_due[rank].left for rank in ranks), default=0))
        return max(waits)

    def _suspects_among(self, ranks: Sequence[int]) -> list[int]:
        return sorted(self._samples_due.keys() & ranks)

    def _with_evidence(self, finding: Finding, timings: Timings) -> Finding:
        stack_samples, system_metrics = {}, {}
        for group in finding.ranks, peer_ranks(finding, timings) if finding.ranks else timings.ranks:
            suspects, others = self._suspects_among(group), _subsample(group)
            for rank in {*suspects, *others}:
                share_gil(len(timings.ranks))
                batches = map(_decode_stack_samples, self._stack_samples[rank])
                stack_samples[rank] = [sample for batch in batches for sample in batch]
            # The other ranks' metrics may be from before the fault.
            for rank in self._system_metrics.keys() & (suspects or others):
                system_metrics[rank] = _decode_system_metrics(self._system_metrics[rank])
        return add_causes(finding, timings, stack_samples, system_metrics, self._detector.recent_timings)


def _subsample(ranks: Sequence[int]) -> Sequence[int]:
    return ranks[:: math.ceil(len(ranks) / _MAX_EVIDENCE_RANKS) or 1]
