"""The classic set of meters, made as their keys appear."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from distlog.classic.average_meter import AverageMeter, AverageState
from distlog.classic.statistic_meter import StatisticMeter, StatisticState
from distlog.training.options import option
from distlog.transport.collective import Group, gather_states

_State = AverageState | StatisticState


class LogCollector:
    """A `StatisticMeter` for each key that gets arrays, and an `AverageMeter` for each other key."""

    def __init__(self, opt: Any = None) -> None:
        keys = option(opt, "log_keys")
        keys = ["all"] if keys is None else keys.split(",") if isinstance(keys, str) else keys
        if not isinstance(keys, list | tuple) or not all(isinstance(key, str) for key in keys):
            raise TypeError(f"opt.log_keys must be 'all' or names, as in 'loss,acc', not {keys!r}")
        self.log_keys = [key.strip() for key in keys if key.strip()]
        self.reset()

    def reset(self) -> None:
        self.meters: dict[str, AverageMeter | StatisticMeter] = {}

    def update(self, k: str, v: Any, n: Any = None, log_scale: bool = False, bins: int = 100) -> None:
        """Add `v` to the meter `k`. `log_scale` and `bins` are ignored."""
        if not isinstance(k, str):
            raise TypeError(f"k must be a string, not {k!r}")
        meter = self.meters.get(k) or AverageMeter()
        if isinstance(meter, AverageMeter) and _is_array(v):
            # A batch of one sample looks like a scalar, so a key can turn out to hold arrays later.
            meter = StatisticMeter().take([meter.state()])
        meter.add_named(k, v, 1 if n is None and isinstance(meter, AverageMeter) else n)
        self.meters[k] = meter

    def __str__(self) -> str:
        shown = [k for k in self.meters if k in self.log_keys or "all" in self.log_keys]
        return "  ".join(f"{k}: {self.meters[k]}" for k in shown)

    def tb_log(self, tb_logger: Any, prefix: str = "", step: int | None = None) -> None:
        for k, meter in self.meters.items():
            meter.tb_log(tb_logger, prefix + k, step=step)

    def all_reduce(self, group: Group = None) -> "LogCollector":
        """Wait for every rank of `group`, and return a new collector with the keys and values of all."""
        ours = {k: meter.state() for k, meter in self.meters.items()}
        ranks = gather_states("LogCollector", ours, dict[str, _State], group)
        merged = LogCollector({"log_keys": self.log_keys})
        for k in dict.fromkeys(k for states in ranks for k in states):
            merged.meters[k] = _merged([states[k] for states in ranks if k in states])
        return merged


def _is_array(v: Any) -> bool:
    if isinstance(v, torch.Tensor):
        return v.numel() != 1
    return isinstance(v, list | tuple) or (isinstance(v, np.ndarray) and v.ndim > 0)


def _merged(states: Sequence[Any]) -> AverageMeter | StatisticMeter:
    arrays = any(isinstance(state, dict) for state in states)
    return (StatisticMeter() if arrays else AverageMeter()).take(states)
