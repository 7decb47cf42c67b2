"""Samples which line of the user's code the training thread is on."""

import itertools
import os
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable
from types import CodeType

from distlog.profiling.frames import frames_of, is_library
from distlog.record.messages import Stay
from distlog.transport.threads import start_thread

# Uneven, so that they do not fall in with the steps. Drawing them would disturb the user's random state.
_PAUSES = (0.031, 0.047, 0.023, 0.059, 0.041, 0.019, 0.053)
_Place = tuple[CodeType, int] | None


class StackSampler:
    """Each sample stands for the time since the one before, which a call that holds the GIL makes long."""

    def __init__(
        self, thread: Callable[[], threading.Thread], position: Callable[[], tuple[int, str]]
    ) -> None:
        self._training_thread = thread
        self._position = position
        self._samples: deque[tuple[tuple[int, str], _Place, float]] = deque(maxlen=1000)
        self._running = threading.Lock()  # waiting on an Event instead takes twice the CPU
        self._running.acquire()
        self._thread = start_thread("stacks", self._run)

    def take(self) -> list[Stay]:
        """The seconds at each line, by step and phase, since the last call."""
        seconds: defaultdict[tuple[int, str, str], float] = defaultdict(float)
        for _ in range(len(self._samples)):
            position, place, duration = self._samples.popleft()
            seconds[(*position, _describe(place))] += duration
        return [Stay(*where, total) for where, total in seconds.items()]

    def close(self) -> None:
        if self._running.locked():
            self._running.release()
        self._thread.join(1)

    def _run(self) -> None:
        last = time.monotonic()
        for pause in itertools.cycle(_PAUSES):
            if self._running.acquire(timeout=pause):
                return
            before, last = last, time.monotonic()
            self._samples.append((self._position(), self._place(), last - before))

    def _place(self) -> _Place:
        for frame in frames_of(self._training_thread()):
            if not is_library(frame.f_code.co_filename):
                return frame.f_code, frame.f_lineno
        return None


def _describe(place: _Place) -> str:
    if place is None:
        return ""
    code, line = place
    return f"{os.path.basename(code.co_filename)}:{line} in {code.co_name}"
