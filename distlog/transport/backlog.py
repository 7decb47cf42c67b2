"""A queue of messages that is bounded in bytes, and never makes its producer wait."""

import threading
from collections import deque

from distlog.transport.threads import Deadline

LIMIT_BYTES = 128 << 20
_OVERHEAD_BYTES = 64  # of a bytes object and its place in the queue


class Backlog:
    """A message stays in it until the consumer is `done` with it, so empty means handled."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.ended = False
        self._messages: deque[bytes] = deque()
        self._bytes = 0
        self._handled = 0

    def __len__(self) -> int:
        return len(self._messages)

    def put(self, message: bytes) -> bool:
        """False if it was refused, because the queue is full or has ended."""
        with self.changed:
            if self.ended or self._bytes + len(message) > LIMIT_BYTES:
                return False
            self._messages.append(message)
            self._bytes += len(message) + _OVERHEAD_BYTES
            self.changed.notify_all()
            return True

    def first(self) -> bytes:
        return self._messages[0]

    def done(self) -> None:
        with self.changed:
            self._bytes -= len(self._messages.popleft()) + _OVERHEAD_BYTES
            self._handled += 1
            self.changed.notify_all()

    def end(self) -> None:
        with self.changed:
            self.ended = True
            self.changed.notify_all()

    def wait_handled(self, deadline: Deadline) -> bool:
        """Wait for the messages that are in it now."""
        with self.changed:
            target = self._handled + len(self._messages)
            self.changed.wait_for(lambda: self.ended or self._handled >= target, deadline.left)
            return self._handled >= target
