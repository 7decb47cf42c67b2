"""One rank's media, from the call until the reporter takes it, and the thread that encodes it."""

import hashlib
import time
from collections import Counter, deque
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue

from msgspec import Struct

from distlog.meters.media.snapshot import Snapshot, TooLargeError, check_size
from distlog.schema.collectives import to_spans
from distlog.schema.media import MAX_ITEM_BYTES, Kind, MediaPart
from distlog.utils.process import World
from distlog.utils.threads import start_thread
from distlog.worker.warning_queue import WarningQueue

MAX_QUEUED_ITEMS, MAX_QUEUED_BYTES = 10_000, 256 << 20
MAX_CALLS_PER_STEP = 100  # for one name; the calls of a table add rows to one item, so they have no limit
_REPORT_BYTES = 32 << 20  # the channel holds the contents of one report
_STOP_SECONDS = 0.5


class _Call(Struct):
    step: int
    wall_time: float
    name: str
    kind: Kind
    number: int
    size: int
    snapshot: Snapshot | None  # None once the encoder is done with it
    part: MediaPart | None = None


class MediaQueue:
    """`add`, `release` and `close` belong to the thread that logs, and `take` to the reporter's thread.

    Media does not wait for the end of its step, so it is stored even if the job is killed in that step.
    """

    def __init__(self, world: World) -> None:
        self.copying: deque[_Call] = deque()  # the calls that the encoder does not have yet
        self.warnings = WarningQueue()  # the reporter adds the rank's other warnings to the same queue
        self.is_encoding = False
        self.taken_count = self.refused_count = 0
        self.wait_count = 0  # rises while `flush` or `close` sees media progress, so that the wait is no hang
        self._ranks = to_spans([world.rank])
        # Rank 0 handles every rank's parts, so each rank of a large job describes fewer at a time.
        self._parts_per_report = min(max(4, 2048 // world.size), 512)
        self._calls: deque[_Call] = deque()  # all that have not been taken
        self._added_bytes = self._taken_bytes = 0  # different threads update them
        self._step, self._numbers = -1, Counter[tuple[str, Kind]]()
        self._to_encode = SimpleQueue[_Call | None]()
        self._thread = start_thread("media", self._run)

    def __len__(self) -> int:
        return len(self._calls)

    @property
    def first_step(self) -> int | None:
        """The step of the oldest call that has not been taken."""
        return self._calls[0].step if self._calls else None

    @property
    def has_encoded(self) -> bool:
        with suppress(IndexError):  # the reporter's thread may take the call at any moment
            return self._calls[0].snapshot is None
        return False

    def add(self, step: int, name: str, kind: Kind, capture: Callable[[], Snapshot | None]) -> None:
        """Queue a call. Bad arguments raise, but a call that is over a limit only gives a warning."""
        if step != self._step or len(self._numbers) > MAX_QUEUED_ITEMS:
            self._step, self._numbers = step, Counter()
        number = self._numbers[name, kind]
        if number >= MAX_CALLS_PER_STEP and kind != "table":
            self._refuse(kind, name, f"it was logged over {MAX_CALLS_PER_STEP} times in one step")
        elif len(self._calls) >= MAX_QUEUED_ITEMS or self._added_bytes - self._taken_bytes > MAX_QUEUED_BYTES:
            limits = f"{MAX_QUEUED_ITEMS:,} items or {MAX_QUEUED_BYTES >> 20} MiB"
            self._refuse(kind, name, f"media is logged faster than it can be sent, and {limits} are waiting")
        else:
            try:
                snapshot = capture()
            except TooLargeError as error:
                self._refuse(kind, name, str(error))
                return
            if snapshot is not None:
                call = _Call(step, time.time(), name, kind, number, snapshot.size, snapshot)
                self._numbers[name, kind] += 1
                self._added_bytes += call.size
                self.copying.append(call)
                self._calls.append(call)

    def release(self) -> None:
        """Give the encoder the calls whose values have reached the host."""
        while self.copying:
            call = self.copying[0]
            if call.snapshot and not all(copy.arrived() for copy in call.snapshot.copies):
                return
            self._to_encode.put(call)
            if self.copying and self.copying[0] is call:  # a signal handler may have released it
                self.copying.popleft()

    def take(self, *, everything: bool) -> list[MediaPart]:
        """Remove the oldest encoded calls: as many as one report should describe, or `everything`."""
        parts, room = list[MediaPart](), _REPORT_BYTES
        while self.has_encoded and (everything or (len(parts) < self._parts_per_report and room > 0)):
            call = self._calls.popleft()
            room -= call.part.size if call.part else 0
            self._taken_bytes += call.size
            self.taken_count += 1
            parts += [call.part] if call.part else []
        return parts

    def close(self) -> None:
        """Stop the encoder. Unfinished copies hold CUDA events, which must be freed on this thread."""
        for call in list(self._calls):
            call.snapshot = None
        self.copying.clear()
        self._to_encode.put(None)
        self._thread.join(_STOP_SECONDS)

    def _run(self) -> None:
        for call in iter(self._to_encode.get, None):
            self.is_encoding = True
            self._encode(call)
            self.is_encoding = not self._to_encode.empty()

    def _encode(self, call: _Call) -> None:
        if (snapshot := call.snapshot) is None:  # the run has closed, or an interrupt repeated the call
            return
        try:
            content = snapshot.encode()
            check_size(len(content), MAX_ITEM_BYTES, "bytes when encoded")
            digest = hashlib.sha256(content).digest()[:16]
            fields = call.step, call.wall_time, call.name, call.kind, self._ranks, call.number
            call.part = MediaPart(*fields, digest, len(content), content)
        except TooLargeError as error:
            self._refuse(call.kind, call.name, str(error))
        except Exception as error:  # noqa: BLE001 - later items must still be encoded
            self._refuse(call.kind, call.name, f"it cannot be encoded ({error!r})")
        call.snapshot = None

    def _refuse(self, kind: Kind, name: str, reason: str) -> None:
        self.refused_count += 1
        lost = "lacks the rows of some calls" if kind == "table" else "was not logged"
        self.warnings.add(f"the {kind} {name!r} {lost}, because {reason}", "media")
