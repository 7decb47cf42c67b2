"""The classic running mean."""

import math
import time
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

from distlog.meters import inputs
from distlog.meters.calls import LogCall, capture
from distlog.meters.host import HostCopy
from distlog.record.values import Number
from distlog.transport.collective import Group, gather_states


class AverageState(NamedTuple):
    val: Number | None  # None before the first update
    n: Number  # the weight that came with `val`
    sum: Number
    weight: Number


class _UpToDate:
    """An attribute that first takes in the values still on their way from a GPU."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._field = f"_{name}"

    def __get__(self, meter: "AverageMeter | None", owner: type) -> Any:
        if meter is None:
            return self
        meter._catch_up(wait=True)
        value = getattr(meter, self._field)
        return 0 if value is None else value

    def __set__(self, meter: "AverageMeter", value: Any) -> None:
        meter._catch_up(wait=True)
        setattr(meter, self._field, value)


class AverageMeter:
    """The latest value, and the mean weighted by `n`. Updating never waits for a GPU; reading does.

    Over ranks, sums and counts add, and `val` is the weighted mean of the ranks' latest values.
    """

    val = _UpToDate()
    sum = _UpToDate()
    count = _UpToDate()

    def __init__(self) -> None:
        self._clear()
        self.reset()  # subclasses override it

    def reset(self) -> None:
        self._clear()

    def _clear(self) -> None:
        self._val: Number | None = None
        self._n: Number = 0
        self._sum: Number = 0
        self._count: Number = 0
        self._pending: deque[LogCall] = deque()

    def update(self, val: Any, n: Any = 1) -> None:
        """Add `val`, the mean over `n` samples. With `n=0`, only `val` changes."""
        if type(val) is float and type(n) is int and n > 0 and not self._pending:
            self._val = val
            self._n = n
            self._sum += val * n
            self._count += n
        else:
            self.add_named("val", val, n)

    def add_named(self, name: str, val: Any, n: Any) -> None:
        """`update`, with errors that call the value `name`."""
        self._pending.append(capture({name: val}, n, "mean"))
        self._catch_up(wait=False)

    def _catch_up(self, *, wait: bool) -> None:
        while self._pending:
            if self._pending[0].arrived():
                call = self._pending.popleft()
                values = call.values()
                n = inputs.weight(call.n.values[0], values) if isinstance(call.n, HostCopy) else call.n
                self._add(next(iter(values.values())), n)
            elif wait:
                time.sleep(1e-4)
            else:
                return

    def _add(self, val: Number, n: Any) -> None:
        self._val, self._n = val, n
        if n:  # the mean of an empty batch is NaN, which a weight of 0 would not cancel
            self._sum += val * n
            self._count += n

    @property
    def avg(self) -> float:
        return float(self.sum / self.count) if self.count else 0.0

    @avg.setter
    def avg(self, value: float) -> None:
        # Scripts that reduce `sum` and `count` themselves assign their quotient next.
        if not math.isclose(value, self.avg):
            self.sum = value * self.count

    def __str__(self) -> str:
        if self.count:
            return f"{self.val:.4f} ({self.avg:.4f})"
        return f"{self.val:g}" if isinstance(self.val, float) else str(self.val)

    def tb_log(self, tb_logger: Any, name: str, step: int | None = None) -> None:
        if self.state().val is not None:
            tb_logger.log_value(name, self.val, step=step)

    def all_reduce(self, group: Group = None) -> "AverageMeter":
        """Wait for every rank of `group`, and return a new meter that holds the values of all."""
        return AverageMeter().take(gather_states("AverageMeter", self.state(), AverageState, group))

    def state(self) -> AverageState:
        self._catch_up(wait=True)
        return AverageState(self._val, self._n, self._sum, self._count)

    def take(self, states: Sequence[AverageState]) -> "AverageMeter":
        """Become the merge of `states`, which are in rank order."""
        self._sum = sum(state.sum for state in states)
        self._count = sum(state.weight for state in states)
        self._n = sum(state.n for state in states)
        latest = [(state.val, state.n) for state in states if state.val is not None]
        weighed = [(val, n) for val, n in latest if n]
        if len(weighed) > 1:
            self._val = sum(val * n for val, n in weighed) / self._n
        elif latest:
            self._val = (weighed or latest)[0][0]
        return self

    def __getstate__(self) -> dict[str, Any]:
        self._catch_up(wait=True)
        return {**vars(self), "_pending": deque()}
