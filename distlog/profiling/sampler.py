"""Collects what a rank reports besides its steps: its status, stack samples and system metrics."""

import contextlib
import statistics
import time
from collections import deque
from collections.abc import Callable
from queue import Empty, SimpleQueue

import torch

from distlog.profiling.collective_waits import CollectiveWaits
from distlog.profiling.collectives import CollectiveProbe
from distlog.profiling.gpu import NvmlSampler, gpu_memory
from distlog.profiling.stacks import ProgressProbe, StackSampler
from distlog.profiling.system import GcTimer, SystemSampler
from distlog.profiling.tcp import TcpSampler
from distlog.profiling.timeline import Timeline
from distlog.schema.entries import Sample
from distlog.schema.messages import TrainingStatus
from distlog.utils.text import warn
from distlog.utils.threads import start_thread

# The diagnosis can find a fault within seconds, so it needs a reading about every second. The run record
# needs fewer, and stores the mean of several readings as one system sample. While sampling is sparse, one
# reading stands for all of those.
_READING_SECONDS = 1.0
_READINGS_PER_SAMPLE = 5
_READING_LEAD_SECONDS = 0.1  # before each whole second, so that the reading is in that second's report
_LAST_READING_TIMEOUT_SECONDS = 0.25


class _Poller:
    """Takes readings on its own thread, so that a call that fails or blocks harms nothing else.

    NVML blocks while a GPU is in trouble, and /proc can block while a process waits for a lost file server.
    """

    def __init__(
        self, name: str, read: Callable[[], dict[str, float]], is_sparse: Callable[[], bool]
    ) -> None:
        self._is_sparse = is_sparse
        self._readings: deque[dict[str, float]] = deque(maxlen=2 * _READINGS_PER_SAMPLE)
        self._requests = SimpleQueue[bool]()  # each is for a reading at once, and True for the last
        self._thread = start_thread(name, self._run, name, read)

    def take(self) -> list[dict[str, float]]:
        """Return the new readings. Each is repeated for every interval that it covers."""
        return [self._readings.popleft() for _ in range(len(self._readings))]

    def read_now(self) -> None:
        self._requests.put(False)

    def close(self) -> None:
        """Take a last reading, and stop."""
        self._requests.put(True)
        self._thread.join(_LAST_READING_TIMEOUT_SECONDS)

    def _run(self, name: str, read: Callable[[], dict[str, float]]) -> None:
        closed = has_warned = False
        while not closed:
            period = _READING_SECONDS * (_READINGS_PER_SAMPLE if self._is_sparse() else 1)
            began = time.monotonic()
            # Following the wall clock interrupts training in the same step on every rank.
            with contextlib.suppress(Empty):
                closed = self._requests.get(timeout=period - (time.time() + _READING_LEAD_SECONDS) % period)
            intervals = round(min(time.monotonic() - began, period) / _READING_SECONDS)
            try:
                self._readings += [read()] * max(intervals, 1)
            except Exception as error:  # noqa: BLE001 - the next reading may succeed
                if not has_warned:
                    has_warned = True
                    warn(f"some {name} metrics are missing, but logging continues: {error!r}")


class RankSampler:
    """Collects a rank's status, stack samples and system metrics, for the reporter to send to rank 0.

    `step` returns the current step, and `calls` returns how many distlog calls the script has made.
    The reporter sets `may_be_sparse`, which tells whether rank 0 can do with fewer samples of this rank.
    """

    def __init__(
        self, timeline: Timeline, waits: CollectiveWaits, step: Callable[[], int], calls: Callable[[], int]
    ) -> None:
        self.probe = ProgressProbe(lambda: calls() + timeline.changes)
        self.may_be_sparse: Callable[[], bool] = lambda: False
        self._is_sparse = False
        self.gc_timer = GcTimer()
        self.tcp = TcpSampler()
        self._collectives = CollectiveProbe(waits)
        self._step = step
        self._timeline = timeline
        self._readings: list[dict[str, float]] = []
        system = SystemSampler()
        self._system = _Poller(
            "system", lambda: system.sample(find_workers=not self._readings), lambda: self._is_sparse
        )
        self._nvml: _Poller | None = None
        self._gpu_memory: dict[str, float] = {}
        self.stacks = StackSampler(
            lambda: self.probe.thread, lambda: (step(), timeline.phase), self._update_sparseness
        )

    def sample_gpu_memory(self, device: torch.device) -> None:
        """Update the GPU memory statistics. This calls CUDA, so only the training thread may call it."""
        self._nvml = self._nvml or _Poller("nvml", NvmlSampler(device).read, lambda: self._is_sparse)
        self._gpu_memory = gpu_memory(device)

    def status(self) -> TrainingStatus:
        step, phase, (progress, stall) = self._step(), self._timeline.phase, self.probe.check()
        collectives = self._collectives.check(self.probe.thread, stalled=stall is not None)
        return TrainingStatus(step, phase, progress, stall, collectives)

    def system_metrics(self) -> dict[str, float]:
        """Return the latest reading of the system metrics, or an empty dict if there is no new one."""
        if not (readings := self._system.take()):
            return {}
        of_nvml = self._nvml.take() if self._nvml else []
        of_gpu = self._gpu_memory | (of_nvml[-1] if of_nvml else {})
        self._readings += [reading | of_gpu for reading in readings]
        return readings[-1] | of_gpu

    def samples(self, rank: int, step: int, *, final: bool) -> list[Sample]:
        """Return the mean of the latest readings as one system sample, or [] if there are too few."""
        if len(self._readings) < (1 if final else _READINGS_PER_SAMPLE):
            return []
        readings, self._readings = self._readings, []
        means = {
            name: statistics.fmean(reading[name] for reading in readings if name in reading)
            for name in readings[-1]
        }
        return [Sample(rank, step, time.time(), means)]

    def close(self) -> None:
        for poller in filter(None, (self._system, self._nvml)):
            poller.close()
        self.stacks.close()
        self.gc_timer.close()

    def _update_sparseness(self) -> bool:
        """The stack sampler calls this, because it wakes most often."""
        was_sparse, self._is_sparse = self._is_sparse, self.may_be_sparse()
        if was_sparse and not self._is_sparse:
            # The rates of the reading after this one then cover only the time since the fault began.
            for poller in filter(None, (self._system, self._nvml)):
                poller.read_now()
        return self._is_sparse
