"""The classic meter for arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from distlog.classic.average_meter import AverageMeter, AverageState
from distlog.meters import inputs
from distlog.transport.collective import Group, gather_states

StatisticState = dict[str, AverageState]
_STATISTICS: dict[str, Any] = {"mu": np.mean, "med": np.median, "std": np.std, "min": np.min, "max": np.max}


class StatisticMeter:
    """Five statistics of each array, each in an `AverageMeter`, and merged over ranks as those are."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.mu, self.med, self.std, self.min, self.max = (AverageMeter() for _ in _STATISTICS)

    def update(self, val: Any, n: Any = None) -> None:
        """Add the finite entries of `val`. They weigh as much as their number, or `n` if that is less."""
        self.add_named("val", val, n)

    def add_named(self, name: str, val: Any, n: Any) -> None:
        """`update`, with errors that call the value `name`."""
        entries = _entries(name, val)
        finite = entries[np.isfinite(entries)]
        weight: Any = finite.size if n is None else inputs.weight(n, [name])
        if finite.size:
            for statistic, compute in _STATISTICS.items():
                getattr(self, statistic).update(float(compute(finite)), min(weight, finite.size))

    def __str__(self) -> str:
        return f"mu:{self.mu}|med:{self.med}"

    def tb_log(self, tb_logger: Any, name: str, step: int | None = None) -> None:
        for statistic in _STATISTICS:
            getattr(self, statistic).tb_log(tb_logger, f"{name}_{statistic}", step=step)

    def all_reduce(self, group: Group = None) -> "StatisticMeter":
        """Wait for every rank of `group`, and return a new meter that holds the values of all."""
        return StatisticMeter().take(gather_states("StatisticMeter", self.state(), StatisticState, group))

    def state(self) -> StatisticState:
        return {statistic: getattr(self, statistic).state() for statistic in _STATISTICS}

    def take(self, states: Sequence[StatisticState | AverageState]) -> "StatisticMeter":
        """Become the merge of `states`. An `AverageMeter`'s values count as arrays of one entry."""
        full = [state if isinstance(state, dict) else _of_single_entries(state) for state in states]
        for statistic in _STATISTICS:
            getattr(self, statistic).take([state[statistic] for state in full])
        return self


def _of_single_entries(state: AverageState) -> StatisticState:
    no_spread = state._replace(val=None if state.val is None else 0.0, sum=0.0)
    return {**dict.fromkeys(_STATISTICS, state), "std": no_spread}


def _entries(name: str, val: Any) -> npt.NDArray[np.float64]:
    try:
        array = np.ma.asarray(_on_host(name, val))
        return np.ma.compressed(array.astype(np.float64, casting="same_kind"))
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name!r} must be a tensor, an array or a list of real numbers: {error}") from None


def _on_host(name: str, val: Any) -> Any:
    if isinstance(val, torch.Tensor):
        tensor = inputs.local_tensor(name, val, shards_allowed=True)
        inputs.check_readable(name, tensor)
        return tensor.detach().cpu().double().numpy()
    return [_on_host(name, item) for item in val] if isinstance(val, list | tuple) else val
