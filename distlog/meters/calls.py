"""One call of `log` or `histogram`: checked, and with its values as they were at that moment."""

from collections.abc import Mapping
from operator import attrgetter, countOf
from typing import Any, NamedTuple

import torch
from msgspec import Struct

from distlog import torch_internals
from distlog.meters import inputs
from distlog.meters.host import HostCopy
from distlog.meters.keys import REDUCTIONS
from distlog.record.values import Number, Reduce

_Copies = list[tuple[list[str], HostCopy]]
_dtype = attrgetter("dtype")


class LogCall(Struct, gc=False):
    reduce: Reduce
    numbers: dict[str, Number]
    tensors: _Copies
    n: Number | HostCopy

    def arrived(self) -> bool:
        for _, copy in self.tensors:
            if not copy.arrived():
                return False
        return not isinstance(self.n, HostCopy) or self.n.arrived()

    def values(self) -> dict[str, Number]:
        values = dict(self.numbers)
        for names, copy in self.tensors:
            values.update(zip(names, copy.values, strict=True))
        return values


class HistogramCall(NamedTuple):
    name: str
    counted: HostCopy

    def arrived(self) -> bool:
        return self.counted.arrived()


def capture(values: Mapping[str, Any], n: Any, reduce: Reduce) -> LogCall:
    if type(values) is not dict:
        if not isinstance(values, Mapping):
            raise TypeError(f"log takes a mapping, as in log({{'loss': loss}}), not {type(values).__name__}")
        values = dict(values)
    if reduce not in REDUCTIONS:
        keys = ", ".join(map(repr, values))
        raise ValueError(f"reduce is {reduce!r} for {keys}: use one of {', '.join(REDUCTIONS)}")
    if type(n) is not int or not 0 <= n < 2**63:
        n = inputs.weight(n, values)
        if isinstance(n, torch.Tensor):
            n = HostCopy(_stack([n]))

    # Checking values that are all alike together costs a fraction of checking each.
    items = [*values.values()]
    if items and countOf(map(type, items), kind := type(items[0])) == len(items):
        if kind is float:
            return LogCall(reduce, values.copy(), [], n)
        if kind is torch.Tensor and (copy := _copy_alike(items)):
            return LogCall(reduce, {}, [([*values], copy)], n)
    return LogCall(reduce, *_sort_out(values), n)


def _copy_alike(tensors: list[torch.Tensor]) -> HostCopy | None:
    """None unless all are like the first. For shapes, devices and layouts, `stack` itself checks that."""
    first = tensors[0]
    if first.numel() != 1 or countOf(map(_dtype, tensors), first.dtype) != len(tensors):
        return None
    try:
        inputs.check_readable("", first)
        return HostCopy(_stack(tensors))
    except (AssertionError, RuntimeError, TypeError, ValueError):  # `_sort_out` copes, or names the key
        return None


def _sort_out(values: Mapping[str, Any]) -> tuple[dict[str, Number], _Copies]:
    numbers: dict[str, Number] = {}
    # Tensors that stack without a change of dtype, which would round them.
    alike: dict[object, dict[str, torch.Tensor]] = {}
    for name, value in values.items():
        if type(value) is not float:
            value = inputs.scalar(name, value)
        if type(value) is float or type(value) is int:
            numbers[name] = value
        else:
            alike.setdefault((value.dtype, value.device, value.layout, value.ndim), {})[name] = value
    for group in alike.values():
        inputs.check_readable(*next(iter(group.items())))
    return numbers, [(list(group), HostCopy(_stack(list(group.values())))) for group in alike.values()]


def _stack(tensors: list[torch.Tensor]) -> torch.Tensor:
    """One kernel copies them all, so that a later in-place update or graph replay changes nothing."""
    with torch_internals.guards.without_autocast_or_autograd:
        stacked = torch.stack(tensors)  # under autocast, this would refuse some dtypes
    return stacked.view(-1) if stacked.ndim > 1 else stacked
