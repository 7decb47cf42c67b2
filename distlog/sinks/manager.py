"""Dispatches entries to the sinks. Each sink has its own thread, so a slow or broken one affects no other."""

import time
from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import accumulate, groupby
from typing import Any

from distlog.schema.entries import Entry, Histograms, InternalWarning, Line, Points, Scalars, SinkEntry, Step
from distlog.schema.media import PART_BYTES, Media, MediaPart
from distlog.schema.merging import FOLDING_NOTE, fold_to_size, is_foldable, size_of
from distlog.schema.totals import results_of
from distlog.sinks import Sink
from distlog.utils import codec, threads
from distlog.utils.files import FolderTakenError
from distlog.utils.redaction import mask_secret_urls
from distlog.utils.text import one_line, warn
from distlog.utils.threads import Deadline, WorkQueue, start_thread

_DISK_BATCH_BYTES, _BATCH_BYTES = 4 << 20, 1 << 19
MAX_MEDIA_BYTES = 320 << 20  # above the burst that a job may log; all sinks share the same contents
_RETRY_SECONDS = 0.3
_UNRESPONSIVE_SECONDS = 10.0
_Point = Points | Histograms
_Media = Media | MediaPart
_IMMUTABLE = frozenset({Step, Points, Media, MediaPart})  # a sink needs no copy of these
_decode = codec.decoder(list[Entry])


class SinkWorker:
    """Calls one sink from a background thread, with the batches of entries that have been queued for it.

    Media has a queue of its own, so that it neither fills the queue of other entries nor stands before them.
    """

    def __init__(
        self, name: str, sink: Sink, warn_once: Callable[[str, object], None], every: int, *, on_disk: bool
    ) -> None:
        self.name = name
        self.queue = WorkQueue[Entry](size_of)
        self._media = WorkQueue[_Media](lambda entry: PART_BYTES + len(entry.content))
        self._media.changed = self.queue.changed  # one thread waits for both queues
        self._sink = sink
        self._every = every
        self.on_disk = on_disk
        self._shared_types = _IMMUTABLE | {Scalars} if on_disk else _IMMUTABLE
        self.max_values: int | None = None  # in one batch, unless a single entry has more
        self._warn_once = warn_once
        self._dropped = self._failed = 0  # two counters, because different threads update them
        self._size_after_folding = 0
        self._last_folded_steps: dict[type, int] = {}  # for each type of point
        self._call_started: float | None = None
        self.is_closing = False
        self.close_deadline = Deadline(0)  # until then, a `close` that fails on the disk is repeated
        self.thread = start_thread(f"sink-{name}", self._run)

    @property
    def lost(self) -> int:
        """The number of entries that this sink will never write."""
        return self._dropped + self._failed

    def put(self, entries: list[Entry]) -> None:
        """Queue entries. If the queue is full, fold its steps, and drop only what cannot be folded."""
        queue, started, limit = self.queue, self._call_started, threads.LIMIT_BYTES
        # A late point would take its key's steps backwards if a folded point has already passed it.
        if last := self._last_folded_steps:
            in_order = [e for e in entries if not isinstance(e, _Point) or e.step > last.get(type(e), -1)]
            self._dropped, entries = self._dropped + len(entries) - len(in_order), in_order
        # If other entries fill the queue, folding cannot empty it, so do not try again at once.
        if queue.size > max(limit, self._size_after_folding + limit // 4) and any(map(is_foldable, entries)):
            self._fold(limit // 2)
        if queue.size > limit and len(kept := list(filter(is_foldable, entries))) < len(entries):
            self._dropped, entries = self._dropped + len(entries) - len(kept), kept
            self._warn("cannot keep up, so entries other than logged values are being dropped", "full")
        if not queue.put(entries):
            self._dropped += len(entries)
        elif started is not None and time.monotonic() - started > _UNRESPONSIVE_SECONDS:
            self._warn("is not responding", "stuck")

    def put_media(self, entries: list[_Media]) -> None:
        if self._media.size > MAX_MEDIA_BYTES:
            self._warn("cannot keep up, so media is being dropped", "media")
        elif self._media.put(entries):
            return
        self._dropped += len(entries)

    def wait_handled(self, deadline: Deadline, timeout: float = 0) -> bool:
        """As `WorkQueue.wait_handled`, for both queues."""
        if self._media and not self._media.wait_handled(deadline, timeout):
            return False
        return self.queue.wait_handled(deadline, timeout)

    def abandon(self) -> None:
        """Stop waiting for the sink, and count the queued entries as lost."""
        if (self.queue or self._media) and not self.queue.ended:
            self._dropped += len(self.queue) + len(self._media)
            if self._call_started is not None:  # otherwise its writes fail, which has been reported
                self._warn("is not responding, so the run's last entries were not written to it", "stuck")
        self.end()

    def end(self) -> None:
        self.queue.end()
        self._media.end()

    def _fold(self, max_bytes: int) -> None:
        def fold(entries: list[Entry]) -> list[Entry]:
            folded = fold_to_size(entries, max_bytes, self._every)
            if len(folded) < len(entries):
                # Histograms do not wait for the end of a window of `every` steps, so they can be ahead.
                self._last_folded_steps |= {type(e): e.step for e in folded if isinstance(e, _Point)}
            return folded

        with self.queue.changed:
            count = len(self.queue)
            self.queue.rewrite(fold)
            self._size_after_folding, has_folded = self.queue.size, len(self.queue) < count
        if has_folded:
            self._warn_once(f"{self.name} cannot keep up, {FOLDING_NOTE}", ("folded", self.name))

    def _run(self) -> None:
        queue = self.queue
        while True:
            with queue.changed:
                queue.changed.wait_for(lambda: queue or self._media or queue.ended)
                has_media = bool(self._media)  # if so, the `Start` was queued too, and is written first
            if queue.ended:
                break
            if entries := self._take_batch():
                if not self._handle(entries):
                    continue
                queue.done()
                self._size_after_folding = min(self._size_after_folding, queue.size)
                if queue.is_behind and queue.size > 2 * self._size_after_folding:
                    self._fold(threads.SMALL_BYTES)
            if has_media and not queue.ended:
                media = self._media.take(_BATCH_BYTES if self.on_disk else 0)  # each upload may be slow
                if self._handle([*media]):
                    self._media.done()
        while isinstance(error := self._call(self._sink.close, is_close=True), OSError) and self.on_disk:
            if isinstance(error, FolderTakenError) or self.close_deadline.left < 2 * _RETRY_SECONDS:
                break
            time.sleep(_RETRY_SECONDS)

    def _take_batch(self) -> list[Entry]:
        entries = self.queue.take(_DISK_BATCH_BYTES if self.on_disk else _BATCH_BYTES)
        if self.max_values is None:
            return entries
        counts = (len(e.totals if isinstance(e, Points) else getattr(e, "values", ())) for e in entries)
        fitting = entries[: bisect_right([*accumulate(counts)], self.max_values)]
        return self.queue.take(sum(map(size_of, fitting)))

    def _handle(self, entries: list[Entry]) -> bool:
        """Write a batch. Return False, after a pause, if it must be written again."""
        error = self._call(self._write, entries)
        if self.on_disk and isinstance(error, OSError):
            if self.is_closing and isinstance(error, FolderTakenError):
                self.abandon()  # waiting would not bring the folder back
            with self.queue.changed:
                self.queue.changed.wait_for(lambda: self.queue.ended, _RETRY_SECONDS)
            return False
        self._failed += len(entries) if error else 0
        return True

    def _write(self, entries: list[Entry]) -> None:
        """Give the sink its own copy of the entries. distlog's own sinks share the arrays and the curves."""
        shared = self._shared_types
        if others := [entry for entry in entries if type(entry) not in shared]:
            # Encoding also escapes text that is not valid UTF-8.
            copies = iter(_decode(mask_secret_urls(codec.encode(others))))
            entries = [entry if type(entry) in shared else next(copies) for entry in entries]
        if not self.on_disk and (points := [entry.totals for entry in entries if isinstance(entry, Points)]):
            results = iter(results_of(points))
            entries = [
                Scalars(entry.step, entry.wall_time, next(results)) if isinstance(entry, Points) else entry
                for entry in entries
            ]
        self._sink.write(entries)

    def _call(self, method: Callable[..., None], *arguments: object, is_close: bool = False) -> object:
        """Call a method of the sink, and return its exception instead of raising it."""
        self._call_started = time.monotonic()
        try:
            method(*arguments)
        except (Exception, SystemExit) as error:  # noqa: BLE001 - a user's sink may raise anything
            problem = f"cannot be {'closed' if is_close else 'written'} ({type(error).__name__}: {error})"
            self._warn(problem, type(error), getattr(error, "errno", None), is_close and not self.on_disk)
            return error
        finally:
            self._call_started = None
        return None

    def _warn(self, problem: str, *cause: object) -> None:
        # One fault of the disk affects several sinks, so they share its warning.
        subject = "disk" if self.on_disk else id(self)
        outlook = "" if self.is_closing else "; training continues"
        self._warn_once(f"{self.name} {problem}{outlook}", (subject, *map(str, cause)))


class SinkManager:
    """Gives each entry to the sinks that accept its type. `put` never waits for a sink."""

    def __init__(self, every: int = 1) -> None:
        self._every = every
        self._warned_causes: set[object] = set()
        self._workers: dict[Any, list[SinkWorker]] = {}  # by the types of entry that they accept
        self._warnings = self.add("the warnings", _WarningSink(), kinds=InternalWarning)

    def add(self, name: str, sink: Sink, *, kinds: Any = SinkEntry, on_disk: bool = False) -> SinkWorker:
        """Add a sink that receives the entries whose types are in `kinds`. `name` is used in warnings.

        An `on_disk` sink must write all of a batch or none of it, because the batch is retried after an
        OSError. It gets `Points` as they are, and any other sink gets them as `Scalars`.
        """
        worker = SinkWorker(name, sink, self.warn_once, self._every, on_disk=on_disk)
        # Replace the dict, because other threads may be iterating over it.
        self._workers = {**self._workers, kinds: [*self._workers.get(kinds, ()), worker]}
        return worker

    def put(self, entries: Sequence[Entry]) -> None:
        types = {*map(type, entries)}
        for kinds, workers in self._workers.items():
            # Testing each entry against a union would take a microsecond.
            if accepted := {one for one in types if issubclass(one, kinds)}:
                batch = [entry for entry in entries if type(entry) in accepted]
                for worker in workers:
                    worker.put(batch)

    def put_media(self, entries: Sequence[_Media]) -> None:
        for kinds, workers in self._workers.items():
            if batch := [entry for entry in entries if isinstance(entry, kinds)]:
                for worker in workers:
                    worker.put_media(batch)

    def warn_once(self, text: str, cause: object) -> None:
        """Warn about a problem in distlog itself, once per cause, through `logging` and in the run record."""
        if cause not in self._warned_causes:
            self._warned_causes.add(cause)
            self.put([InternalWarning(time.time(), one_line(text))])

    def flush(self, deadline: Deadline) -> bool:
        """Wait for every sink to write its queued entries, even if one fails. Return whether all did."""
        flushed = [worker.wait_handled(deadline) for worker in self._all_workers()]
        return all(flushed)

    def close(self, timeout: float) -> None:
        """Let each sink write its queued entries, then close it.

        A sink that takes longer than `timeout` seconds for one batch is abandoned.
        """
        workers, deadline = self._all_workers(), Deadline(timeout)
        for worker in workers:
            worker.is_closing = True
        stuck = [worker for worker in workers if not worker.wait_handled(deadline, timeout)]
        for worker in stuck:
            worker.abandon()
        if lost := ", ".join(f"{worker.lost:,} for {worker.name}" for worker in workers if worker.lost):
            self.put([Line(time.time(), f"distlog: entries that could not be written: {lost}")])
        responsive = [worker for worker in workers if worker not in stuck]
        # The files and then the warnings close last, to report another sink's failure to close.
        for _, group in groupby(sorted(responsive, key=self._closing_order), self._closing_order):
            deadline, due = Deadline(timeout), list(group)
            for worker in due:
                worker.queue.wait_handled(deadline)
                worker.close_deadline = deadline
                worker.end()
            for worker in due:
                worker.thread.join(deadline.left)
                if worker.thread.is_alive():
                    self.warn_once(
                        f"{worker.name} did not close within {timeout:g} s", ("close", worker.name)
                    )

    def _closing_order(self, worker: SinkWorker) -> tuple[bool, bool]:
        return worker is self._warnings, worker.on_disk

    def _all_workers(self) -> list[SinkWorker]:
        return [worker for workers in self._workers.values() for worker in workers]


class _WarningSink:
    """Sends internal warnings to Python's `logging`, from a sink's thread since standard error can block."""

    def write(self, entries: Sequence[Entry]) -> None:
        for entry in entries:
            if isinstance(entry, InternalWarning):
                warn(entry.text)

    def close(self) -> None:
        """Do nothing, because the logger belongs to the user's program."""
