"""Rank 0's end of every link."""

import queue
import threading
from functools import partial
from typing import Protocol

import torch.distributed as dist

from distlog.transport import handshake
from distlog.transport.exits import ExitWatch
from distlog.transport.link import PARENT, Link
from distlog.transport.store import StoreFinder, address_towards
from distlog.transport.threads import Deadline, start_thread


class Receiver(Protocol):
    @property
    def training_began(self) -> bool: ...

    def serve(self, rank: int, message: bytes, hold: float) -> bytes:
        """Take a message, which may be empty, and reply within `hold` seconds."""

    def disconnected(self, rank: int) -> None: ...


class Hub:
    """Admits ranks as they come, and serves each from a thread, so that none can hold up another."""

    def __init__(self, world_size: int, stores: StoreFinder, greeting: bytes, receiver: Receiver) -> None:
        self._stores = stores
        self._greeting = greeting
        self._receiver = receiver
        self._stop = threading.Event()
        self._links: dict[threading.Thread, Link] = {}
        self._exits = ExitWatch()
        self._absent = set(range(1, world_size))
        self._callers: queue.SimpleQueue[handshake.Caller | None] = queue.SimpleQueue()
        # All start now: ranks may still come during exit, when Python starts no more threads.
        self._threads = [start_thread("link", self._serve) for _ in self._absent]
        self._threads += [
            start_thread("desk", self._admit),
            start_thread("exits", self._exits.run, self._stop),
        ]

    def close(self) -> None:
        self._stop.set()
        for _ in self._threads:
            self._callers.put(None)
        # A rank that has said goodbye hangs up itself, once it has read the acknowledgement.
        deadline = Deadline(0.5)
        for thread, link in list(self._links.items()):
            thread.join(deadline.left)
            link.interrupt()
        # A thread that came back from gloo during interpreter shutdown would abort the process.
        deadline = Deadline(2)
        for thread in self._threads:
            thread.join(deadline.left)
        self._stores.forget()

    def _admit(self) -> None:
        desk = None
        for _ in handshake.polling(self._stop):
            if not self._absent:
                return
            try:
                # If training has begun and there is still no store, no process group is going to bring one.
                if desk is None and (store := self._stores.connect(may_host=self._receiver.training_began)):
                    desk = handshake.Desk(store)
                for caller in desk.new_callers() if desk else ():
                    if caller.rank in self._absent:
                        self._absent.remove(caller.rank)
                        self._callers.put(caller)
            except RuntimeError:  # the store went away with its process group
                self._stores.forget()
                desk = None

    def _serve(self) -> None:
        if (caller := self._callers.get()) is None or self._stop.is_set():
            return
        link = None
        try:
            if (store := self._stores.connect()) is not None:
                handshake.admit(store, caller.token, self._greeting)
                address = caller.address and address_towards(caller.address)
                link = Link(dist.PrefixStore(caller.token, store), PARENT, address)
                self._links[threading.current_thread()] = link
                self._exits.add(caller.process, partial(self._lose, caller.rank))
            if link is not None and not self._stop.is_set():
                while True:  # until the rank hangs up, or `close` interrupts
                    link.serve(partial(self._receiver.serve, caller.rank))
        except RuntimeError:
            if link is not None:  # otherwise the rank may be well, and out of reach
                self._lose(caller.rank)
        finally:
            if link is not None:
                link.release()

    def _lose(self, rank: int) -> None:
        if not self._stop.is_set():
            self._receiver.disconnected(rank)
