"""Takes in every rank's reports, and puts out entries."""

import math
import threading
import time
from collections.abc import Callable, Sequence

from distlog.collector.assembler import Assembler, Pending
from distlog.collector.kinds import Kinds
from distlog.collector.lines import LineMerger
from distlog.collector.losses import Losses
from distlog.collector.monitor import Monitor
from distlog.collector.outputs import Outputs
from distlog.collector.progress import ProgressMeter
from distlog.collector.queries import Queries
from distlog.collector.roster import Roster
from distlog.collector.series import Series
from distlog.collector.summary import Summary
from distlog.collector.watchdog import Watchdog
from distlog.collector.witness import Witness
from distlog.record import codec
from distlog.record.entries import Entry, Finding, Start, merge_steps
from distlog.record.messages import Report
from distlog.record.text import name_ranks
from distlog.transport.threads import Deadline

_MAX_QUIET_SECONDS = 30.0
_decode = codec.decoder(Report)


class Collector:
    """Has no thread and never touches the disk. The links call it, and rank 0's own reports are its clock."""

    def __init__(
        self, start: Start, outputs: Outputs, hang_after: float | None, heartbeat: Callable[[Roster], None]
    ) -> None:
        self._heartbeat = heartbeat
        self._start = start
        self._outputs = outputs
        self._changed = threading.Condition()
        self._roster = Roster(start.world_size)
        self._kinds = Kinds(outputs.complain)
        self._assembler = Assembler()
        self._queries = Queries(self._roster)
        self._lines = LineMerger()
        self._series = Series(start.every, self._kinds)
        self._progress = ProgressMeter(start)
        self._monitor = Monitor(self._roster)
        self._witness = Witness(self._roster)
        self._summary = Summary()
        self._watchdog = Watchdog(self._roster, start, hang_after)
        self._losses = Losses(self._roster, start.start_step, hang_after)
        self._entries: list[Entry] = [start]
        self._shown_below = start.start_step

    @property
    def training_began(self) -> bool:
        return self._roster.training_began

    def serve(self, rank: int, message: bytes, hold: float) -> bytes:
        """Take a report, if there is one, and return the answer to that rank's query, if there is one."""
        with self._changed:
            if message:
                try:
                    self._receive(rank, _decode(message), len(message))
                except Exception as error:  # noqa: BLE001 - one bad report must end neither link nor training
                    self._outputs.complain(
                        f"a report from rank {rank} was dropped: {error}", f"report of {rank}"
                    )
                self._changed.notify_all()
            self._changed.wait_for(lambda: rank in self._queries.answers, hold)
            answer = self._queries.answers.pop(rank, None) if hold else None
        return codec.encode(answer) if answer else b""

    def disconnected(self, rank: int) -> None:
        with self._changed:
            if lost := list(self._losses.disconnected(rank)):
                self._put(lost)  # first, since the launcher is about to end this rank too
                self._advance()
                self._changed.notify_all()

    def flush(self, grace: Deadline) -> None:
        """Put out rank 0's finished steps, whole if the other ranks finish them within `grace`."""
        with self._changed:
            finished = self._roster.members[0].next_step
            self._changed.wait_for(lambda: self._complete_below() >= finished, grace.left)
            for step, pending in self._assembler.pending.items():
                if step < finished:
                    self._entries += pending.unrecorded()
            self._advance()

    def wait_for_others(self, patience: float, *, failing: bool) -> None:
        """Go on collecting until all have closed, or none has done anything for `patience` seconds.

        A failing rank 0 waits no longer than that in any case, as the launcher cannot react until it exits.
        """
        roster, began = self._roster, time.monotonic()
        with self._changed:
            while True:
                limit = patience if failing else max(patience, self._time_for_a_step())
                quiet = time.monotonic() - (began if failing else max(began, roster.last_progress))
                if not (roster.running and quiet < limit) and (failing or not roster.expects_more):
                    return
                self._advance()
                self._changed.wait(0.1)

    def finish(self) -> None:
        with self._changed:
            if running := self._roster.running:
                text = f"{name_ranks(running)} had not closed when rank 0 did, and may have logged more"
                self._outputs.complain(text, "still running")
            self._advance(final=True)
            self._outputs.put(self._summary.lines())

    def _complete_below(self) -> float:
        return self._roster.complete_below(self._assembler.released)

    def _time_for_a_step(self) -> float:
        """A rank that has steps left may show nothing between two of them. One that waits has none."""
        halts = [self._roster.members[rank].status.halt for rank in self._roster.running]
        if all(halt and halt.waiting for halt in halts):
            return 0
        return min(2 * self._watchdog.usual_step, _MAX_QUIET_SECONDS)

    def _receive(self, rank: int, report: Report, size: int) -> None:
        report.check(rank)
        self._roster.note(rank, report)
        self._witness.note(rank, report)
        for step in report.steps:
            self._kinds.separate(rank, step.totals)
            self._kinds.separate(rank, step.histograms)
            self._assembler.add(step, size // len(report.steps))
        for step_number, text in report.lines:
            self._lines.add(rank, step_number, text)
        for sample in report.samples:
            self._entries += [sample, *self._series.add_sample(sample)]
            self._monitor.add_sample(sample)
        for text in report.troubles:
            self._outputs.complain(f"on rank {rank}, {text}", text)
        if report.query is not None:
            self._kinds.separate(rank, report.query.totals)
            self._queries.add(rank, report.query)
        if report.failure is not None:
            self._entries += self._losses.raised(rank, report.failure)
        if rank == 0 or report.failure is not None:
            self._advance()

    def _advance(self, *, final: bool = False) -> None:
        roster = self._roster
        self._queries.settle()
        if (final or not roster.expects_more) and (absent := roster.absent):
            text = f"nothing has come from {name_ranks(absent)}: does every rank call distlog.init?"
            self._outputs.complain(text, "absent")
        self._entries += roster.new_info(final=final)
        self._entries += self._lines.due(everything=final)
        for pending in self._assembler.release(
            math.inf if final else self._complete_below(), roster.ended_below
        ):
            self._put_out(pending)
        if final:
            self._entries += self._series.finish()
        self._entries += self._progress.due(final=final)
        try:
            self._entries += map(self._witness.explain, self._monitor.slow_ranks(final=final))
        except Exception as error:  # noqa: BLE001 - a verdict must cost neither the points nor `close`
            self._outputs.complain(f"the diagnosis failed: {error!r}", "diagnosis")
        if not final:
            self._entries += [*self._losses.check(), *self._watchdog.check()]
            self._heartbeat(roster)
        entries, self._entries = self._entries, []
        self._put(entries)

    def _put(self, entries: Sequence[Entry]) -> None:
        self._summary.note(entry for entry in entries if isinstance(entry, Finding))
        self._outputs.put(entries)

    def _put_out(self, pending: Pending) -> None:
        unrecorded = pending.unrecorded()
        is_whole = unrecorded and len(unrecorded[0].ranks) == len(pending.parts)
        step = unrecorded[0] if is_whole else merge_steps(pending.parts)
        self._entries += [*unrecorded, *self._monitor.nonfinite(pending.parts)]
        if step.step >= self._shown_below:
            self._shown_below = step.step + 1
            self._entries += self._series.add(step)
            for reader in (self._progress, self._monitor, self._witness, self._watchdog, self._summary):
                reader.add(step)
        else:
            self._entries += self._series.add_late(step)
            self._outputs.complain(
                f"step {step.step} came too late from {name_ranks(step.ranks)} for TensorBoard, whose points "
                "then cover fewer ranks; distlog.read merges them all",
                "late",
            )
