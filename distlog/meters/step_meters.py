"""Captures the values of `log` and `histogram` calls, and accumulates them over one step of one rank."""

import math
from collections.abc import Mapping, Sequence
from itertools import takewhile
from operator import attrgetter, countOf, methodcaller
from typing import Any, NamedTuple

import torch
from msgspec import Struct, field, structs

from distlog.meters import inputs
from distlog.meters.histogram import histogram_from
from distlog.meters.inputs import HostCopy
from distlog.schema.merging import size_of_histograms
from distlog.schema.rows import REDUCTIONS
from distlog.schema.totals import Totals, layout_of, merge_totals, pack_float
from distlog.schema.values import (
    BUCKET_LIMITS,
    STORED_REDUCTIONS,
    Histogram,
    Number,
    Reduce,
    Reduction,
    Total,
)
from distlog.utils import torch_internals

# Accumulating is left to the reporter's thread, unless a step has more calls than this, or a call has more
# values. Arrays take an eighth of the memory of Python numbers.
_MAX_PENDING = 256
_MAX_UNMERGED_VALUES = 1 << 17
_STEP_BYTES, _CALL_BYTES, _NUMBER_BYTES = 1000, 300, 60  # estimates of memory
_CODES = {reduce: bytes([code]) for code, reduce in enumerate(STORED_REDUCTIONS)}
_dtype, _size, _arrived = attrgetter("dtype"), attrgetter("size"), methodcaller("arrived")
_is_cpu, _ndim = attrgetter("is_cpu"), attrgetter("ndim")
_plain_str = str.__str__  # converts a str subclass, such as an enum member, to its text


class LogCall(Struct, gc=False):
    """A snapshot of the arguments of one `log` call. Its tensors may still be on their way to the host."""

    reduce: Reduction
    keys: list[str]  # those of the `numbers`, and then those of the values in the `copies`
    numbers: list[Number]
    copies: Sequence[HostCopy]
    n: Number | HostCopy

    @property
    def size(self) -> int:
        return _CALL_BYTES + _NUMBER_BYTES * len(self.keys)

    def arrived(self) -> bool:
        for copy in self.copies:
            if not copy.arrived():
                return False
        return type(self.n) is not HostCopy or self.n.arrived()

    def names_and_values(self) -> tuple[list[str], list[Number]]:
        values = self.numbers
        for copy in self.copies:
            values = values + copy.values
        return self.keys, values


class HistogramCall(NamedTuple):
    """The key of one `histogram` call, and the bucket counts of its values, from `histogram.count`."""

    name: str
    counted: HostCopy
    size: int = 16 * len(BUCKET_LIMITS)

    def arrived(self) -> bool:
        return self.counted.arrived()


class Accumulated(Struct, frozen=True):
    """The result of some calls. A key can be in several of `totals`, until `merge_totals` merges them."""

    totals: list[Totals]
    histograms: dict[str, Histogram]
    internal_warnings: set[str]
    size: int = 0

    def arrived(self) -> bool:
        return True


_Item = LogCall | HistogramCall | Accumulated


class StepMeters(Struct, eq=False):
    """Everything that one rank logs during one step.

    Each change is a single operation on `_items`, so an interrupt cannot lose or repeat a value.
    """

    _rank: int = 0
    _items: list[_Item] = field(default_factory=list)

    def add(self, call: LogCall | HistogramCall) -> None:
        self._items.append(call)
        if len(self._items) > _MAX_PENDING or (type(call) is LogCall and len(call.keys) > _MAX_PENDING):
            self._compact()

    @property
    def is_empty(self) -> bool:
        return not self._items

    def size_on_host(self) -> int:
        """Return an estimate of the step's memory in bytes, or 0 until all values have reached the host."""
        size = _STEP_BYTES
        for item in self._items:
            if not item.arrived():
                return 0
            size += item.size
        return size

    def copy(self) -> "StepMeters":
        return StepMeters(self._rank, [*self._items])

    def followed_by(self, later: "StepMeters") -> "StepMeters":
        """Return the values of both steps as those of one."""
        both = StepMeters(self._rank, self._items + later._items)
        if len(both._items) > _MAX_PENDING or later.size_on_host() > _NUMBER_BYTES * _MAX_PENDING:
            both._compact()
        return both

    def arrived(self) -> bool:
        """Whether all values have reached the host. After that, any thread may use this object."""
        return all(map(_arrived, self._items))

    def accumulate(self) -> Accumulated:
        """Return the result of all calls, whose values must have arrived."""
        return _accumulate(self._items, self._rank)

    def totals(self) -> dict[str, Total]:
        return merge_totals([self.accumulate().totals])[0].to_dict()

    def _compact(self) -> None:
        """Replace the calls whose values have reached the host by their result."""
        items = self._items
        arrived = list(takewhile(_arrived, items))
        if not arrived or (len(arrived) == 1 and type(arrived[0]) is Accumulated):
            return
        totals, histograms, warnings, _ = structs.astuple(_accumulate(arrived, self._rank))
        if len(totals) > _MAX_PENDING or sum(map(len, totals)) > _MAX_UNMERGED_VALUES:
            totals = merge_totals([totals])
        size = sum(map(_size, totals)) + _CALL_BYTES * len(totals) + size_of_histograms(histograms)
        result = Accumulated(totals, histograms, warnings, size)
        if self._items is items:  # otherwise a signal handler that logged has done this meanwhile
            self._items = [result, *items[len(arrived) :]]


def _accumulate(items: list[_Item], rank: int) -> Accumulated:
    result = Accumulated([], {}, set())
    calls: list[LogCall] = []
    for item in items:
        if isinstance(item, LogCall):
            calls.append(item)
            continue
        if isinstance(item, Accumulated):
            result.totals.extend([*_to_totals(calls, rank, result.internal_warnings), *item.totals])
            result.internal_warnings.update(item.internal_warnings)
            calls, histograms = [], item.histograms
        else:
            histograms = {_plain_str(item.name): histogram_from(item.counted.values)}
        for name, new in histograms.items():
            result.histograms[name] = result.histograms[name].merge(new) if name in result.histograms else new
    result.totals.extend(_to_totals(calls, rank, result.internal_warnings))
    return result


def _to_totals(calls: list[LogCall], rank: int, warnings: set[str]) -> list[Totals]:
    """Concatenate the values of the calls. Return one `Totals`, or none if there are no values."""
    names: list[str] = []
    values: list[Number] = []
    reduces, weights = [], []
    for call in calls:
        own_names, own_values = call.names_and_values()
        n: Number = 1
        if call.reduce == "mean":
            n = call.n.values[0] * 1 if isinstance(call.n, HostCopy) else call.n
            if not 0 <= n < math.inf:
                reason = inputs.bad_weight_message("negative or not finite", own_names)
                warnings.add(f"logged values were left out because {reason}")
            # With no samples there is nothing to average, and the mean of an empty batch is NaN.
            if not 0 < n < math.inf:
                continue
        names += own_names
        values += own_values if n == 1 else [value * n for value in own_values]
        reduces.append(_CODES[call.reduce] * len(own_names))
        weights.append(pack_float(n) * (len(own_names) if len(calls) > 1 else 1))  # one stands for all
    if not names:
        return []
    layout = layout_of(tuple(names), b"".join(reduces))
    return [Totals.from_numbers(layout, values, b"".join(weights), pack_float(rank))]


def capture(values: Mapping[str, Any], n: Any, reduce: Reduce, nested: bool = True) -> LogCall:
    """Check the arguments of a `log` call, and take a snapshot of them without waiting for the GPU.

    Unless `nested`, a value that is None or a mapping is an error.
    """
    if type(values) is not dict:
        if not isinstance(values, Mapping):
            raise TypeError(f"log takes a mapping, as in log({{'loss': loss}}), not {type(values).__name__}")
        values = dict(values)
    if reduce not in REDUCTIONS:
        keys = ", ".join(map(repr, values))
        raise ValueError(f"unknown reduce={reduce!r} for {keys}: use one of {', '.join(REDUCTIONS)}")
    if type(n) is not int or not 0 <= n < 2**63:
        n = inputs.weight(n, values)
        if isinstance(n, torch.Tensor):
            n = HostCopy(_stack([n]))

    # Fast path: checking values of one type together costs a fraction of checking them one by one.
    items = [*values.values()]
    if items and countOf(map(type, items), value_type := type(items[0])) == len(items):
        if value_type is float:
            return LogCall(reduce, [*values], items, (), n)
        if value_type is torch.Tensor and (numbers := _read_cpu_scalars(items)):
            return LogCall(reduce, [*values], numbers, (), n)
        if value_type is torch.Tensor and (copy := _copy_uniform(items)):
            return LogCall(reduce, [*values], [], [copy], n)
    if nested and any(item is None or isinstance(item, Mapping) for item in items):
        values = inputs.flatten(values)
    return LogCall(reduce, *_capture_mixed(values), n)


def _read_cpu_scalars(tensors: list[torch.Tensor]) -> list[Number] | None:
    """Read the tensors one by one. Return None unless all are real CPU tensors without dimensions.

    After a training step the caches are cold, and a `torch.stack` would take three times as long.
    """
    if not all(map(_is_cpu, tensors)) or any(map(_ndim, tensors)):
        return None
    try:
        numbers: list[Any] = [*map(torch.Tensor.tolist, tensors)]  # unlike `item`, it rejects sparse tensors
    except RuntimeError:
        return None
    return None if complex in map(type, numbers) else numbers


def _copy_uniform(tensors: list[torch.Tensor]) -> HostCopy | None:
    """Copy one-element tensors together. Return None if they differ in dtype, shape, device or layout."""
    first = tensors[0]
    if first.numel() != 1 or countOf(map(_dtype, tensors), first.dtype) != len(tensors):
        return None
    try:
        inputs.check_readable("", first)
        return HostCopy(_stack(tensors))  # `torch.stack` checks the shapes, devices and layouts
    except (AssertionError, RuntimeError, TypeError, ValueError):
        return None  # `_capture_mixed` then either succeeds, or raises an error that names the key


def _capture_mixed(values: Mapping[str, Any]) -> tuple[list[str], list[Number], list[HostCopy]]:
    """Check values one by one. Return the keys, the numbers, and a copy of each group of similar tensors."""
    numbers: dict[str, Number] = {}
    # Stacking tensors of different dtypes would round some of them.
    groups: dict[object, dict[str, torch.Tensor]] = {}
    for name, value in values.items():
        if type(value) is not float:
            value = inputs.scalar(name, value)
        if type(value) is float or type(value) is int:
            numbers[name] = value
        else:
            groups.setdefault((value.dtype, value.device, value.layout, value.ndim), {})[name] = value
    keys = [*numbers]
    for group in groups.values():
        inputs.check_readable(*next(iter(group.items())))
        keys += group
    return keys, [*numbers.values()], [HostCopy(_stack([*group.values()])) for group in groups.values()]


def _stack(tensors: list[torch.Tensor]) -> torch.Tensor:
    """Copy the tensors with one kernel, so that a later in-place update or graph replay has no effect."""
    with torch_internals.guards.without_autocast_or_autograd:
        stacked = torch.stack(tensors)  # under autocast, this would reject some dtypes
    return stacked.view(-1) if stacked.ndim > 1 else stacked
