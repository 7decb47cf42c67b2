"""Every rank's background thread, which packs finished steps into reports and sends them to rank 0."""

import contextlib
import math
import time
from collections import deque
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import NamedTuple, Protocol, TypeVar

import numpy as np

from distlog.profiling.sampler import RankSampler
from distlog.schema.config import ConfigValue
from distlog.schema.entries import RankInfo, Step
from distlog.schema.merging import FOLDING_NOTE, size_of_histograms
from distlog.schema.messages import (
    EXTRA_REPORT_SECONDS,
    AllReduceRequest,
    ExceptionInfo,
    RankReport,
    Request,
    TrainingStatus,
)
from distlog.schema.totals import Totals, merge_totals
from distlog.schema.values import Histogram
from distlog.utils import codec, threads
from distlog.utils.text import warn
from distlog.utils.threads import Completion, Deadline, start_thread, waits_for_other_ranks
from distlog.worker.media_queue import MediaQueue
from distlog.worker.step_queue import EndedStep, StepQueue

TICK_SECONDS = 0.5
RELAXED_TICK_SECONDS = TICK_SECONDS + EXTRA_REPORT_SECONDS  # between reports that can wait
MAX_HISTOGRAM_BYTES = 1 << 29  # of one step, as `size_of_histograms` estimates them
# Limits for one report. They bound the time for which rank 0 works on it.
_MAX_STEP_BYTES, _MAX_LINES = 1 << 20, 256
_MAX_QUEUED_LOG_MESSAGES = 10_000
_LINE_BYTES = 150  # the memory of a queued line, apart from its text
_RETRY_SECONDS = 0.02  # how soon to try again while the channel is behind
_MIN_STALL_SECONDS = 1.0  # `close(timeout=0)` must still let this thread send its last report
Item = TypeVar("Item")


class Channel(Protocol):
    """Carries reports to the collector: a `LocalChannel` on rank 0, and a `RemoteChannel` elsewhere."""

    @property
    def dir(self) -> Path:
        """The run folder that rank 0 has chosen. Other ranks wait for the handshake that carries it."""

    @property
    def is_behind(self) -> bool:
        """Whether the queue of reports is over its bounds, so that the reporter should hold back."""

    @property
    def is_sending_media(self) -> bool:
        """Whether rank 0 may yet ask for the contents of earlier reports, so that more media should wait."""

    @property
    def media_progress(self) -> int:
        """A number that changes while rank 0 fetches contents, from any rank."""

    @property
    def may_skip_tick(self) -> bool:
        """Whether rank 0 can do with a report every RELAXED_TICK_SECONDS."""

    @property
    def may_sample_sparsely(self) -> bool:
        """Whether the reports are relaxed, and rank 0 does not count this rank among its suspects."""

    @property
    def tick_offset(self) -> float:
        """How many seconds after the wall clock's ticks this rank should report."""

    def post(self, report: RankReport) -> bool:
        """Queue a report without waiting. Returns False if rank 0 is gone."""

    def expect_result(self, request_id: int) -> None:
        """Prepare to receive the result of this request, which the next report will contain."""

    def wait_for_result(self, deadline: Deadline) -> bytes:
        """Wait for the encoded result of the request given to `expect`. Returns b"" after the deadline."""

    def flush(self, deadline: Deadline) -> bool:
        """Wait until the queued reports have been delivered. Returns False after the deadline."""

    def close(self, timeout: float, *, failing: bool) -> bool:
        """Deliver all reports and disconnect. Returns False if any report is lost.

        A rank that is `failing` gives up sooner.
        """


class _Command(NamedTuple):
    """Asks the reporter's thread to post all that is queued, and then to set `done`."""

    done: Completion
    request: Request | None = None
    closing: bool = False
    failure: ExceptionInfo | None = None


class _Ticks:
    """Tells when reports are due.

    Ticks follow the wall clock, so all ranks report together. A leader (a rank that forwards other ranks'
    reports) can then merge their steps, and the reporter interrupts training in the same step on each rank.
    """

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._current = self._reported = -1.0  # the numbers of ticks

    @property
    def is_new(self) -> bool:
        """Whether the current tick has had no report yet."""
        return self._current != self._reported

    @property
    def may_skip(self) -> bool:
        """Whether the current tick lies between two relaxed reports, of which the first was sent."""
        is_between = self._current * TICK_SECONDS % RELAXED_TICK_SECONDS != 0
        return is_between and self._current == self._reported + 1 and self._channel.may_skip_tick

    def update(self) -> None:
        self._current = self._clock() // TICK_SECONDS

    def mark_reported(self) -> None:
        self._reported = self._current

    def seconds_to_next(self) -> float:
        return TICK_SECONDS - self._clock() % TICK_SECONDS

    def _clock(self) -> float:
        return time.time() - self._channel.tick_offset


class Reporter:
    """Sends a report every tick or two. It makes no CUDA call: released steps are already on the host.

    Only its own thread builds reports. Other threads send it commands, so that they can keep their time
    limits, and an interrupt cannot lose a report that is half built.
    """

    def __init__(
        self, info: RankInfo, steps: StepQueue, media: MediaQueue, channel: Channel, sampler: RankSampler
    ) -> None:
        self.info = info
        self.status = TrainingStatus(steps.open.step, "other", 0)  # as of the latest report
        self._steps = steps
        self._media = media
        self._channel = channel
        self._sampler = sampler
        sampler.may_be_sparse = lambda: channel.may_sample_sparsely
        self._next_step = steps.open.step
        self._lines: deque[tuple[int, str]] = deque()
        self._added_line_bytes = self._taken_line_bytes = 0  # different threads update them
        self._log_messages: deque[tuple[str, str]] = deque()
        self._config: dict[str, tuple[int, ConfigValue]] = {}
        self._warnings = media.warnings
        self._sent_info: RankInfo | None = None
        self._nonfinite_keys: set[str] = set()
        self._dropped_steps = self._report_count = self._refused_media = 0
        self._commands = SimpleQueue[_Command | None]()  # None only wakes the thread
        self._closed = Completion()
        self._warned_causes: set[str] = set()
        self.thread = start_thread("reporter", self._run)

    def wake_if_backlogged(self) -> None:
        """Wake the thread before its tick if released steps are piling up."""
        if self._steps.released_bytes - self._steps.taken_bytes > 4 * _MAX_STEP_BYTES:
            self._wake()

    def add_line(self, step: int, text: str) -> None:
        if self._added_line_bytes - self._taken_line_bytes > threads.LIMIT_BYTES:
            self.add_warning("lines are printed faster than they can be sent, so some were dropped", "load")
            return
        self._added_line_bytes += _LINE_BYTES + len(text)
        self._lines.append((step, text))
        # Only rank 0's lines are urgent. Rank 0 buffers other ranks' lines to deduplicate them.
        if self.info.rank == 0 or len(self._lines) > _MAX_LINES:
            self._wake()

    def add_warning(self, text: str, topic: str = "calls") -> None:
        """Have rank 0 print `text`, once for all ranks."""
        self._warnings.add(text, topic)

    def add_config(self, step: int, values: dict[str, ConfigValue]) -> None:
        self._config.update({key: (step, value) for key, value in values.items()})

    def add_log_message(self, location: str, text: str) -> bool:
        """Queue a message from `logging`, or return False if the queue is full.

        The caller holds the handler's lock, so taking another lock here could deadlock.
        """
        if has_room := len(self._log_messages) < _MAX_QUEUED_LOG_MESSAGES:
            self._log_messages.append((location, text))
        return has_room

    def send_request(self, request: Request) -> None:
        """Send the request soon, after all released steps."""
        self._channel.expect_result(request.id)
        self._commands.put(_Command(Completion(), request))

    def flush(self, deadline: Deadline) -> bool:
        """Wait until all that is queued has been delivered."""
        has_posted_media = self._wait_for_media(deadline, 0, with_contents=True)
        self._commands.put(command := _Command(Completion()))
        return command.done.wait(deadline) and self._channel.flush(deadline) and has_posted_media

    @waits_for_other_ranks
    def _wait_for_media(self, deadline: Deadline, extension: float, *, with_contents: bool = False) -> bool:
        """Wait until all media on the host is in reports, or has been delivered `with_contents`.

        After any progress, the wait lasts for at least `extension` seconds more.
        """
        media, progress = self._media, None
        while len(media) > len(media.copying) or (with_contents and self._channel.is_sending_media):
            previous, progress = progress, (media.taken_count, self._channel.media_progress)
            if media.is_encoding or progress != previous:
                deadline = Deadline(max(deadline.left, extension))
                media.wait_count += 1
            if not deadline.left:
                return False
            if media.has_encoded and not self._channel.is_sending_media:
                self._wake()
            time.sleep(0.005)
        return True

    def close(self, timeout: float, failure: ExceptionInfo | None, *, failing: bool) -> None:
        stall_seconds = max(timeout, _MIN_STALL_SECONDS)
        if not self._closed.wait(Deadline(0)):  # otherwise an interrupt has cut an earlier call short
            self._wait_for_media(Deadline(stall_seconds), 0 if failing else stall_seconds)
        self._commands.put(_Command(self._closed, closing=True, failure=failure))
        self._closed.wait_while_progressing(lambda: self._report_count, stall_seconds)
        if not self._channel.close(timeout, failing=failing):
            self._warn_once(
                "did not get all of its values to rank 0, which has closed, died or never called init"
            )
        if self._dropped_steps:
            self._warn_once("cannot reach rank 0, so its values are being dropped")
            warn(f"rank {self.info.rank} dropped {self._dropped_steps:,} steps in total")
        self.thread.join(_MIN_STALL_SECONDS)

    def _wake(self) -> None:
        if self._commands.empty():
            self._commands.put(None)

    def _run(self) -> None:
        ticks, commands = _Ticks(self._channel), list[_Command]()
        while True:
            ticks.update()
            if ticks.may_skip and not commands and self._can_wait():
                commands += self._take_commands(ticks.seconds_to_next())
                continue
            is_urgent = any(command.request or command.closing for command in commands)
            try:
                is_done = self._send(commands, is_urgent=is_urgent, on_tick=ticks.is_new)
            except Exception as error:  # noqa: BLE001 - heartbeats must continue after a bad report
                is_done = True
                self._warn_once(
                    f"could not build a report, so some values may be missing: {error!r}", "report"
                )
            if is_done:
                for command in commands:
                    command.done.set()
                if any(command.closing for command in commands):
                    return
                ticks.mark_reported()
                commands = []
            if self._dropped_steps:
                self._warn_once("cannot reach rank 0, so its values are being dropped; training continues")
            if not is_done:
                time.sleep(_RETRY_SECONDS)
            commands += self._take_commands(ticks.seconds_to_next() if is_done else 0)

    def _can_wait(self) -> bool:
        """Whether training is running, and nothing but a few steps is queued."""
        is_backlogged = self._steps.released_bytes - self._steps.taken_bytes > _MAX_STEP_BYTES
        has_others = self._lines or self._log_messages or self._config or self._warnings or len(self._media)
        return not (is_backlogged or has_others or self.status.stall)

    def _take_commands(self, timeout: float) -> list[_Command]:
        """Wait until another thread wakes this one, or for `timeout` seconds, and return its commands."""
        commands = list[_Command]()
        with contextlib.suppress(Empty):
            while True:
                commands += filter(None, [self._commands.get(timeout=timeout)])
                timeout = 0
        return commands

    def _send(self, commands: list[_Command], *, is_urgent: bool, on_tick: bool) -> bool:
        """Post all that is queued, in one report or several. Return False if the channel is behind."""
        released_bytes = self._steps.released_bytes  # later steps are left for the next tick
        while True:
            if self._channel.is_behind and not is_urgent:
                return False
            report = self._build_report()
            is_full = _MAX_LINES in (len(report.lines), len(report.log_messages))
            if (self._steps.taken_bytes >= released_bytes or not report.steps) and not is_full:
                break
            self._post(report)
        for command in commands:
            report.closing, report.failure = (
                report.closing or command.closing,
                report.failure or command.failure,
            )
            if isinstance(command.request, AllReduceRequest):
                report.all_reduce, report.join = command.request, None
            elif command.request:
                report.all_reduce, report.join = None, command.request
        try:
            self._add_media(report)
            if report.closing:
                self._sampler.close()
            if on_tick or report.closing:
                report.stack_samples = _encode_if_any(self._sampler.stacks.take())
                report.system_metrics = _encode_if_any(self._sampler.system_metrics())
                report.samples = self._sampler.samples(self.info.rank, self._next_step, final=report.closing)
        finally:
            self._post(report)  # its steps must not be lost with the samples
        return True

    def _build_report(self) -> RankReport:
        ended = list(self._steps.take(_MAX_STEP_BYTES))
        results = [step.meters.accumulate() for step in ended]
        steps = []
        for one, result, totals in zip(ended, results, merge_totals(r.totals for r in results), strict=True):
            for text in result.internal_warnings:
                self.add_warning(text, "values")
            if result.histograms and size_of_histograms(result.histograms) > MAX_HISTOGRAM_BYTES:
                text = "the histograms of a step were dropped: log fewer histograms in one step"
                self.add_warning(text, "load")
                result.histograms.clear()
            if one.first_step < one.step:
                self.add_warning(
                    f"steps end faster than they can be sent and written, {FOLDING_NOTE}", "load"
                )
            steps.append(_step_entry(one, totals, result.histograms, self.info.rank))
            self._next_step = max(self._next_step, one.step + 1)
        if steps:  # read only after a step, so that a reading covers all of a long step
            steps[-1].gauges.update({name: [value] for name, value in self._sampler.tcp.read().items()})
        lines = _take_oldest(self._lines)
        self._taken_line_bytes += sum(_LINE_BYTES + len(text) for _, text in lines)
        self.status = self._sampler.status()
        return RankReport(
            next_step=self._next_step,
            info=None if self.info == self._sent_info else self.info,
            steps=steps,
            lines=lines,
            log_messages=_take_oldest(self._log_messages),
            config={key: self._config.pop(key) for key in list(self._config)},
            status=self.status,
            internal_warnings=self._warnings.take(),
            nonfinite=self._newly_nonfinite(steps),
        )

    def _add_media(self, report: RankReport) -> None:
        media = self._media
        if report.closing or not self._channel.is_sending_media:
            report.media = media.take(everything=report.closing)
        refused = media.refused_count + (len(media) if report.closing else 0)
        report.refused_media, self._refused_media = refused - self._refused_media, refused
        report.internal_warnings += self._warnings.take()  # those of the items that were just encoded

    def _newly_nonfinite(self, steps: list[Step]) -> list[tuple[int, str, str]]:
        """Return `(step, key, description)` for each key that has just become NaN or infinite.

        Each rank checks its own values, because after merging, rank 0 cannot tell which rank caused it.
        """
        all_finite = np.isfinite(np.frombuffer(b"".join(s.totals.arrays.values for s in steps), "<f8")).all()
        new = []
        for step in steps:
            found = {key: "partly NaN or infinite" for key, one in step.histograms.items() if one.nonfinite}
            if not all_finite:
                names = step.totals.layout.names
                values = np.broadcast_to(np.frombuffer(step.totals.arrays.values, "<f8"), len(names))
                keys = ((names[i], i) for i in np.flatnonzero(~np.isfinite(values)).tolist())
                found |= {key: str(values[i]) for key, i in keys if key not in self._nonfinite_keys}
            new += [(step.step, key, text) for key, text in found.items() if key not in self._nonfinite_keys]
            self._nonfinite_keys.update(found)
        return new

    def _post(self, report: RankReport) -> None:
        self._report_count += 1
        report.media_backlog, report.is_encoding = self._media.first_step, self._media.is_encoding
        if self._channel.post(report):
            self._sent_info = report.info or self._sent_info
        else:
            self._dropped_steps += sum(step.step - step.first_step + 1 for step in report.steps)

    def _warn_once(self, problem: str, cause: str = "rank 0") -> None:
        if cause not in self._warned_causes:
            self._warned_causes.add(cause)
            warn(f"rank {self.info.rank} {problem}")


def _step_entry(ended: EndedStep, totals: Totals, histograms: dict[str, Histogram], rank: int) -> Step:
    times, is_folded = ended.times, ended.first_step < ended.step
    tokens = None if is_folded else totals.get("tokens")  # a gauge describes the last step alone
    measured = {"gc": round(ended.gc_seconds, 5), "tokens": tokens.result if tokens else 0, **times.gauges}
    return Step(
        ended.step,
        ended.wall_time,
        [rank],
        totals,
        histograms,
        times=_microseconds(times.seconds),
        gauges={name: [value] for name, value in measured.items() if 0 < value < math.inf},
        host_times=_microseconds(times.host_seconds),
        folded_from=ended.first_step if is_folded else None,
    )


def _microseconds(by_phase: dict[str, float]) -> dict[str, list[int]]:
    return {phase: [max(1, round(seconds * 1e6))] for phase, seconds in by_phase.items()}


def _take_oldest(queue: deque[Item]) -> list[Item]:
    return [queue.popleft() for _ in range(min(len(queue), _MAX_LINES))]


def _encode_if_any(value: object) -> bytes:
    return codec.encode(value) if value else b""
