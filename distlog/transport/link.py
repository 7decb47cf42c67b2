"""A line between rank 0 and one other rank.

Each link is a gloo group of two. In one group over all ranks, a rank that died, froze or left would stop
every other rank's logging, and the error would not say which it was.
"""

import ctypes
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from distlog import torch_internals

MAX_MESSAGE_BYTES = 32 << 20
PARENT, CHILD = 0, 1
_CONNECT_TIMEOUT = timedelta(seconds=20)
# A timeout closes a gloo group for good, and a silent peer may only be holding the GIL.
_NEVER = timedelta(days=20)


class Link:
    """The child speaks and the parent replies. One thread uses a link; any thread may interrupt it.

    Sizes are always agreed first, because tensors of unequal size make gloo abort the process.
    """

    def __init__(self, store: dist.Store, side: int, address: str | None) -> None:
        self._side = side
        self._group: Any = torch_internals.gloo_pair(store, side, address, _CONNECT_TIMEOUT)
        # Only `release` may destroy the group: at exit or in a forked child, its destructor can hang.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._group))

    def exchange(self, message: bytes, hold: float) -> bytes:
        """Send a message and return the reply, for which the parent may take `hold` seconds."""
        self._agree(len(message), round(hold * 1000))
        self._gather(message, len(message), PARENT)
        (size,) = self._agree(0)
        return self._gather(b"", size, CHILD)

    def serve(self, reply_to: Callable[[bytes, float], bytes]) -> None:
        """The parent's side of one exchange."""
        size, hold = self._agree(0, 0)
        reply = reply_to(self._gather(b"", size, PARENT), hold / 1000)
        self._agree(len(reply))
        self._gather(reply, len(reply), CHILD)

    def interrupt(self) -> None:
        if (group := self._group) is not None:
            torch_internals.interrupt_gloo_pair(group)

    def release(self) -> None:
        """Free the socket and the threads. No operation may be pending."""
        self.interrupt()
        group, self._group = self._group, None
        ctypes.pythonapi.Py_DecRef(ctypes.py_object(group))

    def _agree(self, *numbers: int) -> list[int]:
        agreed = np.array(numbers, np.int64)
        self._group.allreduce(torch.from_numpy(agreed), dist.ReduceOp.MAX, _NEVER).wait()
        return [int(number) for number in agreed]

    def _gather(self, content: bytes, size: int, receiver: int) -> bytes:
        if size > MAX_MESSAGE_BYTES:
            raise RuntimeError(f"a message of {size:,} bytes passes the limit of {MAX_MESSAGE_BYTES:,}")
        if size == 0:
            return b""
        slots = np.zeros((2, size), np.uint8)
        slots[self._side, : len(content)] = np.frombuffer(content, np.uint8)
        outputs = [torch.from_numpy(slot) for slot in slots] if receiver == self._side else []
        self._group.gather(outputs, torch.from_numpy(slots[self._side].copy()), receiver, _NEVER).wait()
        return bytes(slots[1 - self._side])
