"""Background threads, and the time limits on waiting for them."""

import threading
import time
from collections.abc import Callable


class Deadline:
    def __init__(self, seconds: float) -> None:
        self._end = time.monotonic() + seconds

    @property
    def left(self) -> float:
        return min(max(0.0, self._end - time.monotonic()), threading.TIMEOUT_MAX)


def start_thread(name: str, target: Callable[..., None], *arguments: object) -> threading.Thread:
    """A daemon, so that nothing here can keep a process alive."""
    thread = threading.Thread(target=target, args=arguments, name=f"distlog-{name}", daemon=True)
    thread.start()
    return thread
