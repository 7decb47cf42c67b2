"""Times Python's garbage collector, which stops every thread of the process."""

import gc
import itertools
import time
from collections import deque
from functools import partial


class CollectionTimer:
    """Its callback runs no Python code, and is built from C callables alone.

    A signal that comes during a collection is handled in the first Python code after it. Were that the
    callback, the collector would swallow what the handler raises, such as KeyboardInterrupt.
    """

    def __init__(self) -> None:
        self._starts, self._stops = deque([0], maxlen=1), deque([0], maxlen=1)
        self._taken = 0
        clock = type("Clock", (), {"start": _clock_adder(self._starts), "stop": _clock_adder(self._stops)})()
        self._callback = partial(getattr, clock)  # the collector passes "start" or "stop"
        gc.callbacks.append(self._callback)

    def take(self) -> float:
        """The seconds of collecting since the last call."""
        total = self._stops[0] - self._starts[0]
        if total < self._taken:  # a collection is under way on another thread
            return 0.0
        earlier, self._taken = self._taken, total
        return (total - earlier) / 1e9

    def close(self) -> None:
        if self._callback in gc.callbacks:
            gc.callbacks.remove(self._callback)


def _clock_adder(total: deque[int]) -> property:
    """A property that adds the clock's reading to `total[0]` each time that it is read."""
    return property(partial(next, map(total.append, itertools.accumulate(iter(time.perf_counter_ns, None)))))
