"""A request-reply connection between two ranks.

Each link is a gloo process group with two members. If all ranks shared one process group, a rank that died,
froze or left would stop every other rank's logging, and the error would not say which rank it was.
"""

import ctypes
import os
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch
import torch.distributed as dist

from distlog.utils import torch_internals
from distlog.utils.threads import Deadline

PARENT, CHILD = 0, 1
Received = bytes | memoryview
MAX_MESSAGE_BYTES = 1 << 30  # far above the names of all keys and a step of histograms
# A header holds the size of a message and its first bytes, so a short message needs no second collective.
_SIZE_BYTES, _INLINE_BYTES = 4, 60
# `gather` copies its tensors, and a larger copy would leave OpenMP threads spinning for milliseconds.
_MAX_GATHER_BYTES = 32_000
_CONNECT_TIMEOUT = timedelta(seconds=20)
# Transfers in effect never time out, because a timeout closes a gloo group permanently, and an unresponsive
# peer may only be holding the GIL.
_NO_TIMEOUT = timedelta(days=20)
# Links share one gloo device for each address, because each device's thread wakes 100 times a second.
# The key includes the process id, because the devices that a forked child inherits have lost their threads.
_devices = WeakValueDictionary[tuple[int, str | None], Any]()


class Link:
    """One end of a connection on which the child sends a message and the parent replies.

    Only one thread may use a link, but any thread may interrupt it. A broken link raises RuntimeError.
    A transfer blocks only in `wait`, which must wait for the gloo operation that it is given.
    """

    def __init__(
        self,
        store: dist.Store,
        side: int,
        address: str | None,
        wait: Callable[[dist.Work], object] = lambda work: work.wait(),
    ) -> None:
        self._side, self._wait = side, wait
        self._header_options, self._gather_options = dist.AllreduceOptions(), dist.GatherOptions()
        self._broadcast_options = dist.BroadcastOptions()
        self._header_options.reduceOp = dist.ReduceOp(dist.ReduceOp.MAX)
        for options in self._header_options, self._gather_options, self._broadcast_options:
            options.timeout = _NO_TIMEOUT
        self._store: dist.Store | None = store  # gloo does not keep the store's Python object alive
        key = os.getpid(), address
        self._device = _devices.get(key) or _devices.setdefault(key, torch_internals.gloo_device(address))
        self._group: Any = None
        # Leak the link until `release`, because gloo's destructors can hang at exit or in a forked child.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        try:
            self._group = torch_internals.gloo_pair(store, side, self._device, _CONNECT_TIMEOUT)
        except RuntimeError:
            self.release()
            raise

    def exchange(self, message: bytes) -> bytes:
        """Send a message to the parent, and return its reply."""
        self._transfer(message, to=PARENT)
        return bytes(self._transfer(b"", to=CHILD))

    def serve(self, reply_to: Callable[[Received], bytes]) -> Received:
        """Receive one message from the child, send `reply_to(message)` back, and return the message."""
        message = self._transfer(b"", to=PARENT)
        self._transfer(reply_to(message), to=CHILD)
        return message

    def interrupt(self) -> None:
        """Close the connection, so that a thread that is blocked on it raises RuntimeError."""
        if (group := self._group) is not None:
            torch_internals.interrupt_gloo_pair(group)

    def release(self) -> None:
        """Free the link's socket and gloo threads. Call it once, with no operation pending."""
        self.interrupt()
        self._group = self._device = self._store = None
        ctypes.pythonapi.Py_DecRef(ctypes.py_object(self))

    def _transfer(self, content: bytes, to: int) -> Received:
        """Send `content` to the end `to` (PARENT or CHILD), and return the content on both ends.

        Both ends must call this. The receiver passes empty `content`.
        """
        # The ends agree on the size first, because tensors of unequal size make gloo abort the process.
        # The receiver's header is all zeros, so the element-wise maximum is the sender's header.
        header = bytearray(len(content).to_bytes(_SIZE_BYTES, "big"))
        header += content[:_INLINE_BYTES].ljust(_INLINE_BYTES, b"\0")
        self._wait(self._group.allreduce([_tensor(header)], self._header_options))
        size = int.from_bytes(header[:_SIZE_BYTES], "big")
        if size <= _INLINE_BYTES:
            return bytes(header[_SIZE_BYTES:][:size])
        if size > MAX_MESSAGE_BYTES:
            raise RuntimeError(f"a message of {size:,} bytes exceeds a link's limit of {MAX_MESSAGE_BYTES:,}")
        # Clearing or copying the megabytes that a wide job sends would hold the GIL for milliseconds.
        body = np.empty(size, np.uint8) if to == self._side else np.frombuffer(bytearray(content), np.uint8)
        self._wait(self._start_body(torch.from_numpy(body), to))
        return body.data

    def _start_body(self, body: torch.Tensor, to: int) -> Any:
        """Start the collective that copies the sender's `body` into the receiver's."""
        if len(body) > _MAX_GATHER_BYTES:
            self._broadcast_options.rootRank = 1 - to
            return self._group.broadcast([body], self._broadcast_options)
        self._gather_options.rootRank = to
        if to != self._side:
            return self._group.gather([], [body], self._gather_options)
        unused = torch.empty_like(body)
        outputs = [unused, body] if to == PARENT else [body, unused]
        return self._group.gather([outputs], [unused], self._gather_options)


def join_threads(threads: list[threading.Thread], timeout: float = 2) -> None:
    """Wait for threads that use links: a thread that returns from gloo at shutdown aborts the process."""
    deadline = Deadline(timeout)
    for thread in threads:
        thread.join(deadline.left)


def _tensor(memory: bytearray) -> torch.Tensor:
    return torch.from_numpy(np.frombuffer(memory, np.uint8))
