"""Rank 0's channel, which passes its reports straight to the collector and opens the run's outputs."""

import os
import sys
import time
from collections.abc import Callable, Mapping
from functools import partial
from queue import SimpleQueue

from msgspec import structs

from distlog.collector.collector import Collector
from distlog.collector.progress import Outcome
from distlog.record import writer
from distlog.record.media import MediaWriter
from distlog.record.writer import RecordWriter
from distlog.schema.entries import (
    Finding,
    Heartbeat,
    Line,
    RankStatus,
    RawEvent,
    Scalars,
    SinkEntry,
    Start,
    StoredEntry,
    TextEntry,
)
from distlog.schema.media import Media, MediaPart
from distlog.schema.merging import size_of
from distlog.schema.messages import RankReport
from distlog.sinks.console import ConsoleSink
from distlog.sinks.manager import SinkManager
from distlog.sinks.resumed_window import missing_points
from distlog.sinks.tensorboard import TensorBoardSink
from distlog.sinks.text import MetaEntry, TextSink, log_lines, meta_lines
from distlog.sinks.tracker_base import MAX_BATCH_VALUES, MediaUploader, RemoteSink
from distlog.sinks.webhook import WebhookSink
from distlog.transport.rendezvous import StoreFinder
from distlog.transport.server import LinkServer
from distlog.transport.tree import Tree
from distlog.utils.text import one_line, warn
from distlog.utils.threads import Completion, Deadline, start_thread, waits_for_other_ranks
from distlog.worker import launch_info, run_info
from distlog.worker.heartbeats import HeartbeatWriter
from distlog.worker.options import Options
from distlog.worker.outcome import read_outcome

# How long `flush` waits for other ranks. Ranks that train together report a step within this time.
_FLUSH_GRACE_SECONDS = 1.5
# The reporter holds its steps back while this many bytes of them wait for the collector's thread.
_MAX_QUEUED_BYTES = 8 << 20
# Once reports are relaxed, rank 0's comes this long after the others', so that one pass writes their steps.
_RELAXED_OFFSET_SECONDS = 0.25
_MAX_UNRECORDED_SECONDS = 1.0  # rank 0 skips no tick while a step this old waits for ranks
_MAX_SUMMARY_SECONDS = 10.0
_MIN_STALL_SECONDS = 5.0  # one pass of the collector can take a second in a wide job


class LocalChannel:
    """A `Channel` that owns the run folder, the sinks, the collector and the server for other ranks.

    Its own thread calls the collector, so the training thread only ever waits for the results.
    """

    is_sending_media, media_progress = False, 0  # the collector gets the contents with the report

    def __init__(
        self,
        options: Options,
        tree: Tree,
        stores: StoreFinder | None,
        open_step: Callable[[], Mapping[str, float]] = dict,
    ) -> None:
        """`open_step` returns rank 0's seconds by phase since its last step ended. Any thread may call it."""
        start = _start_entry(options, tree.size)  # this is slow, so do it before claiming the folder

        def warn_once(text: str, cause: object) -> None:
            self.sinks.warn_once(text, cause)  # the manager starts a thread, so it is created last

        def is_curve(name: str) -> bool:
            return self.collector.is_key(name)

        def earlier_points() -> list[Scalars]:
            self.check_folder()
            try:
                return missing_points(record_file, start.start_step)
            except Exception as error:  # noqa: BLE001 - a damaged attempt must not cost this one its points
                text = f"TensorBoard may lack the last point before step {start.start_step}"
                warn_once(f"{text}, because an earlier attempt cannot be read ({error})", "earlier points")
                return []

        try:
            record_file = writer.create_attempt(options.dir, resume=options.start_step is not None)
            self.dir = record_file.parent.parent
            start = structs.replace(start, dir=one_line(str(self.dir)))
            record = RecordWriter(self.dir, record_file, start, warn_once)
            self.check_folder = check = record.claim.check
            tensorboard = TensorBoardSink(
                self.dir, self.dir / "tensorboard", record_file.stem, check, earlier_points, is_curve
            )
            texts = {"meta.txt": meta_lines, "train.log": log_lines} if options.text_output else {}
            text_sinks = {
                name: TextSink(self.dir, self.dir / name, lines, check) for name, lines in texts.items()
            }
        except OSError as error:
            raise type(error)(f"cannot write the run folder {options.dir}: {error}") from error
        if self.dir != options.dir and options.text_output:
            reason = "holds a run" if options.start_step is None else "is in use by a running job"
            warn(f"{options.dir} already {reason}, so this run is written to {self.dir}")

        self.sinks = sinks = SinkManager(options.every)
        self._record = sinks.add("the run record", record, kinds=StoredEntry, on_disk=True)
        sinks.add("the record's media", MediaWriter(record_file, record.claim), kinds=MediaPart, on_disk=True)
        sinks.add("the TensorBoard file", tensorboard, kinds=SinkEntry | RawEvent, on_disk=True)
        for name, text_sink in text_sinks.items():
            sinks.add(name, text_sink, kinds=MetaEntry if name == "meta.txt" else TextEntry, on_disk=True)
        if options.text_output and options.verbosity != "silent":
            stream = sys.__stderr__ if options.console_to_stderr else None
            console = ConsoleSink(stream, with_stacks=options.verbosity == "verbose")
            kinds = Finding | Line if options.verbosity == "quiet" else TextEntry
            sinks.add("the console", console, kinds=kinds)
        self._webhooks = []
        for sink in options.sinks:
            if type(sink) is WebhookSink:  # dividing every logged value for it would take time from training
                self._webhooks.append(sinks.add("the webhook", sink, kinds=Start | Finding | Heartbeat))
            elif isinstance(sink, RemoteSink):
                worker = sinks.add(f"the sink {type(sink).__name__}", sink, kinds=sink.kinds)
                worker.max_values = MAX_BATCH_VALUES
                uploader = MediaUploader(sink, is_curve)
                sinks.add(f"the media upload of {type(sink).__name__}", uploader, kinds=Media)
            else:
                sinks.add(f"the sink {type(sink).__name__}", sink)

        self._tasks = SimpleQueue[tuple[Callable[[], None], Completion] | None]()
        self._has_stopped = self._has_trained = self._has_ended_account = False
        self._posted_bytes = self._collected_bytes = 0  # different threads update them
        self._heartbeats = HeartbeatWriter(self._record, start.start_step, open_step)
        self.collector = Collector(
            start, tree, sinks, options.hang_after, options.peak_flops, self._heartbeats.write
        )
        self.start, self.record_file = start, record_file
        self._thread = start_thread("collector", self._run)
        self._server = None
        if stores is not None:
            self._server = LinkServer(
                0, tree, stores, lambda: os.fsencode(self.dir), self.collector, self.collector.lock
            )

    @property
    def is_behind(self) -> bool:
        return self._posted_bytes - self._collected_bytes > _MAX_QUEUED_BYTES

    @property
    def may_skip_tick(self) -> bool:
        return self.collector.is_relaxed and self.collector.unrecorded_seconds < _MAX_UNRECORDED_SECONDS

    @property
    def may_sample_sparsely(self) -> bool:
        return self.collector.is_relaxed and 0 not in self.collector.suspects

    @property
    def tick_offset(self) -> float:
        return _RELAXED_OFFSET_SECONDS if self.collector.is_relaxed else 0.0

    def post(self, report: RankReport) -> bool:
        self._posted_bytes += sum(map(size_of, report.steps)) + sum(100 + len(t) for _, t in report.lines)
        self._has_trained |= bool(report.steps)
        self._submit(partial(self._collect, report, self._posted_bytes))
        if report.failure is not None:
            status = RankStatus([0], "raised", location=report.failure.location)
            for webhook in self._webhooks:
                webhook.put([Heartbeat(time.time(), [status])])
        return True

    def expect_result(self, request_id: int) -> None:
        self.collector.expect_result(request_id)

    @waits_for_other_ranks
    def wait_for_result(self, deadline: Deadline) -> bytes:
        return self.collector.wait_for_result(deadline)

    @waits_for_other_ranks
    def flush(self, deadline: Deadline) -> bool:
        grace = Deadline(min(_FLUSH_GRACE_SECONDS, deadline.left / 2))
        collected = self._submit(partial(self.collector.flush, grace)).wait(deadline)
        return collected and self.sinks.flush(deadline)

    @waits_for_other_ranks
    def close(self, timeout: float, *, failing: bool, interrupted: bool = True) -> bool:
        """Without `interrupted`, `failing` only limits the wait for other ranks."""
        self.collector.limit_closing(timeout, failing=failing)
        self._call(self.collector.wait_for_others, timeout)
        if self._server is not None:
            self._server.close()
        self._call(self.collector.finish, timeout)
        self._end_account(timeout, failing=failing and interrupted)
        self._tasks.put(None)
        self._thread.join(1)  # it may still be reading the outcome from a slow disk
        self.sinks.close(timeout)
        return True

    def put_last_heartbeat(self, *, interrupted: bool) -> None:
        """Tell the record, the webhooks and the trackers how the run ends."""
        self.sinks.put([self._heartbeats.last_heartbeat(interrupted=interrupted)])

    def _submit(self, task: Callable[[], None]) -> Completion:
        self._tasks.put((task, done := Completion()))
        if self._has_stopped:  # another call of `close` has finished, such as one from a signal handler
            done.set()
        return done

    def _call(self, task: Callable[[], None], timeout: float) -> None:
        self._submit(task).wait_while_progressing(
            lambda: self.collector.advance_count, max(timeout, _MIN_STALL_SECONDS)
        )

    def _run(self) -> None:
        for task, done in iter(self._tasks.get, None):
            try:
                task()
            except Exception as error:  # noqa: BLE001 - later reports must still be collected
                self.sinks.warn_once(
                    f"the collector failed, so some values are missing: {error!r}", "collector"
                )
            done.set()
        self._has_stopped = True
        while not self._tasks.empty():
            if late := self._tasks.get():
                late[1].set()

    def _collect(self, report: RankReport, posted_bytes: int) -> None:
        try:
            self.collector.post(report)
        finally:
            self._collected_bytes = posted_bytes

    def _end_account(self, timeout: float, *, failing: bool) -> None:
        """Store when and how the attempt ended, and write the closing summary."""
        if self._has_ended_account:  # `close` is called again after an interrupt, or from a signal handler
            return
        self._has_ended_account = True
        if self._has_trained:
            launch_info.note_end_of_training()
        self.put_last_heartbeat(interrupted=failing)
        self.sinks.put(self.collector.summary.lines(partial(self._read_outcome, timeout)))

    def _read_outcome(self, timeout: float) -> Outcome | None:
        """The collector's thread reads, as a disk can block, and Python 3.12 starts no thread at exit."""
        deadline, results = Deadline(min(timeout, _MAX_SUMMARY_SECONDS)), list[Outcome | None]()
        if self._record.queue.wait_handled(deadline):
            self._submit(lambda: results.append(read_outcome(self.dir))).wait(deadline)
        return results[0] if results else None


def _start_entry(options: Options, world_size: int) -> Start:
    return Start(
        wall_time=time.time(),
        dir="",
        world_size=world_size,
        start_step=options.start_step or 0,
        every=options.every,
        total_steps=options.total_steps,
        config=options.config,
        setup=run_info.describe_setup(),
        environment=run_info.allowed_environment(),
        launch=structs.replace(launch_info.describe_launch(options.dir), loaded_steps=options.loaded_steps),
    )
