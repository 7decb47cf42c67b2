"""Checks the values and keys that the user logs, and copies tensors' values to the host.

The checks run at the call, so that a mistake raises where it was made. `Run` and the classic interface
share them, so an error message here must not name a method of either.
"""

import math
import numbers
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from distlog.schema.rows import REDUCTIONS
from distlog.schema.values import Number

MAX_KEYS = 50_000
MAX_KEY_LENGTH = 500
# This is far above any real count, and small enough that products and sums still convert to float.
_LARGEST_INTEGER = 2**256


def is_one_number(value: object) -> bool:
    """Whether `value` is a real Python or numpy number, or a real array or tensor of one element."""
    if isinstance(value, torch.Tensor):
        return value.numel() == 1 and not value.is_complex()
    if isinstance(value, np.ndarray | np.generic):
        return value.size == 1 and value.dtype.kind in "biuf"
    return isinstance(value, numbers.Real)


def to_float(name: str, value: Any) -> float:
    """Convert a number or a one-element tensor to a float. This waits for a tensor that is on a GPU."""
    checked = scalar(name, value)
    if isinstance(checked, torch.Tensor):
        check_readable(name, checked)
        checked = checked.detach()
    return float(checked)


def scalar(name: str, value: Any) -> Number | torch.Tensor:
    """Return `value` as a Python number or a plain one-element tensor, or raise an error that names it."""
    if isinstance(value, torch.Tensor):
        tensor = local_tensor(name, value, shards_allowed=False)
        if tensor.numel() != 1:
            raise _shape_error(name, tuple(tensor.shape))
        return tensor
    if isinstance(value, np.ndarray | np.generic):
        if value.size != 1:
            raise _shape_error(name, value.shape)
        value = math.nan if np.ma.is_masked(value) else value.item()
    if isinstance(value, numbers.Integral):
        if abs(int(value)) > _LARGEST_INTEGER:
            raise ValueError(f"{name!r} is an integer larger than 2**256: pass its logarithm, or a float")
        return int(value)
    if isinstance(value, numbers.Real):
        return float(value)
    advice = "convert it with float(), or print it" if isinstance(value, str) else "pass one number at a time"
    raise TypeError(
        f"{name!r} must be a real number or a one-element tensor, not {type(value).__name__}: {advice}"
    )


def flatten(values: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Join the keys of nested mappings with "/", and leave out the values that are None."""
    if len(prefix) > MAX_KEY_LENGTH:
        raise ValueError(f"the mappings under {prefix[:40]!r} are nested too deeply, or contain themselves")
    flat: dict[str, Any] = {}
    for key, value in values.items():
        # Inner keys are often numbers, such as the classes in `{"accuracy": {0: 0.9, 1: 0.7}}`.
        name = prefix + (key if isinstance(key, str) else str(key)) if prefix else key
        if isinstance(value, Mapping):
            inner = flatten(value, (name if isinstance(name, str) else str(name)) + "/")
        else:
            inner = {} if value is None else {name: value}
        if repeated := flat.keys() & inner.keys():
            raise ValueError(f"{min(repeated)!r} is given twice in one call: rename one of the two")
        flat |= inner
    return flat


def weight(n: Any, names: Any) -> Number | torch.Tensor:
    """Check `n`, the number of training samples behind the values of the keys `names`.

    A GPU tensor is returned unread, so its value must be checked later.
    """
    try:
        checked = scalar("n", n)
    except (TypeError, ValueError) as error:
        raise type(error)(bad_weight_message(f"not one number ({type(n).__name__})", names)) from error
    if isinstance(checked, torch.Tensor):
        check_readable("n", checked)
        if not checked.is_cpu:
            return checked
        checked = checked.item() * 1  # turns a bool into an int
    if not 0 <= checked < math.inf:
        raise ValueError(bad_weight_message(checked, names))
    return checked


def bad_weight_message(n: object, names: Iterable[str]) -> str:
    return f"n is {n} for {', '.join(map(repr, names))}: pass the number of samples, finite and at least 0"


def local_tensor(name: str, tensor: torch.Tensor, *, shards_allowed: bool) -> torch.Tensor:
    """Return this rank's local tensor of a DTensor. Any other tensor is returned unchanged.

    Raise an error for a partial DTensor, and for a sharded DTensor unless `shards_allowed`.
    """
    dtensor_module = sys.modules.get("torch.distributed.tensor")
    if dtensor_module is None or not isinstance(tensor, dtensor_module.DTensor):
        return tensor
    for dimension, placement in enumerate(tensor.placements):
        whole = placement.is_replicate() or tensor.device_mesh.size(dimension) == 1
        if not whole and (placement.is_partial() or not shards_allowed):
            raise ValueError(
                f"{name!r} is a {'partial' if placement.is_partial() else 'sharded'} DTensor, so this rank "
                "holds only a piece of it: pass .full_tensor(), called on every rank, or .to_local()"
            )
    local: torch.Tensor = tensor.detach().to_local()
    return local


def check_readable(name: str, tensor: torch.Tensor) -> None:
    """Raise an error if the tensor's values cannot be read as real numbers at this moment."""
    if tensor.is_complex():
        raise TypeError(f"{name!r} is complex: pass its .abs(), .real or .imag")
    if tensor.is_meta:
        raise ValueError(f"{name!r} is on the meta device, so it has no value: pass a real tensor")
    if tensor.layout != torch.strided or tensor.is_quantized:
        raise TypeError(f"{name!r} is a sparse or quantized tensor: pass its .to_dense() or .dequantize()")
    if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            f"{name!r} has no value while a CUDA graph is being captured: log it after graph.replay()"
        )


class Keys:
    """The keys that one rank has logged. Each key keeps the reduction with which it was first logged."""

    def __init__(self) -> None:
        self._by_kind: dict[str, set[str]] = {kind: set() for kind in (*REDUCTIONS, "histogram")}
        self._latest: tuple[list[str], str] = [], ""

    def register(self, names: list[str], kind: str) -> None:
        """Register keys as `kind`, a reduction or "histogram". An invalid key raises, and none is added."""
        if (names, kind) != self._latest:  # comparing is faster than looking up each key
            if not self._by_kind[kind].issuperset(names):
                self._add(names, kind)
            self._latest = names, kind

    def _add(self, names: list[str], kind: str) -> None:
        known = self._by_kind[kind]
        new = [name for name in names if name not in known]
        for name in new:
            self._check(name, kind)
        if sum(map(len, self._by_kind.values())) + len(new) > MAX_KEYS:
            raise ValueError(
                f"{new[-1]!r} exceeds the limit of {MAX_KEYS:,} keys: keep steps and ids out of key names"
            )
        known.update(new)

    def _check(self, name: object, kind: str) -> None:
        if not isinstance(name, str):
            raise TypeError(f"a key must be a string, not {name!r}")
        if not 0 < len(name) <= MAX_KEY_LENGTH:
            raise ValueError(
                f"the key {name[:40]!r} must have 1 to {MAX_KEY_LENGTH} characters, not {len(name)}"
            )
        if not name.isprintable():
            raise ValueError(f"the key {name!r} has a character that cannot be printed: remove it")
        for earlier, names in self._by_kind.items():
            if name in names:
                raise ValueError(
                    f"{name!r} was logged as {earlier} and cannot also be logged as {kind}: use another key"
                )


class PinnedCopy:
    """An asynchronous copy of a CUDA tensor into pinned memory, which costs one launch and one event.

    Only the training thread may use or free it, because a CUDA call from another thread can break a graph
    capture, and freeing pinned memory is such a call.
    """

    __slots__ = ("_event", "tensor")

    def __init__(self, source: torch.Tensor) -> None:
        self.tensor, self._event = source.to("cpu", non_blocking=True), torch.cuda.Event()
        self._event.record(torch.cuda.current_stream(source.device))

    def arrived(self) -> bool:
        return not torch.cuda.is_current_stream_capturing() and self._event.query()


class HostCopy:
    """Copies a one-dimensional tensor to the host. The result is in `values` once `arrived()` is True.

    On CUDA the values arrive when the stream reaches the copy. A tensor on any other device is read at once.
    """

    __slots__ = ("_in_flight", "values")

    def __init__(self, tensor: torch.Tensor) -> None:
        self.values: list[Any] = []
        self._in_flight = PinnedCopy(tensor) if tensor.is_cuda else None
        if self._in_flight is None:
            try:
                self.values = tensor.tolist()
            except RuntimeError:  # torch 2.8 raises this inside a transform such as `torch.func.grad`
                self.values = [value.item() for value in tensor]

    def arrived(self) -> bool:
        """Until this has returned True, only the training thread may call it."""
        if self._in_flight and self._in_flight.arrived():
            self.values, self._in_flight = self._in_flight.tensor.tolist(), None
        return self._in_flight is None


def _shape_error(name: str, shape: tuple[int, ...]) -> ValueError:
    return ValueError(
        f"{name!r} has shape {shape}, but must have one element: "
        "reduce it first, for example with .mean(), or log it as a histogram"
    )
