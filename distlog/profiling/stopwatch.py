"""The classic way to time: name a stretch after it has ended."""

from collections import OrderedDict, deque

from distlog.meters.time_meter import TimeMeter
from distlog.profiling.clocks import CudaClock, HostClock, Lap
from distlog.profiling.system import gpu_in_use

Round = list[tuple[str, Lap]]


class Stopwatch:
    """On CUDA a time is known only once the GPU has got there, so a round may reach the meters late."""

    def __init__(self, k: int) -> None:
        self.k = TimeMeter(k).k
        self._meters: OrderedDict[str, TimeMeter] = OrderedDict()
        self._clock: HostClock | CudaClock = HostClock()
        self._round: Round = []
        self._ended: deque[Round] = deque()
        self.start()

    @property
    def meters(self) -> OrderedDict[str, TimeMeter]:
        self._settle()
        return self._meters

    @property
    def times(self) -> OrderedDict[str, list[float]]:
        self._settle()
        return _by_name(self._round)

    def tic(self) -> None:
        self._clock.book(Lap(), "")

    def toc(self, name: str) -> None:
        self._clock.book(lap := Lap(), name)
        self._round.append((name, lap))

    def start(self) -> None:
        self._round = []
        self._settle()
        if isinstance(self._clock, HostClock) and (gpu := gpu_in_use()) is not None:
            self._clock = CudaClock(gpu)
        self.tic()

    def end(self) -> None:
        self._ended.append(self._round)
        self.start()

    def _settle(self) -> None:
        self._clock.settle()
        while self._ended and not any(lap.unsettled for _, lap in self._ended[0]):
            for name, times in _by_name(self._ended.popleft()).items():
                if name not in self._meters:
                    self._meters[name] = TimeMeter(self.k)
                self._meters[name].update(sum(times))


def _by_name(round: Round) -> OrderedDict[str, list[float]]:
    times: OrderedDict[str, list[float]] = OrderedDict()
    for name, lap in round:
        if not lap.unsettled:
            times.setdefault(name, []).append(lap.seconds[name])
    return times
