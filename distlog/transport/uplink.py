"""A rank's end of its link to rank 0."""

import os
import threading
from pathlib import Path

import torch.distributed as dist

from distlog.transport import handshake
from distlog.transport.backlog import Backlog
from distlog.transport.link import CHILD, Link
from distlog.transport.store import StoreFinder
from distlog.transport.threads import Deadline, start_thread

# How far apart ranks may call `init` and still be waited for.
JOIN_SECONDS = 10.0
_DIR_TIMEOUT = 60.0
_HOLD_SECONDS = 0.25


class Uplink:
    """Sends from a thread of its own, and keeps what it is given until rank 0 has it."""

    def __init__(self, rank: int, stores: StoreFinder) -> None:
        self._rank = rank
        self._stores = stores
        self._join_deadline = Deadline(JOIN_SECONDS)
        self._backlog = Backlog()
        self._stop = threading.Event()
        self._link: Link | None = None
        self._dir: Path | None = None
        self._asking = False
        self._reply = b""
        self._thread = start_thread("uplink", self._run)

    @property
    def dir(self) -> Path:
        with self._backlog.changed:
            self._backlog.changed.wait_for(lambda: self._dir or self._backlog.ended, _DIR_TIMEOUT)
        if self._dir is None:
            raise TimeoutError("rank 0 has not named the run's folder: does it call distlog.init too?")
        return self._dir

    def post(self, message: bytes) -> bool:
        return self._backlog.put(message)

    def fetch(self, deadline: Deadline) -> bytes:
        """The next reply from rank 0, or nothing."""
        with self._backlog.changed:
            self._asking = True
            self._backlog.changed.notify_all()
            try:
                self._backlog.changed.wait_for(lambda: self._reply or self._backlog.ended, deadline.left)
            finally:
                self._asking = False
            reply, self._reply = self._reply, b""
            return reply

    def flush(self, deadline: Deadline) -> bool:
        return self._backlog.wait_handled(deadline)

    def close(self, patience: float, *, failing: bool) -> bool:
        """Go on for as long as rank 0 takes some message every `patience` seconds. True if it took all."""
        waits_for_rank_0 = self._join_deadline.left if self._dir is None and not failing else 0
        self._backlog.wait_handled(Deadline(max(patience, waits_for_rank_0)), patience)
        self._stop.set()
        self._backlog.end()
        if self._link is not None:
            self._link.interrupt()
        # A thread that came back from gloo during interpreter shutdown would abort the process.
        self._thread.join(2)
        return not self._backlog

    def _run(self) -> None:
        try:
            self._link = self._connect()
            while self._link is not None and self._exchange(self._link):
                pass
        except RuntimeError:
            pass  # rank 0 is gone, which `post` and `close` report if anything is lost by it
        finally:
            self._backlog.end()
            self._stores.forget()
            if self._link is not None:
                self._link.release()

    def _connect(self) -> Link | None:
        for _ in handshake.polling(self._stop):
            try:
                if (store := self._stores.connect()) is None:
                    continue
                address = self._stores.own_address()
                admitted = handshake.call(store, self._rank, address, self._stop)
            except RuntimeError:  # the store went away with its process group
                self._stores.forget()
                continue
            if admitted is not None:
                token, greeting = admitted
                with self._backlog.changed:
                    self._dir = Path(os.fsdecode(greeting))
                    self._backlog.changed.notify_all()
                return Link(dist.PrefixStore(token, store), CHILD, address)
        return None

    def _exchange(self, link: Link) -> bool:
        backlog = self._backlog
        with backlog.changed:
            backlog.changed.wait_for(lambda: backlog or backlog.ended or (self._asking and not self._reply))
            if backlog.ended:
                return False
            message = b"".join(backlog.peek(0))
        reply = link.exchange(message, hold=0 if message else _HOLD_SECONDS)
        with backlog.changed:
            self._reply = reply or self._reply
            if message:
                backlog.done()
            backlog.changed.notify_all()
        return True
