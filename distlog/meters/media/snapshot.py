"""What all kinds of media share: the copy that a call takes, and the limit on its size."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from distlog.meters import inputs

MAX_INPUT_BYTES = 128 << 20
Array = torch.Tensor | NDArray[Any]
_NUMPY_FLOATS = (torch.float16, torch.float32, torch.float64)


class TooLargeError(Exception):
    """An item is over a limit. A size can depend on the data, so this becomes a warning, and not an error."""


class ArrayCopy:
    """As `HostCopy`, for many values: `array` has them once `arrived()` is True."""

    def __init__(self, source: Array) -> None:
        self.array: NDArray[Any] = np.empty(0)
        self._in_flight: inputs.PinnedCopy | None = None
        if isinstance(source, np.ndarray):
            self.array = source.copy(order="K")
            return
        tensor = source.detach()
        must_widen = tensor.is_floating_point() and tensor.dtype not in _NUMPY_FLOATS
        tensor = tensor.float() if must_widen else tensor.clone()
        if tensor.is_cuda:
            self._in_flight = inputs.PinnedCopy(tensor)
        else:
            self.array = tensor.numpy(force=True)

    def arrived(self) -> bool:
        """Only the training thread may call this. It also frees the pinned memory, which is a CUDA call."""
        if (in_flight := self._in_flight) and in_flight.arrived():
            self.array, self._in_flight = in_flight.tensor.numpy().copy(order="K"), None
        return self._in_flight is None


class Snapshot(NamedTuple):
    """The arguments of one call. Any thread may call `encode`, once all of `copies` have arrived."""

    encode: Callable[[], bytes]
    size: int  # an estimate of its memory, in bytes
    copies: Sequence[ArrayCopy] = ()


def as_array(name: str, value: Any, expected: str) -> Array:
    """Return `value` as a tensor or an array of real numbers, or raise an error that names it."""
    if isinstance(value, torch.Tensor):
        return readable_tensor(name, value)
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError):
        array = np.array(None)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name!r} must be {expected}, not this {type(value).__name__}")
    return array


def readable_tensor(name: str, tensor: torch.Tensor) -> torch.Tensor:
    tensor = inputs.local_tensor(name, tensor, shards_allowed=False)
    inputs.check_readable(name, tensor)
    return tensor.detach()


def check_size(amount: int, limit: int, unit: str) -> None:
    if amount > limit:
        raise TooLargeError(f"it has more than {limit:,} {unit}")
