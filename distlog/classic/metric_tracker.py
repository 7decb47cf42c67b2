"""The classic means of a fixed set of keys."""

import math
from collections.abc import Iterable
from typing import Any

from distlog.classic.average_meter import AverageMeter, AverageState
from distlog.record.values import Number
from distlog.training.writing import is_writer
from distlog.transport.collective import Group, gather_states


class _MeanWithoutNan(AverageMeter):
    def _add(self, val: Number, n: Any) -> None:
        if not math.isnan(val):
            super()._add(val, n)


class MetricTracker:
    """Weighted means by key. A NaN stands for "no value in this batch", and is left out."""

    def __init__(self, keys: Iterable[str], writer: Any = None) -> None:
        names = list(keys) if isinstance(keys, Iterable) and not isinstance(keys, str) else None
        if names is None or not all(isinstance(name, str) for name in names):
            raise TypeError(f"keys must be a list of strings, as in ['loss', 'acc'], not {keys!r}")
        self.writer = writer
        self._meters = {name: _MeanWithoutNan() for name in names}

    def reset(self) -> None:
        for meter in self._meters.values():
            meter.reset()

    def update(self, key: str, value: Any, n: Any = 1) -> None:
        self._meter(key).add_named(key, value, n)

    def avg(self, key: str) -> float:
        return self._meter(key).avg

    def result(self) -> dict[str, float]:
        return {key: meter.avg for key, meter in self._meters.items()}

    def update_writer(self, key: str) -> None:
        """On global rank 0, pass the mean of `key` to the writer, if there is one."""
        meter = self._meter(key)
        if self.writer is not None and is_writer():
            self.writer.add_scalar(key, meter.avg)

    def all_reduce(self, group: Group = None) -> "MetricTracker":
        """Wait for every rank of `group`, and return a new tracker with the keys and values of all."""
        ours = {key: meter.state() for key, meter in self._meters.items()}
        ranks = gather_states("MetricTracker", ours, dict[str, AverageState], group)
        merged = MetricTracker([key for states in ranks for key in states], self.writer)
        for key, meter in merged._meters.items():
            meter.take([states[key] for states in ranks if key in states])
        return merged

    def _meter(self, key: str) -> AverageMeter:
        if key not in self._meters:
            raise KeyError(f"{key!r} is not one of this tracker's keys, {list(self._meters)}")
        return self._meters[key]
