"""Sends a rank's reports to rank 0 through its leader (see `tree`), or directly if that leader fails."""

import math
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path

from distlog.schema.messages import EXTRA_REPORT_SECONDS, RankReport
from distlog.transport import rendezvous
from distlog.transport.envelopes import EnvelopeEncoder, decode_ack
from distlog.transport.link import CHILD, Link, join_threads
from distlog.transport.outbox import Outbox
from distlog.transport.rendezvous import LinkStore, StoreFinder
from distlog.transport.server import GOODBYE, LinkServer
from distlog.transport.tree import Tree
from distlog.utils.threads import Deadline, start_thread, waits_for_other_ranks

# How much later than the others a rank may call `init` and still be waited for.
JOIN_SECONDS = 10.0
# How long a leader may take to reply, and to connect at the start, before its children fail over to rank 0.
LEADER_TIMEOUT_SECONDS, _LEADER_CONNECT_SECONDS = 3.0, 5.0
_DIR_TIMEOUT = 60.0
# The launcher cannot react until a failing rank exits, so such a rank waits less for its parent and children.
_FAILING_SECONDS = 0.4
_GOODBYE_SECONDS = 0.3


class RemoteChannel:
    """The reporter's `Channel` on every rank but 0. It sends from background threads.

    One thread sends to the parent. If the parent is a leader, a second thread connects straight to rank 0
    for as long as that leader is unresponsive.
    """

    tick_offset = 0.0

    def __init__(self, rank: int, tree: Tree, stores: StoreFinder) -> None:
        self._rank = rank
        self._tree = tree
        self._stores = stores
        self._join_deadline = Deadline(JOIN_SECONDS)
        self._outbox = Outbox(rank)
        self._queue = self._outbox.queue
        self._stop = threading.Event()
        self._links: set[Link] = set()
        self._run_dir = b""  # the parent sends it in the handshake
        self._failover_deadline = Deadline(_LEADER_CONNECT_SECONDS)
        self._wake_failover = threading.Event()
        self._parent_gone = self.has_connected = False
        self._server = None
        if tree.children(rank):
            self._server = LinkServer(rank, tree, stores, lambda: self._run_dir, self._outbox)
        self._threads = [start_thread("sender", self._run_sender)]
        if tree.parent(rank):
            self._threads.append(start_thread("failover", self._run_failover))

    @property
    @waits_for_other_ranks
    def dir(self) -> Path:
        with self._queue.changed:
            self._queue.changed.wait_for(lambda: self._run_dir or self._queue.ended, _DIR_TIMEOUT)
        if not self._run_dir:
            raise TimeoutError("rank 0 has not sent the run folder's path: does it call distlog.init too?")
        return Path(os.fsdecode(self._run_dir))

    @property
    def is_behind(self) -> bool:
        return not self._queue.ended and self._queue.is_behind

    @property
    def is_sending_media(self) -> bool:
        return not self._queue.ended and bool(self._outbox.media)

    @property
    def media_progress(self) -> int:
        return self._outbox.media.demand.progress

    @property
    def may_skip_tick(self) -> bool:
        return self._outbox.job_is_relaxed

    @property
    def may_sample_sparsely(self) -> bool:
        return self._outbox.job_is_relaxed and not self._outbox.is_suspect

    def post(self, report: RankReport) -> bool:
        return self._outbox.put(report)

    def expect_result(self, request_id: int) -> None:
        self._outbox.expect_result(request_id)

    @waits_for_other_ranks
    def wait_for_result(self, deadline: Deadline) -> bytes:
        return self._outbox.wait_for_result(deadline)

    @waits_for_other_ranks
    def flush(self, deadline: Deadline) -> bool:
        return self._queue.wait_handled(deadline) and self._wait_for_media(deadline, 0)

    @waits_for_other_ranks
    def close(self, timeout: float, *, failing: bool) -> bool:
        """Deliver the queued reports and disconnect. Each acknowledgement from rank 0 restarts `timeout`."""
        if failing and not self._queue.wait_handled(Deadline(min(timeout, _FAILING_SECONDS))):
            self._fail_over()
        handshake_seconds = self._join_deadline.left if not self._run_dir and not failing else 0
        delivered = self._queue.wait_handled(Deadline(max(timeout, handshake_seconds)), timeout)
        delivered = delivered and self._wait_for_media(Deadline(timeout), 0 if failing else timeout)
        if self._server is not None:
            if delivered:
                self._wait_for_children(self._server, timeout, failing=failing)
            self._server.close()
        self._stop.set()
        self._queue.end()
        self._wake_failover.set()
        join_threads(self._threads, _GOODBYE_SECONDS if delivered else 0)
        for link in list(self._links):
            link.interrupt()
        join_threads(self._threads)
        self._stores.reset()
        return not self._queue and not self._outbox.media

    def _wait_for_media(self, deadline: Deadline, extension: float) -> bool:
        """Wait until rank 0 wants no more contents. After any progress, wait `extension` seconds more."""
        progress = self.media_progress
        while self.is_sending_media and deadline.left:
            time.sleep(0.005)
            if progress != (progress := self.media_progress):
                deadline = Deadline(max(deadline.left, extension))
        return not self._outbox.media

    def _wait_for_children(self, server: LinkServer, timeout: float, *, failing: bool) -> None:
        """Keep forwarding until the children have closed, because rank 0 has only a few failover links."""
        timeout += EXTRA_REPORT_SECONDS if self._outbox.job_is_relaxed else 0
        deadline = Deadline(min(timeout, _FAILING_SECONDS) if failing else timeout)
        while deadline.left and not self._queue.ended and not (server.children_done and self._outbox.idle):
            time.sleep(0.01)
            if self._outbox.job_is_active and not failing:
                self._outbox.job_is_active, deadline = False, Deadline(timeout)

    def _run_sender(self) -> None:
        parent = self._tree.parent(self._rank)
        succeeded = self._send_batches(parent, self._exchange_with_parent, lambda: True)
        # A leader directly under rank 0 retries a failed first connection once, because it has no other route
        # to rank 0, and its whole branch depends on this link.
        if not succeeded and not self.has_connected and self._server and parent == 0:
            self._send_batches(parent, self._exchange_with_parent, lambda: True)
        self._parent_gone = True
        self._fail_over()
        if parent == 0:
            self._queue.end()  # if this loses any report, `post` or `close` returns False

    def _exchange_with_parent(self, link: Link, message: bytes) -> bytes:
        self._failover_deadline = Deadline(LEADER_TIMEOUT_SECONDS)
        reply = link.exchange(message)
        self._failover_deadline = Deadline(math.inf)
        return reply

    def _fail_over(self) -> None:
        self._failover_deadline = Deadline(0)
        self._wake_failover.set()

    def _run_failover(self) -> None:
        while not self._queue.ended:
            if self._failover_deadline.left:
                self._wake_failover.wait(min(self._failover_deadline.left, LEADER_TIMEOUT_SECONDS))
                self._wake_failover.clear()
                continue
            succeeded = self._send_batches(0, Link.exchange, lambda: not self._failover_deadline.left)
            if not succeeded and self._parent_gone:
                self._queue.end()

    def _send_batches(
        self, to: int, exchange: Callable[[Link, bytes], bytes], link_in_use: Callable[[], bool]
    ) -> bool:
        """Connect to rank `to`, and send batches while `link_in_use()`. Return False if the link failed."""
        link = None
        try:
            if (link := self._connect(to, lambda: link_in_use() and not self._queue.ended)) is not None:
                self._links.add(link)
                self.has_connected, encoder = True, EnvelopeEncoder()
                while (batch := self._outbox.next_batch(link_in_use)) is not None:
                    reply = exchange(link, encoder.encode(batch.merged))
                    while not reply:  # a leader's heartbeat: it is still waiting for rank 0
                        reply = exchange(link, b"")
                    self._outbox.acknowledge(batch, decode_ack(reply))
                # Send no GOODBYE if reports are undelivered, so that this rank counts as lost, not closed.
                if not (self._queue.ended and self._queue):
                    link.exchange(GOODBYE)
        except RuntimeError:
            return False
        finally:
            if link is not None:
                self._links.discard(link)
                link.release()
        return True

    def _connect(self, to: int, keep_trying: Callable[[], bool]) -> Link | None:
        polls = rendezvous.polling(self._stop, self._tree.size, keep_trying)
        for _ in polls:
            try:
                if (store := self._stores.connect()) is None:
                    continue
                address = self._stores.local_address()
                accepted = rendezvous.request_link(store, to, self._rank, address, polls)
            except RuntimeError:  # the store was destroyed with its process group
                self._stores.reset()
                continue
            if accepted is not None:
                with self._queue.changed:
                    token, self._run_dir = accepted
                    self._queue.changed.notify_all()
                return Link(LinkStore(store, token, self._stop), CHILD, address)
        return None
