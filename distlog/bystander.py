"""What stands in for the Recorder when distlog is turned off: no thread, link or file."""

from pathlib import Path

import torch

from distlog.collector.options import Options
from distlog.meters.calls import HistogramCall, LogCall
from distlog.meters.step_meters import StepMeters
from distlog.record.values import Number, Total, merge_by_name
from distlog.transport.collective import gather_states
from distlog.world import World


class Bystander:
    """It keeps the step's values, since a script may decide by `all_reduce` when to stop or what to save."""

    def __init__(self, options: Options, world: World) -> None:
        self.world = world
        self.step = options.start_step or 0
        self._dir = options.dir
        self._meters = StepMeters(world.rank)

    @property
    def dir(self) -> Path:
        if self.world.rank == 0:  # a script that asks is about to save something there
            self._dir.mkdir(parents=True, exist_ok=True)
        return self._dir

    def add(self, call: LogCall | HistogramCall) -> None:
        self._meters.add(call)

    def end_step(self, _lap: object) -> None:
        self._meters, self.step = StepMeters(self.world.rank), self.step + 1

    def all_reduce(self, _timeout: float) -> dict[str, Number]:
        if not self._meters.arrived():
            torch.cuda.synchronize()
        self._meters.add_up()
        by_rank = gather_states("Run", self._meters.totals, dict[str, Total], None)
        return {name: total.result for name, total in merge_by_name(by_rank).items()}
