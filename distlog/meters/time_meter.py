"""The classic meter of recent times."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from distlog.meters import inputs
from distlog.transport.collective import Group, gather_states

TimeState = tuple[int, list[float]]  # k, and the times from the oldest on


class TimeMeter:
    """The last `k` times. `vals` is a ring that grows to `k` slots, and `i` is the next slot to fill."""

    def __init__(self, k: int = 1000) -> None:
        if not hasattr(k, "__index__") or k < 1:
            raise ValueError(f"k must be a whole number of 1 or more, not {k!r}")
        self.k = int(k)
        self.reset()

    def reset(self) -> None:
        self.vals: list[float] = []
        self.i = 0

    def update(self, val: Any) -> None:
        if type(val) is not float:
            val = inputs.scalar("val", val)
            if isinstance(val, torch.Tensor):
                inputs.check_readable("val", val)
                val = val.detach()
        self.vals[self.i : self.i + 1] = [float(val)]
        self.i = (self.i + 1) % self.k

    @property
    def mu(self) -> float:
        return sum(self.vals) / len(self.vals) if self.vals else 0.0

    def __str__(self) -> str:
        return f"{self.mu:.4f} +- {np.std(self.vals or [0]):.2f}"

    def tb_log(self, tb_logger: Any, name: str, step: int | None = None) -> None:
        if self.vals:
            tb_logger.log_value(name, self.vals[self.i - 1], step=step)

    def all_reduce(self, group: Group = None) -> "TimeMeter":
        """Wait for every rank of `group`, and return a new meter that holds the times of all."""
        return TimeMeter.merged(gather_states("TimeMeter", self.state(), TimeState, group))

    def state(self) -> TimeState:
        return self.k, self.vals[self.i :] + self.vals[: self.i]

    @staticmethod
    def merged(states: Sequence[TimeState]) -> "TimeMeter":
        """The rings joined into one. The latest time is that of the lowest rank that has any."""
        meter = TimeMeter(sum(k for k, _ in states))
        meter.vals = [time for _, times in reversed(states) for time in times]
        meter.i = len(meter.vals) % meter.k
        return meter
