"""Takes in every rank's reports, and puts out entries."""

import contextlib
import math
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence

from distlog.collector.assembler import Assembler
from distlog.collector.intake import Intake
from distlog.collector.kinds import Kinds
from distlog.collector.lines import LineMerger
from distlog.collector.losses import Losses
from distlog.collector.nonfinite import Nonfinite
from distlog.collector.options import Options
from distlog.collector.outputs import Outputs
from distlog.collector.presenter import Presenter
from distlog.collector.queries import Queries
from distlog.collector.roster import Roster
from distlog.collector.warnings import WarningMerger
from distlog.collector.watchdog import Watchdog
from distlog.record import codec
from distlog.record.entries import Entry, Finding, Start, Step, merge_steps
from distlog.record.text import name_ranks
from distlog.transport.bundles import Bundle, Receipt, decode_bundle, decode_report
from distlog.transport.threads import Deadline
from distlog.transport.tree import Tree

_MAX_QUIET_SECONDS = 30.0
# How long a link is kept waiting for an answer. A leader may have a death to report before its own.
_HOLD_SECONDS, _LEADER_HOLD_SECONDS = 0.25, 0.01
_ACTIVE_SECONDS = 1.5


class Collector:
    """Has no thread and never touches the disk. The links call it, and rank 0's own reports are its clock."""

    def __init__(
        self,
        start: Start,
        tree: Tree,
        outputs: Outputs,
        options: Options,
        heartbeat: Callable[[Roster], None],
    ) -> None:
        self._heartbeat = heartbeat
        self._outputs = outputs
        self._changed = threading.Condition()
        self._roster = Roster(tree)
        self._intake = Intake(tree.size)
        self._kinds = Kinds(outputs.complain)
        self._assembler = Assembler()
        self._queries = Queries(self._roster)
        self._lines = LineMerger()
        self._warnings = WarningMerger()
        self._nonfinite = Nonfinite()
        self._watchdog = Watchdog(self._roster, start, options.hang_after)
        self._losses = Losses(self._roster, start.start_step, options.hang_after)
        self._entries: list[Entry] = [start]
        self._presenter = Presenter(
            start, self._roster, self._watchdog, self._kinds.keys, options.peak_flops, outputs.complain
        )
        self._active = self._urgent = False

    @property
    def training_began(self) -> bool:
        return self._roster.training_began

    def post(self, message: bytes) -> None:
        """Take one of rank 0's own reports."""
        with self._changed, self._surviving(0):
            self._receive(0, message)
            self._advance()
            self._changed.notify_all()

    def answer(self, query: int, deadline: Deadline) -> bytes:
        """The answer to rank 0's own query, or nothing."""
        with self._changed:
            answers = self._changed.wait_for(lambda: self._queries.answers({0: query}), deadline.left)
        return answers[0][0] if answers else b""

    def serve(self, rank: int, message: bytes) -> bytes:
        """Take a bundle from a link, and return its receipt."""
        receipt = Receipt()
        with self._changed, self._surviving(rank):
            bundle, refused = self._intake.sort_out(decode_bundle(message))
            self._unpack(bundle, len(message))
            # A rank that is still training must not wait for its receipt.
            if (
                bundle.asking
                and not refused
                and all(parcel.rank in bundle.asking for parcel in bundle.parcels)
            ):
                hold = _LEADER_HOLD_SECONDS if self._roster.tree.children(rank) else _HOLD_SECONDS
                self._changed.wait_for(lambda: self._queries.answers(bundle.asking), hold)
            receipt = Receipt(refused, self._queries.answers(bundle.asking), self._active)
        return codec.encode(receipt)

    def disconnected(self, rank: int) -> None:
        with self._changed:
            self._unpack(Bundle(gone=[rank]), 0)

    def left(self, rank: int) -> None:
        """It has closed, or gone back to its leader."""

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
            self._outputs.put(self._presenter.summary.lines())

    def _complete_below(self) -> float:
        return self._roster.complete_below(self._assembler.released)

    def _time_for_a_step(self) -> float:
        """A rank that has steps left may show nothing between two of them. One that waits has none."""
        halts = (member.status.halt for member in self._roster.members.values() if member.fate is None)
        if all(halt and halt.waiting for halt in halts):
            return 0
        return min(2 * self._watchdog.usual_step, _MAX_QUIET_SECONDS)

    @contextlib.contextmanager
    def _surviving(self, rank: int) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # noqa: BLE001 - one bad report must end neither link nor training
            self._outputs.complain(f"a report from rank {rank} was dropped: {error}", f"report of {rank}")

    def _unpack(self, bundle: Bundle, size: int) -> None:
        for parcel in bundle.parcels:
            for report in parcel.reports:
                size -= len(report)
                with self._surviving(parcel.rank):
                    self._receive(parcel.rank, report)
        self._add_steps(bundle.steps, size)
        if lost := [entry for rank in bundle.gone for entry in self._losses.disconnected(rank)]:
            self._put(lost)  # first, since the launcher is about to end this rank too
            self._urgent = True
        if self._urgent:
            self._advance()
        self._changed.notify_all()

    def _add_steps(self, steps: list[Step], size: int) -> None:
        for step in steps:
            self._roster.begin()
            self._kinds.separate(step.ranks[0], step.totals)
            if step.histograms:
                self._kinds.separate(step.ranks[0], step.histograms)
            self._assembler.add(step, size // len(steps))

    def _receive(self, rank: int, message: bytes) -> None:
        report = decode_report(message)
        report.check(rank)
        self._roster.note(rank, report)
        self._entries += self._losses.heard(rank)
        self._presenter.monitor.witness.note(rank, report)
        self._add_steps(report.steps, len(message))
        for fault in report.nonfinite:
            self._nonfinite.add(rank, *fault)
        for step_number, text in report.lines:
            self._lines.add(rank, step_number, text)
        for place, text in report.warnings:
            self._warnings.add(rank, place, text)
        for sample in report.samples:
            self._entries += [sample, *self._presenter.add_sample(sample)]
        for text in report.troubles:
            self._outputs.complain(f"on rank {rank}, {text}", text)
        if report.query is not None:
            self._kinds.separate(rank, report.query.totals)
            self._queries.add(rank, report.query)
        if report.failure is not None and (said := list(self._losses.raised(rank, report.failure))):
            self._entries += said
            self._urgent = True

    def _advance(self, *, final: bool = False) -> None:
        roster = self._roster
        self._queries.settle()
        if (final or not roster.expects_more) and (absent := roster.absent):
            text = f"nothing has come from {name_ranks(absent)}: does every rank call distlog.init?"
            if len(roster.members) == 1 and not os.environ.get("MASTER_PORT"):
                text += " With no process group, ranks need MASTER_ADDR and MASTER_PORT to find each other."
            self._outputs.complain(text, "absent")
        self._entries += roster.new_info(final=final)
        self._entries += [
            *self._lines.due(everything=final),
            *self._warnings.due(everything=final or self._urgent),
        ]
        released = self._assembler.release(math.inf if final else self._complete_below(), roster.ended_below)
        self._entries += [step for pending in released for step in pending.unrecorded()]
        self._entries += self._presenter.add([merge_steps(pending.parts) for pending in released])
        self._entries += [*self._nonfinite.due(self._assembler.released), *self._presenter.due(final=final)]
        if not final:
            self._entries += self._losses.check()
            self._heartbeat(roster)
        self._entries += [*self._watchdog.check(final=final), *self._losses.crowd.due()]
        self._active = roster.now() - roster.last_progress < max(_ACTIVE_SECONDS, self._time_for_a_step())
        self._urgent = False
        entries, self._entries = self._entries, []
        self._put(entries)

    def _put(self, entries: Sequence[Entry]) -> None:
        self._presenter.summary.note(entry for entry in entries if isinstance(entry, Finding))
        self._outputs.put(entries)
