"""One call of `log` or `histogram`: checked, and with its values as they were at that moment."""

import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from distlog import torch_internals
from distlog.meters import inputs
from distlog.meters.host import HostCopy
from distlog.meters.keys import REDUCTIONS
from distlog.record.values import Number, Reduce

_Taken = tuple[dict[str, Number], list[tuple[list[str], HostCopy]]]
_kind = operator.attrgetter("dtype", "layout", "is_cpu")
_ON_CPU = {
    (dtype, torch.strided, True) for dtype in (torch.float32, torch.float64, torch.bfloat16, torch.int64)
}


class LogCall(NamedTuple):
    reduce: Reduce
    numbers: dict[str, Number]
    tensors: list[tuple[list[str], HostCopy]]
    n: Number | HostCopy

    def arrived(self) -> bool:
        weighed = not isinstance(self.n, HostCopy) or self.n.arrived()
        return weighed and all(copy.arrived() for _, copy in self.tensors)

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
    if type(values) is not dict and not isinstance(values, Mapping):
        raise TypeError(f"log takes a mapping, as in log({{'loss': loss}}), not {type(values).__name__}")
    if reduce not in REDUCTIONS:
        keys = ", ".join(map(repr, values))
        raise ValueError(f"reduce is {reduce!r} for {keys}: use one of {', '.join(REDUCTIONS)}")
    if type(n) is not int or not 0 <= n < 2**63:
        n = inputs.weight(n, values)

    numbers, tensors = _take_alike(values) or _sort_out(values)
    return LogCall(reduce, numbers, tensors, HostCopy(_stack([n])) if isinstance(n, torch.Tensor) else n)


def _take_alike(values: Mapping[str, Any]) -> _Taken | None:
    """The usual call, of tensors that are all alike. Checking them together costs half of checking each."""
    tensors = list(values.values())
    if set(map(type, tensors)) != {torch.Tensor}:
        return None
    kinds = set(map(_kind, tensors))
    try:
        if kinds <= _ON_CPU:  # reading them waits for nothing, and is cheaper than a stack
            return dict(zip(values, map(torch.Tensor.item, tensors), strict=True)), []
        if len(kinds) > 1 or tensors[0].numel() != 1:
            return None
        inputs.check_readable("", tensors[0])
        return {}, [(list(values), HostCopy(_stack(tensors)))]
    except (RuntimeError, TypeError, ValueError):  # `_sort_out` copes, or names the key
        return None


def _sort_out(values: Mapping[str, Any]) -> _Taken:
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
    with torch_internals.without_autocast(), torch_internals.without_autograd():
        stacked = torch.stack(tensors)  # under autocast, this would refuse some dtypes
    return stacked.view(-1) if stacked.ndim > 1 else stacked
