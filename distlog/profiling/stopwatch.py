"""The classic way to time: name a stretch after it has ended."""

from collections import OrderedDict, deque

import torch

from distlog.meters.time_meter import TimeMeter
from distlog.profiling.clocks import CudaClock, HostClock, Lap
from distlog.profiling.system import gpu_in_use

Round = OrderedDict[str, list[float]]


class Stopwatch:
    """On CUDA a time is known only once the GPU has got there. Its name is listed at once."""

    def __init__(self, k: int) -> None:
        self.k = TimeMeter(k).k
        self._meters: OrderedDict[str, TimeMeter] = OrderedDict()
        self._clock: HostClock | CudaClock = HostClock()
        # Readings in order. One without a name ends its round.
        self._pending: deque[tuple[Round, str | None, Lap]] = deque()
        self.start()

    @property
    def meters(self) -> OrderedDict[str, TimeMeter]:
        self._settle()
        return self._meters

    @property
    def times(self) -> Round:
        self._settle()
        return self._round

    def tic(self) -> None:
        gpu = gpu_in_use() if isinstance(self._clock, HostClock) else None
        if gpu is not None and not torch.cuda.is_current_stream_capturing():
            self._clock = CudaClock(gpu)
        self._clock.book(Lap(), "")
        self._settle()

    def toc(self, name: str) -> None:
        self._clock.book(lap := Lap(), name)
        self._round.setdefault(name, [])
        self._pending.append((self._round, name, lap))
        self._settle()

    def start(self) -> None:
        self._round: Round = OrderedDict()
        self.tic()

    def end(self) -> None:
        for name in self._round:
            self._meters.setdefault(name, TimeMeter(self.k))
        self._pending.append((self._round, None, Lap()))
        self.start()

    def __getstate__(self) -> dict[str, object]:
        """CUDA events cannot be copied, so a copy lacks what the GPU has yet to reach."""
        self._settle()
        return {**vars(self), "_clock": HostClock(), "_pending": deque()}

    def _settle(self) -> None:
        self._clock.settle()
        while self._pending and not self._pending[0][2].unsettled:
            round, name, lap = self._pending.popleft()
            if name is not None:
                round.setdefault(name, []).append(lap.seconds[name])
            else:
                for name, times in round.items():
                    self._meters.setdefault(name, TimeMeter(self.k)).update(sum(times))
