"""Clocks. Each books the time since its last reading to one phase of a lap."""

import time
from collections import defaultdict, deque

import torch


class Lap:
    """Seconds by phase. They are final once the lap has ended and no reading is `unsettled`."""

    __slots__ = ("seconds", "unsettled")

    def __init__(self) -> None:
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self.unsettled = 0


class HostClock:
    def __init__(self) -> None:
        self._last = time.perf_counter()

    def book(self, lap: Lap, phase: str) -> None:
        now = time.perf_counter()
        lap.seconds[phase] += now - self._last
        self._last = now

    def settle(self) -> None:
        """The host's readings are final at once."""


class CudaClock:
    """Time as the GPU passes through it. A host clock would time only the launches.

    Readings are events in the current stream, which `settle` reads once they are done. Nothing here waits.
    """

    def __init__(self, device: torch.device) -> None:
        self._index = device.index  # `current_stream` takes much longer to check a device
        self._readings: deque[tuple[torch.cuda.Event, Lap, str]] = deque()
        self._spare: list[torch.cuda.Event] = []
        self._last = self._record()

    def book(self, lap: Lap, phase: str) -> None:
        # A captured event has no time. The next reading after the capture covers this stretch.
        if not torch.cuda.is_current_stream_capturing():
            self._readings.append((self._record(), lap, phase))
            lap.unsettled += 1

    def settle(self) -> None:
        if not self._readings or torch.cuda.is_current_stream_capturing() or not self._last.query():
            return
        while self._readings and self._readings[0][0].query():
            event, lap, phase = self._readings.popleft()
            lap.unsettled -= 1
            elapsed = self._last.elapsed_time(event) / 1e3
            # An event in another stream can finish before its predecessor. Its time is already booked.
            if elapsed >= 0:
                lap.seconds[phase] += elapsed
                self._last, event = event, self._last
            self._spare.append(event)

    def _record(self) -> torch.cuda.Event:
        event = self._spare.pop() if self._spare else torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._index))
        return event
