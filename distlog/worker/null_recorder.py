"""Replaces the `Recorder` under DISTLOG_DISABLE, and opens no thread, link or file."""

from collections.abc import Callable
from pathlib import Path

import torch

from distlog.meters.media.snapshot import Snapshot
from distlog.meters.step_meters import HistogramCall, LogCall, StepMeters
from distlog.profiling.phase_clocks import StepTimes
from distlog.schema.media import Kind
from distlog.schema.messages import AllReduceRequest
from distlog.schema.values import Number, Total, merge_by_name, results
from distlog.transport.collective import gather_payloads, gather_states
from distlog.utils.process import World
from distlog.utils.text import warn
from distlog.worker.options import Options


class NullRecorder:
    """Keeps the current step's values, because a script may use `all_reduce` to decide when to stop."""

    in_join = False

    def __init__(self, options: Options, world: World) -> None:
        self.world = world
        self.step = options.start_step or 0
        self._dir = options.dir
        self._meters = StepMeters(world.rank)
        self._pinned: dict[str, Total] = {}  # the step's values up to the latest all_reduce

    @property
    def dir(self) -> Path:
        if self.world.rank == 0:  # a script that asks for the folder is about to save something in it
            self._dir.mkdir(parents=True, exist_ok=True)
        return self._dir

    def add(self, call: LogCall | HistogramCall) -> None:
        self._meters.add(call)

    def add_media(self, name: str, kind: Kind, capture: Callable[[], Snapshot | None]) -> None:
        """Do nothing, so that no figure is drawn and no tensor is copied."""

    def end_step(self, _times: StepTimes) -> None:
        self._meters, self._pinned, self.step = StepMeters(self.world.rank), {}, self.step + 1

    def warn(self, text: str) -> None:
        if self.world.rank == 0:
            warn(text)

    def exchange(self, _timeout: float, _location: str, payload: bytes) -> dict[int, bytes]:
        return dict(enumerate(gather_payloads("Run.gather", payload, None)))

    def all_reduce(self, _timeout: float, _location: str) -> dict[str, Number]:
        if not self._meters.arrived():
            torch.cuda.synchronize()
        unpinned, self._meters = self._meters.totals(), StepMeters(self.world.rank)
        own = AllReduceRequest(0, self.step, 0, merge_by_name((self._pinned, unpinned)), "", unpinned)
        calls = gather_states("Run", own, AllReduceRequest, None)
        self.step = max(call.step for call in calls)
        self._pinned = own.totals_at(self.step)
        return results(merge_by_name(call.totals_at(self.step) for call in calls))
