"""Receives every rank's reports on rank 0, and turns them into entries for the sinks."""

import contextlib
import math
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence

from msgspec import structs

from distlog.collector.config import ConfigMerger
from distlog.collector.curves import Curves
from distlog.collector.deduplication import LogMessageMerger, NonfiniteMerger, PrintMerger
from distlog.collector.diagnosis import LiveDiagnosis
from distlog.collector.failures import FailureDetector, HangDetector
from distlog.collector.media import MediaCollector
from distlog.collector.progress import RunSummary
from distlog.collector.publisher import Publisher
from distlog.collector.ranks import RankTable
from distlog.collector.requests import RequestCoordinator
from distlog.collector.steps import KeyRegistry, UnpublishedSteps, UnrecordedSteps
from distlog.record.system_samples import pack_samples
from distlog.schema.entries import Entry, Finding, Sample, Start, Step
from distlog.schema.messages import EXTRA_REPORT_SECONDS, RankReport, TrainingStatus
from distlog.sinks.manager import SinkManager
from distlog.transport.envelopes import Ack, Envelope, decode_report
from distlog.transport.tree import Tree
from distlog.utils import threads
from distlog.utils.gil import MANY_RANKS, share_gil, sharing_gil
from distlog.utils.text import format_ranks
from distlog.utils.threads import Completion, Deadline

# After this much training, when all ranks have had time to join, they may report only once a second. A step
# may then be a second old when it arrives, and a kill must not lose it after two.
_RELAX_AFTER_SECONDS, _RELAXED_MAX_AGE_SECONDS = 10.0, 1.2
# How long an acknowledgement may be delayed so that it can carry an all_reduce result. The delay is short for
# a leader (a rank that forwards its children's reports), because it may need to report a child's death before
# the launcher ends the leader too.
_ACK_DELAY_SECONDS, _LEADER_ACK_DELAY_SECONDS = 0.25, 0.01
# Bounds on how long the job still counts as active after the last progress of any rank.
_MIN_ACTIVE_SECONDS, _MAX_ACTIVE_SECONDS = 1.5, 30.0
# A pass looks at every rank several times, so a backlog of steps gets a full one only this often.
_BACKLOG_PASS_SECONDS = 0.5
_BACKLOG_PAUSE_SECONDS = 0.0003  # the lock is not fair, so a waiting link needs this long to take it
_REPORTS_PER_PIECE = 16  # between two calls of `share_gil`


class _OwnRequest:
    """Rank 0's latest request, whose result the training thread waits for."""

    def __init__(self, request_id: int) -> None:
        self.id = request_id
        self.result = b""
        self.answered = Completion()


class Collector:
    """Merges the ranks' reports, runs the fault detectors, and passes the resulting entries to the sinks.

    It never writes to disk. The link threads and the `LocalChannel`'s thread call it. Rank 0 reports once or
    twice a second, and each of its reports also triggers the periodic work in `_advance`.
    """

    def __init__(
        self,
        start: Start,
        tree: Tree,
        sinks: SinkManager,
        hang_after: float | None = None,
        peak_flops: float | None = None,
        write_heartbeat: Callable[[RankTable, Finding | None], None] = lambda *_: None,
    ) -> None:
        self._sinks = sinks
        self._write_heartbeat = write_heartbeat
        self._changed = threading.Condition()  # guards everything below
        self._next_sequence_numbers = [0] * tree.size
        self._job_is_active = self._has_new_failure = self._has_finished = False
        self._own_request = _OwnRequest(-1)
        self._closing_limits = 0.0, 0.0, False
        self.advance_count = 0
        self._relax_deadline = Deadline(math.inf)

        self._ranks = RankTable(tree, start.start_step)
        self._keys = KeyRegistry(sinks.warn_once)
        self._unrecorded = UnrecordedSteps(tree.size)
        self._unpublished = UnpublishedSteps(start.every, sinks.warn_once)
        self._release_limits = -math.inf, 0  # for `UnpublishedSteps.release`, as of the last pass
        self._next_backlog_pass = Deadline(0)
        self._entries: list[Entry] = [start, self._unrecorded.note]  # not yet passed to the sinks
        self._samples: list[Sample] = []  # likewise
        self._requests = RequestCoordinator(self._ranks)
        self._prints, self._log_messages = PrintMerger(), LogMessageMerger()
        self._media = MediaCollector(self._ranks, self._keys.keys, sinks.warn_once)
        self._config = ConfigMerger(start)
        self._nonfinite = NonfiniteMerger(self._may_blame)
        self._failures = FailureDetector(self._ranks, hang_after)
        self._hangs = HangDetector(self._ranks, start.total_steps, hang_after)
        self._diagnosis = LiveDiagnosis(start.world_size)
        curves, detectors = Curves(start, self._keys.keys), (self._diagnosis.add, self._hangs.add)
        self._publisher = Publisher(start, curves, detectors, peak_flops, sinks.warn_once)

    @property
    def lock(self) -> threading.Condition:
        """The reentrant lock that the other methods take. They release it while they wait."""
        return self._changed

    @property
    def training_started(self) -> bool:
        return self._ranks.training_started

    @property
    def is_relaxed(self) -> bool:
        """Whether the ranks may report half as often. It takes no lock."""
        return not self._relax_deadline.left

    @property
    def suspects(self) -> tuple[int, ...]:
        """The ranks that should sample densely even when relaxed. It takes no lock."""
        return self._diagnosis.suspects

    @property
    def unrecorded_seconds(self) -> float:
        """The age of the oldest step that has not been recorded. It takes no lock."""
        return time.time() - self._unrecorded.oldest_wall_time

    def is_key(self, name: str) -> bool:
        """Whether a rank has logged a value or a histogram with this name. It takes no lock."""
        return name in self._keys.keys

    def post(self, report: RankReport) -> None:
        """Receive one of rank 0's own reports."""
        with self._changed:
            self._receive_report(0, report)
            self._buffer_steps(report.steps)
            self._advance()
            self._notify()
        self._publish_backlog()

    def serve(self, rank: int, envelope: Envelope | None) -> Ack:
        """Receive an envelope from the link to `rank`, and return the acknowledgement."""
        ack = Ack()
        with self._changed, self._dropping_bad_report(rank):
            share_gil(self._ranks.world_size)
            envelope, must_resend = self._reject_duplicates(envelope or Envelope())
            self._receive_envelope(envelope)
            demands = self._media.fetcher.exchange(envelope.media) if envelope.media else {}
            waiting = envelope.waiting_requests
            # Delay the acknowledgement only if every sender is blocked in all_reduce, and none is training.
            if waiting and not must_resend and all(sent.rank in waiting for sent in envelope.rank_messages):
                delay = _LEADER_ACK_DELAY_SECONDS if self._ranks.tree.children(rank) else _ACK_DELAY_SECONDS
                self._changed.wait_for(lambda: self._requests.ready_results(waiting), delay)
            results = self._requests.ready_results(waiting)
            active, relaxed = self._job_is_active, self.is_relaxed
            ack = Ack(must_resend, results, active, media=demands, relaxed=relaxed, suspects=self.suspects)
        return ack

    def disconnected(self, rank: int) -> None:
        with self._changed:
            self._receive_envelope(Envelope(disconnected=[rank]))

    def link_closed(self, rank: int) -> None:
        """An orderly disconnect needs no action: the rank has closed, or has returned to its leader."""

    def hang_state(self) -> tuple[float, bool]:
        with self._changed:
            return self._hangs.state()

    def receive_startup(self, reports: dict[int, RankReport]) -> None:
        """Receive reports that the start-up watch has taken from the store."""
        with self._changed:
            for rank, report in reports.items():
                self._receive_report(rank, report)
            self._advance()
            self._notify()

    def record_starting(self, stalled: dict[int, TrainingStatus], *, has_progressed: bool) -> bool:
        """As `RankTable.record_starting`. Returns whether any rank has yet to join the run."""
        with self._changed:
            self._ranks.record_starting(stalled, has_progressed=has_progressed)
            return bool(self._ranks.absent)

    def expect_result(self, request_id: int) -> None:
        self._own_request = _OwnRequest(request_id)

    def wait_for_result(self, deadline: Deadline) -> bytes:
        """Return the encoded result of rank 0's own request, or b"" after the deadline. It takes no lock."""
        request = self._own_request
        return request.result if request.answered.wait(deadline) else b""

    def flush(self, deadline: Deadline) -> None:
        """Send the steps that rank 0 has finished to the run record.

        First wait, at most until `deadline`, for the other ranks to report those steps.
        """
        with self._changed:
            next_step = self._ranks.states[0].next_step
            self._changed.wait_for(
                lambda: self._first_unsent_step() >= next_step and not self._media.has_backlog(next_step),
                deadline.left,
            )
            self._entries += self._config.release(everything=True)
            self._advance(record_before=next_step, all_media=True)
        self._publish_backlog()

    def limit_closing(self, timeout: float, *, failing: bool) -> None:
        """Set the limits of `wait_for_others`, also for a call that an earlier `close` has started."""
        self._closing_limits = time.monotonic(), timeout, failing

    def wait_for_others(self) -> None:
        """Keep collecting until all ranks have closed, or none has made progress for `timeout` seconds.

        If rank 0 is failing, it waits `timeout` seconds at most: the launcher cannot react until it exits.
        """
        ranks = self._ranks
        with self._changed:
            while not self._has_finished:
                started, timeout, failing = self._closing_limits
                if failing:
                    keep_waiting = (
                        ranks.running or self._media.is_fetching
                    ) and time.monotonic() - started < timeout
                else:
                    idle_seconds = time.monotonic() - max(started, self._last_activity())
                    awaited = ranks.running or ranks.failing_over or self._media.is_fetching
                    allowed = max(timeout, self._expected_idle_seconds()) + ranks.extra_report_seconds
                    is_active = awaited and idle_seconds < allowed
                    keep_waiting = is_active or ranks.waiting_for_joins
                if not keep_waiting:
                    return
                self._advance()
                self._notify()
                self._changed.wait(0 if self._unpublished.has_more else 0.1)

    def finish(self) -> None:
        """Emit everything that is still buffered."""
        with self._changed:
            if self._has_finished:
                return
            self._has_finished = True
            if ranks := self._ranks.running:
                text = f"{format_ranks(ranks)} had not closed when rank 0 did, so later values may be missing"
                self._sinks.warn_once(text, "still running")
            self._advance(record_before=math.inf, publish_all=True)
            self._publish_backlog(publish_all=True)
            self._advance(publish_all=True, final=True)

    @property
    def summary(self) -> RunSummary:
        return self._publisher.summary

    def _publish_backlog(self, *, publish_all: bool = False) -> None:
        """Publish the steps that did not fit into the last pass. Links can be served between the pieces."""
        while self._unpublished.has_more:
            with self._changed:
                if self._next_backlog_pass.left:
                    self._emit([*self._publish()])
                else:
                    self._advance(publish_all=publish_all)
            time.sleep(_BACKLOG_PAUSE_SECONDS)

    def _publish(self) -> Iterator[Entry]:
        """Yield the entries for one piece of the steps that were due in the last pass."""
        released = self._unpublished.release(*self._release_limits)
        yield from self._publisher.publish(released, self._ranks.info)
        yield from self._nonfinite.release(self._unpublished.last_released)

    def _reject_duplicates(self, envelope: Envelope) -> tuple[Envelope, list[int]]:
        """Return the envelope, emptied of reports if any is a duplicate, and the ranks that must resend.

        A rank that fails over to rank 0 may also have sent its message through its leader. The leader has
        then added that rank's values to those of other ranks, so all the envelope's reports must be rejected.
        """
        expected = self._next_sequence_numbers
        new = [sent for sent in envelope.rank_messages if sent.sequence_number >= expected[sent.rank]]
        if len(new) < len(envelope.rank_messages):
            control = structs.replace(envelope, rank_messages=[], steps=[], problems=[])
            return control, [sent.rank for sent in new]
        for sent in new:
            expected[sent.rank] = sent.sequence_number + 1
        return envelope, []

    def _receive_envelope(self, envelope: Envelope) -> None:
        for rank, problem in envelope.problems:
            self._warn_of_bad_report(rank, problem)
        for sent in sharing_gil(envelope.rank_messages, _REPORTS_PER_PIECE):
            for encoded in sent.reports:
                try:
                    (report := decode_report(encoded)).check(sent.rank)
                    self._receive_report(sent.rank, report)
                except Exception as error:  # noqa: BLE001 - one bad report must not cost the other ranks theirs
                    self._warn_of_bad_report(sent.rank, error)
        self._buffer_steps(envelope.steps)
        deaths: list[Entry] = []
        for rank in envelope.disconnected:
            deaths += [*self._hangs.on_disconnect(rank), *self._failures.on_disconnect(rank)]
        if deaths:
            self._emit(deaths)  # before anything else, because the launcher is about to end rank 0 too
            self._has_new_failure = True
        # Working here delays the acknowledgement, which makes ranks that send too much fold their steps.
        if self._has_new_failure or self._unrecorded.size > threads.LIMIT_BYTES // 4:
            self._advance()
        self._notify()

    def _notify(self) -> None:
        """Wake the threads that wait for reports or results."""
        self._changed.notify_all()
        request = self._own_request
        if not request.result and (ready := self._requests.ready_results({0: request.id})):
            request.result = ready[0][0]
            request.answered.set()

    def _receive_report(self, rank: int, report: RankReport) -> None:
        if self._ranks.record_report(rank, report):
            self._entries += self._failures.on_return(rank)
        self._diagnosis.add_report(rank, report)
        self._media.add_report(rank, report)
        for step, key, description in report.nonfinite:
            self._nonfinite.add(rank, step, key, description)
        for step, text in report.lines:
            self._prints.add(rank, step, text)
        for location, text in report.log_messages:
            self._log_messages.add(rank, location, text)
        if report.config:
            self._config.add(rank, report.config)
        for sample in report.samples:
            self._samples.append(sample)
            self._entries += self._publisher.curves.add_sample(sample, self._is_reporting)
        for text in report.internal_warnings:
            self._sinks.warn_once(f"on rank {rank}, {text}", text)
        if report.all_reduce is not None:
            self._keys.rename_conflicts(rank, report.all_reduce.totals)
            self._keys.rename_conflicts(rank, report.all_reduce.unpinned or {})
        if (request := report.all_reduce or report.join) is not None:
            self._requests.add(rank, request)
        if report.failure is not None and report.failure.timed_out:
            self._hangs.on_timeout(rank)
        if report.failure is not None and (entries := self._failures.on_exception(rank, report.failure)):
            self._entries += entries
            self._has_new_failure = True

    def _buffer_steps(self, steps: list[Step]) -> None:
        if not steps:
            return
        self._ranks.record_training_start()
        clock_lead = max(0, max(step.wall_time for step in steps) - time.time())
        ranks = steps[0].ranks
        for step in steps:
            if len(ranks) >= MANY_RANKS and step.ranks == ranks:
                # Freeing a number for each rank and step after the merge would hold the GIL for milliseconds.
                step.ranks[:] = ranks
            self._unrecorded.add(self._keys.separate(step), clock_lead)

    def _may_blame(self, key: str) -> bool:
        """The ranks have averaged their gradients, so a norm can point to a stage, but to no single rank."""
        infos = self._ranks.info.values()
        return not self._keys.is_norm(key) or len(infos) == 1 or any(info.stage for info in infos)

    def _is_reporting(self, rank: int) -> bool:
        state = self._ranks.states[rank]
        return not state.silent and state.exit_status in (None, "closed")

    def _advance(
        self,
        *,
        record_before: float = 0,
        publish_all: bool = False,
        all_media: bool = False,
        final: bool = False,
    ) -> None:
        """Release whatever is due from every buffer, run the detectors, and pass the entries to the sinks."""
        ranks, entries = self._ranks, self._entries
        self.advance_count += 1
        self._next_backlog_pass = Deadline(_BACKLOG_PASS_SECONDS)
        self._requests.resolve()
        if (final or not ranks.waiting_for_joins) and (absent := ranks.absent):
            text = f"no report has arrived from {format_ranks(absent)}: does every rank call distlog.init?"
            if len(ranks.states) == 1 and not os.environ.get("MASTER_PORT"):
                text += " With no process group, ranks need MASTER_ADDR and MASTER_PORT to find each other."
            self._sinks.warn_once(text, "absent")
        entries += ranks.take_new_info(final=final)
        entries += self._config.release(everything=final or self._has_new_failure)
        entries += self._prints.release(everything=final)
        entries += self._log_messages.release(everything=final or self._has_new_failure)
        if self._samples:
            samples, self._samples = self._samples, []
            entries += pack_samples(sharing_gil(samples, _REPORTS_PER_PIECE))

        first_unsent = math.inf if publish_all else self._first_unsent_step()
        if ranks.training_started and self._relax_deadline.left > _RELAX_AFTER_SECONDS:
            self._relax_deadline = Deadline(_RELAX_AFTER_SECONDS)
        ranks.extra_report_seconds = EXTRA_REPORT_SECONDS if self.is_relaxed else 0
        ended_by = time.time() - _RELAXED_MAX_AGE_SECONDS if self.is_relaxed else -math.inf
        recorded = self._unrecorded.release(max(first_unsent, record_before), ended_by)
        entries += [*recorded, *self._unrecorded.note_if_changed(ranks)]
        self._unpublished.add(recorded)
        self._release_limits = first_unsent, ranks.first_unended_step()
        entries += self._publish()
        if final:
            entries += [*self._nonfinite.release(math.inf), *self._publisher.curves.finish()]
        entries += self._publisher.progress.check(final=final)

        # After a failure no finding waits for samples, because the launcher is about to end rank 0 too.
        is_sparse = self.is_relaxed and not self._has_new_failure
        try:
            entries += self._diagnosis.check(final=final, is_sparse=is_sparse)
        except Exception as error:  # noqa: BLE001 - a bug in the diagnosis must not lose points or break `close`
            self._sinks.warn_once(f"the diagnosis failed, but logging continues: {error!r}", "diagnosis")
        entries += self._failures.check(final=final)
        entries += self._hangs.check(final=final)
        if not final:
            self._write_heartbeat(ranks, self._hangs.suspected)

        idle_seconds = ranks.now() - self._last_activity()
        self._job_is_active = idle_seconds < max(_MIN_ACTIVE_SECONDS, self._expected_idle_seconds())
        self._has_new_failure = False
        self._entries = []
        self._emit(entries)
        if media := self._media.release(everything=all_media, final=final):
            self._sinks.put_media(media)

    def _last_activity(self) -> float:
        return max(self._ranks.last_progress, self._media.last_activity)

    def _emit(self, entries: Sequence[Entry]) -> None:
        self._publisher.summary.add_findings(entries)
        self._sinks.put(entries)

    def _first_unsent_step(self) -> float:
        return self._ranks.first_unsent_step(self._unpublished.last_released, self._requests.waiting_ranks())

    def _expected_idle_seconds(self) -> float:
        """Return how long a healthy job may show no progress: two step times, or 0 if every rank waits."""
        stalls = (state.status.stall for state in self._ranks.running_states())
        if all(stall and stall.waiting for stall in stalls):
            return 0
        return min(2 * self._hangs.median_step_seconds, _MAX_ACTIVE_SECONDS)

    @contextlib.contextmanager
    def _dropping_bad_report(self, rank: int) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # noqa: BLE001 - one bad report must not end the link or the training
            self._warn_of_bad_report(rank, error)

    def _warn_of_bad_report(self, rank: int, reason: object) -> None:
        self._sinks.warn_once(f"a report from rank {rank} was dropped: {reason}", f"report from {rank}")
