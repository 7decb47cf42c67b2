"""The parent's end of the links: it accepts connections from children, and notices when they are lost."""

import contextlib
import multiprocessing.connection
import os
import socket
import threading
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue
from typing import Protocol

import torch.distributed as dist

from distlog.transport import rendezvous
from distlog.transport.envelopes import Ack, Envelope, EnvelopeDecoder
from distlog.transport.link import PARENT, Link, Received, join_threads
from distlog.transport.rendezvous import LinkRequest, LinkStore, StoreFinder
from distlog.transport.tree import Tree
from distlog.utils import codec
from distlog.utils.gil import MANY_RANKS, share_gil
from distlog.utils.threads import Deadline, start_thread, waits_for_other_ranks

# A child sends this when it closes. The parent cannot wait for the socket to close, because the child's
# DataLoader workers may keep it open. No MessagePack value starts with this byte.
GOODBYE = b"\xc1"
MAX_FAILOVER_LINKS = 128
_Requests = SimpleQueue[LinkRequest | None]


class Receiver(Protocol):
    """Handles what a `LinkServer` receives. It is the `Collector` on rank 0, and the `Outbox` on a leader."""

    @property
    def training_started(self) -> bool: ...

    def serve(self, rank: int, envelope: Envelope | None) -> Ack | None:
        """Handle an envelope from `rank`, and return within about a second.

        None in return means that the acknowledgement has not arrived yet. The rank then asks again with None.
        """

    def link_closed(self, rank: int) -> None:
        """Note that `rank` closed its link on purpose."""

    def disconnected(self, rank: int) -> None:
        """Note that the link to `rank` failed, or that its process exited."""


class LinkServer:
    """Accepts links, and serves each on its own thread so that a frozen rank delays no other.

    Rank 0 also accepts failover links from ranks whose leader is unresponsive. `greeting()` returns the bytes
    to send in the handshake (the run folder's path). No link is accepted while it returns empty bytes.

    In a wide job, the links' threads hold `receiver_lock` whenever they are not waiting for a child. They
    wake together, and the GIL is not fair, so the training thread would otherwise lose it to each in turn.
    """

    def __init__(
        self,
        rank: int,
        tree: Tree,
        stores: StoreFinder,
        greeting: Callable[[], bytes],
        receiver: Receiver,
        receiver_lock: threading.Condition | None = None,
    ) -> None:
        self._rank = rank
        self._size = tree.size
        self._stores = stores
        self._greeting = greeting
        self._receiver = receiver
        self._shared_lock = receiver_lock if tree.size >= MANY_RANKS else None
        self._stop = threading.Event()
        self._links: dict[threading.Thread, Link] = {}
        self._exits = ExitWatcher()
        children = tree.children(rank)
        self._unconnected, self._unfinished = set(children), set(children)
        self._spare_links = 0 if rank else min(tree.size - 1 - len(children), MAX_FAILOVER_LINKS)
        self._child_requests, self._failover_requests = _Requests(), _Requests()
        # All threads start here, because a rank may connect during exit, when Python starts no more threads.
        self._threads = [start_thread("link", self._serve_link, self._child_requests) for _ in children]
        self._threads += [start_thread("link", self._serve_failovers) for _ in range(self._spare_links)]
        self._threads += [start_thread("listener", self._listen), start_thread("exits", self._exits.run)]

    @property
    def children_done(self) -> bool:
        """Whether every child has connected, and has since closed or been lost."""
        return not self._unfinished

    @waits_for_other_ranks
    def close(self) -> None:
        self._stop.set()
        self._exits.stop()
        for _ in self._threads:
            self._child_requests.put(None)
            self._failover_requests.put(None)
        # Give each closing child the time to read its last acknowledgement and disconnect by itself.
        deadline = Deadline(0.5)
        for thread, link in list(self._links.items()):
            thread.join(deadline.left)
            link.interrupt()
        join_threads(self._threads)
        self._stores.reset()

    def _listen(self) -> None:
        listener = None
        for _ in rendezvous.polling(self._stop, self._size, lambda: self._unconnected or self._spare_links):
            try:
                # If training has begun and there is still no store, no process group is going to create one.
                may_host = self._receiver.training_started
                if not listener and self._greeting() and (store := self._stores.connect(may_host=may_host)):
                    listener = rendezvous.Listener(store, self._rank)
                for request in listener.new_requests() if listener else ():
                    is_new_child = request.rank in self._unconnected
                    (self._child_requests if is_new_child else self._failover_requests).put(request)
                    self._unconnected.discard(request.rank)
            except RuntimeError:  # the store was destroyed with its process group
                self._stores.reset()
                listener = None

    def _serve_failovers(self) -> None:
        while not self._stop.is_set():
            self._serve_link(self._failover_requests)

    def _serve_link(self, requests: _Requests) -> None:
        """Wait for one request, accept it, and serve the link until it closes or fails."""
        if (request := requests.get()) is None or self._stop.is_set():
            return
        link = None
        try:
            if (link := self._accept(request)) is not None:
                self._links[threading.current_thread()] = link
                self._exits.add(request.process, partial(self._on_disconnect, request.rank))
                if not self._stop.is_set():  # any later `close` finds the link, and interrupts it
                    reply = partial(self._reply, request.rank, EnvelopeDecoder())
                    with self._shared_lock or contextlib.nullcontext():
                        while link.serve(reply) != GOODBYE:
                            pass
                    self._receiver.link_closed(request.rank)
        except RuntimeError:
            # A rank that never connected may be healthy, and only unreachable. A leader's child may be
            # failing over, so if its process is watched, only the exit is reported.
            if link is not None and self._rank and self._exits.is_watching(request.process):
                self._receiver.link_closed(request.rank)
            elif link is not None:
                self._on_disconnect(request.rank)
        finally:
            self._unfinished.discard(request.rank)
            if link is not None:
                link.release()

    def _accept(self, request: LinkRequest) -> Link | None:
        store = self._stores.connect()
        if store is None or not rendezvous.accept_link(store, request.token, self._greeting()):
            return None
        address = request.address and rendezvous.address_towards(request.address)
        return Link(LinkStore(store, request.token, self._stop), PARENT, address, self._wait)

    def _wait(self, work: dist.Work) -> None:
        """Wait for a transfer without the shared lock, so that a frozen child delays no other link."""
        if self._shared_lock is None:
            work.wait()
            return
        self._shared_lock.release()
        try:
            work.wait()
        finally:
            self._shared_lock.acquire()
        share_gil(self._size)

    def _reply(self, rank: int, decoder: EnvelopeDecoder, message: Received) -> bytes:
        if message == GOODBYE:
            return b""
        try:
            envelope = decoder.decode(message) if message else None
        except ValueError as error:
            envelope = Envelope(problems=[(rank, str(error))])
        ack = self._receiver.serve(rank, envelope)
        return b"" if ack is None else codec.encode(ack)

    def _on_disconnect(self, rank: int) -> None:
        if not self._stop.is_set():
            self._receiver.disconnected(rank)
        self._unfinished.discard(rank)


class ExitWatcher:
    """Detects at once that the process of another rank on this machine has exited, by polling its pidfd.

    The link is too slow for that: the dead rank's DataLoader workers keep its socket open for seconds,
    and torchrun ends the remaining ranks sooner.
    """

    def __init__(self) -> None:
        self._namespace = rendezvous.process_identity().rpartition("/")[0]
        self._known_pids: set[str] = set()
        self._watched: set[str] = set()
        self._callbacks: dict[int, Callable[[], None]] = {}  # by pidfd
        self._wake_writer, self._wake_reader = socket.socketpair()
        self._stopped = False

    def add(self, process: str, on_exit: Callable[[], None]) -> None:
        """Call `on_exit` when `process` (a `process_identity`) exits, if it runs on this machine."""
        namespace, _, pid = process.rpartition("/")
        if namespace and namespace == self._namespace and pid not in self._known_pids:
            self._known_pids.add(pid)
            try:
                self._callbacks[os.pidfd_open(int(pid))] = on_exit
                self._watched.add(process)
                self._wake_writer.send(b".")
            except ProcessLookupError:
                on_exit()
            except (OSError, AttributeError):  # the kernel or this build of Python has no pidfd
                pass

    def is_watching(self, process: str) -> bool:
        return process in self._watched

    def stop(self) -> None:
        # On systems other than Linux, `run` has already returned.
        with self._wake_writer, contextlib.suppress(OSError):
            self._stopped = True
            self._wake_writer.send(b".")

    def run(self) -> None:
        with self._wake_reader:
            while self._namespace and not self._stopped:
                for descriptor in multiprocessing.connection.wait([self._wake_reader, *self._callbacks]):
                    if isinstance(descriptor, int):
                        self._callbacks.pop(descriptor)()
                        os.close(descriptor)
                    else:
                        self._wake_reader.recv(1)
        while self._callbacks:
            os.close(self._callbacks.popitem()[0])
