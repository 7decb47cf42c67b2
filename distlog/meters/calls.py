"""One call of `log` or `histogram`: checked, and with its values as they were at that moment."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from distlog import torch_internals
from distlog.meters import inputs
from distlog.meters.host import HostCopy
from distlog.meters.keys import REDUCTIONS
from distlog.record.values import Number, Reduce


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

    numbers: dict[str, Number] = {}
    # Tensors that stack without a change of dtype, which would round them.
    alike: dict[object, dict[str, torch.Tensor]] = {}
    for name, value in values.items():
        if type(value) is not float and type(value) is not torch.Tensor:
            value = inputs.scalar(name, value)
        if type(value) is float or type(value) is int:
            numbers[name] = value
        else:
            alike.setdefault((value.dtype, value.device, value.layout, value.ndim), {})[name] = value
    tensors = [(list(group), _copy(group)) for group in alike.values()]
    return LogCall(reduce, numbers, tensors, _copy({"n": n}) if isinstance(n, torch.Tensor) else n)


def _copy(group: dict[str, torch.Tensor]) -> HostCopy:
    """One kernel copies them all, so that a later in-place update or graph replay changes nothing."""
    for name, tensor in group.items():
        if tensor.numel() != 1:
            raise inputs.not_a_scalar(name, tuple(tensor.shape))
    inputs.check_readable(name, tensor)
    with torch_internals.without_autocast():  # under which `stack` refuses some dtypes
        stacked = torch.stack(list(group.values())).detach()
    return HostCopy(stacked.view(-1) if tensor.ndim else stacked)
