"""The data that a rank has yet to deliver to rank 0: its own reports and, on a leader, its children's."""

import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from msgspec import structs

from distlog.schema.entries import Step
from distlog.schema.merging import size_of
from distlog.schema.messages import RankReport
from distlog.transport.envelopes import Ack, Envelope, RankMessage, merge_envelopes
from distlog.transport.media import Demand, MediaSender
from distlog.utils import codec
from distlog.utils.threads import Deadline, WorkQueue

# As estimates of memory, which exceed the encoded sizes.
_RANK_MESSAGE_BYTES, _BATCH_BYTES = 4 << 20, 16 << 20
# How long a leader waits for its children's reports, or for their polls for an all_reduce result, before it
# sends a batch. All ranks send at the same moments, so it seldom waits this long.
_REPORT_WAIT_SECONDS, _POLL_WAIT_SECONDS = 0.1, 0.01
# Polling for an all_reduce result backs off exponentially, by the wall clock so that all ranks poll together.
_FIRST_POLL_SECONDS, _LAST_POLL_SECONDS = 1 / 128, 1 / 4
# While a leader waits for rank 0, it sends its children empty replies at this interval, so that they do not
# fail over.
_HEARTBEAT_SECONDS = 1.0


class Batch(NamedTuple):
    """An envelope that is ready to send, and the envelopes that it combines, by sending rank."""

    merged: Envelope
    envelopes: dict[int, Envelope]


class _QueuedReport(NamedTuple):
    encoded: bytes  # without the steps
    steps: list[Step]
    next_step: int
    request_id: int | None
    contents: dict[bytes, bytes]  # of its media, by digest; they must not count as a backlog of steps

    def size(self) -> int:
        return len(self.encoded) + sum(map(size_of, self.steps))


class Outbox:
    """Batches the data for rank 0, and distributes rank 0's acknowledgements.

    A rank keeps each report until rank 0 itself acknowledges it, so the loss of a leader loses no report.
    On a leader, the outbox is also the `Receiver` of the children's links.
    """

    training_started = False  # this stops a leader from hosting a store, which only rank 0 may do

    def __init__(self, rank: int) -> None:
        self.queue = WorkQueue(_QueuedReport.size)  # this rank's own reports
        self.job_is_active = self.job_is_relaxed = self.is_suspect = False
        self.media = MediaSender()
        self._rank = rank
        self._changed = self.queue.changed
        self._batching = threading.Lock()
        self._batch: Batch | None = None  # sent, but not yet acknowledged
        self._sequence_number = 0
        self._unacknowledged: list[_QueuedReport] = []  # own reports that were sent
        self._request_id: int | None = None
        self._sent_request_id: int | None = None
        self._result = b""
        self._poll_at, self._poll_seconds = 0.0, _FIRST_POLL_SECONDS
        self._children: set[int] = set()
        self._received: dict[int, tuple[Envelope, int]] = {}  # child -> its envelope, and the size in bytes
        self._acks: dict[int, Ack] = {}
        self._disconnected: list[int] = []

    @property
    def idle(self) -> bool:
        """Whether nothing from the children is left to forward, and no batch is in flight."""
        return not (self._disconnected or self._received or self._batching.locked() or self._batch)

    @property
    def _is_polling(self) -> bool:
        """Rank 0 delays its reply to a poll, so a poll before the request would hold the request up."""
        return self._request_id is not None and self._request_id == self._sent_request_id

    def put(self, report: RankReport) -> bool:
        contents = {part.digest: part.content for part in report.media}
        described = [structs.replace(part, content=b"") for part in report.media]
        encoded = codec.encode(structs.replace(report, steps=[], media=described))
        request = report.all_reduce or report.join
        request_id = request.id if request else None
        with self._changed:
            self.media.queued_count += len(contents)
            return self.queue.put(
                [_QueuedReport(encoded, report.steps, report.next_step, request_id, contents)]
            )

    def expect_result(self, request_id: int) -> None:
        """Poll rank 0 for the result of this request, once the request has been sent."""
        with self._changed:
            self._request_id, self._result, self._poll_seconds = request_id, b"", _FIRST_POLL_SECONDS

    def wait_for_result(self, deadline: Deadline) -> bytes:
        """Return the expected all_reduce result, or b"" if it does not arrive."""
        with self._changed:
            try:
                self._changed.wait_for(lambda: self._request_id is None or self.queue.ended, deadline.left)
            finally:
                self._request_id = None
            return self._result

    def serve(self, rank: int, envelope: Envelope | None) -> Ack | None:
        """Accept a child's envelope, and return rank 0's acknowledgement of it."""
        with self._changed:
            if envelope is not None:
                self._children.add(rank)
                self._received[rank] = envelope, sum(map(size_of, envelope.steps))
                self._changed.notify_all()
            self._changed.wait_for(lambda: rank in self._acks or self.queue.ended, _HEARTBEAT_SECONDS)
            return self._acks.pop(rank, Ack(rank_0_gone=True) if self.queue.ended else None)

    def link_closed(self, rank: int) -> None:
        with self._changed:
            self._children.discard(rank)

    def disconnected(self, rank: int) -> None:
        with self._changed:
            self._children.discard(rank)
            self._disconnected.append(rank)
            self._changed.notify_all()

    def next_batch(self, link_in_use: Callable[[], bool]) -> Batch | None:
        """Wait for data to send, or return None if the caller should close its link.

        Until a batch is acknowledged, the normal link and the failover link both get that same batch.
        """
        with self._changed:
            while not (self._batch or self.queue or self._received or self._disconnected or self.queue.ended):
                polls = self._is_polling or self.media.contents
                if self.media.is_due or (polls and not 0 < self._poll_at - time.time() <= _LAST_POLL_SECONDS):
                    break  # a piece or a poll is due, or the wall clock was set back
                self._changed.wait(self._poll_at - time.time() if polls else None)
        with self._batching:
            if self.queue.ended or not link_in_use():
                return None
            if (batch := self._batch) is None:
                envelopes = self._collect_envelopes()
                batch = self._batch = Batch(merge_envelopes(list(envelopes.values())), envelopes)
            return batch

    def acknowledge(self, batch: Batch, ack: Ack) -> None:
        """Apply rank 0's acknowledgement of a batch, and pass it to the children whose data it covers."""
        with self._changed:
            if ack.rank_0_gone:
                self.queue.end()
            elif batch is self._batch:  # otherwise it was already acknowledged on the other link
                self._batch, self.job_is_active, self.job_is_relaxed = None, ack.active, ack.relaxed
                self.is_suspect = self._rank in ack.suspects
                self._acks |= {rank: ack.for_envelope(envelope) for rank, envelope in batch.envelopes.items()}
                self._acknowledge_own(batch.envelopes[self._rank], self._acks.pop(self._rank))
                self._changed.notify_all()

    def _acknowledge_own(self, envelope: Envelope, ack: Ack) -> None:
        described = []
        if envelope.rank_messages and self._rank not in ack.must_resend:
            self.queue.done()
            described = [report.contents for report in self._unacknowledged]
            self._sequence_number, self._unacknowledged = self._sequence_number + 1, []
        if envelope.media:
            self.media.update(described, ack.media.get(self._rank, Demand()))
        if ack.results and envelope.waiting_requests[self._rank] == self._request_id:
            self._request_id, self._result = None, ack.results[0][0]

    def _collect_envelopes(self) -> dict[int, Envelope]:
        """Wait briefly for all children, and return the envelopes for the next batch, by sending rank."""
        with self._changed:
            has_reports = self.queue or any(envelope.rank_messages for envelope, _ in self._received.values())
            longest_wait = _REPORT_WAIT_SECONDS if has_reports else _POLL_WAIT_SECONDS
            self._changed.wait_for(self._can_send, longest_wait)
            self._poll_at = (time.time() // self._poll_seconds + 1) * self._poll_seconds
            self._poll_seconds = min(2 * self._poll_seconds, _LAST_POLL_SECONDS)
            envelopes, room = dict[int, Envelope](), _BATCH_BYTES
            for rank, (envelope, size) in list(self._received.items()):  # oldest first
                if size <= room or not envelopes:
                    envelopes[rank], room = envelope, room - size
                    del self._received[rank]
            return envelopes | {self._rank: self._own_envelope()}

    def _own_envelope(self) -> Envelope:
        reports = self._unacknowledged = self._unacknowledged or self.queue.take(_RANK_MESSAGE_BYTES)
        encoded, steps = [one.encoded for one in reports], [step for one in reports for step in one.steps]
        next_step = max((one.next_step for one in reports), default=0)
        messages = [RankMessage(self._rank, self._sequence_number, (*encoded,), next_step)] if reports else []
        request_id = self._request_id
        if any(one.request_id == request_id for one in reports):
            self._sent_request_id = request_id
        requests = {self._rank: request_id} if request_id is not None and self._is_polling else {}
        # Rank 0 must not learn that a rank has disconnected before it has that rank's last envelope.
        disconnected = [rank for rank in self._disconnected if rank not in self._received]
        self._disconnected = [rank for rank in self._disconnected if rank in self._received]
        has_media = self.media.contents or any(one.contents for one in reports)
        media = {self._rank: self.media.pieces()} if has_media else {}
        return Envelope(messages, steps, requests, disconnected, media=media)

    def _can_send(self) -> bool:
        """Whether this rank and all its children have something to send, or a disconnection cannot wait."""
        urgent = self._disconnected or any(envelope.disconnected for envelope, _ in self._received.values())
        has_own_data = self.queue or self._is_polling or self.media.contents
        return bool(urgent or self.queue.ended or (has_own_data and self._received.keys() >= self._children))
