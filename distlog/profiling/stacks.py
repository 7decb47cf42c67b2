"""Samples which line of the user's code the training thread is on."""

import itertools
import os
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable

from distlog.profiling.frames import innermost_frame, is_library
from distlog.record.messages import Stay
from distlog.transport.threads import start_thread

# Uneven, so that they do not fall in with the steps. Drawing them would disturb the user's random state.
_PAUSES = (0.031, 0.047, 0.023, 0.059, 0.041, 0.019, 0.053)


class StackSampler:
    """Each sample stands for the time since the one before, which a call that holds the GIL makes long."""

    def __init__(
        self, thread: Callable[[], threading.Thread], position: Callable[[], tuple[int, str]]
    ) -> None:
        self._training_thread = thread
        self._position = position
        self._samples: deque[Stay] = deque(maxlen=1000)
        self._stop = threading.Event()
        self._thread = start_thread("stacks", self._run)

    def take(self) -> list[Stay]:
        """The seconds at each line, by step and phase, since the last call."""
        seconds: defaultdict[tuple[int, str, str], float] = defaultdict(float)
        for _ in range(len(self._samples)):
            stay = self._samples.popleft()
            seconds[stay.step, stay.phase, stay.line] += stay.seconds
        return [Stay(*where, total) for where, total in seconds.items()]

    def close(self) -> None:
        self._stop.set()
        self._thread.join(1)

    def _run(self) -> None:
        last = time.monotonic()
        for pause in itertools.cycle(_PAUSES):
            if self._stop.wait(pause):
                return
            before, last = last, time.monotonic()
            self._samples.append(Stay(*self._position(), self._line(), last - before))

    def _line(self) -> str:
        frame = innermost_frame(self._training_thread())
        while frame is not None and is_library(frame.f_code.co_filename):
            frame = frame.f_back
        if frame is None:
            return ""
        return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno} in {frame.f_code.co_name}"
