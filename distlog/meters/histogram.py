"""Counts a tensor's values into the fixed buckets, on the tensor's own device."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from distlog.meters import inputs
from distlog.meters.buckets import EDGES, SLOTS, count_floats
from distlog.meters.host import HostCopy
from distlog.record.values import Histogram

# Counting widens to 64 bits, which must not multiply the memory that a large tensor takes.
_CHUNK = 1 << 22


def count(name: str, values: Any) -> HostCopy:
    """Start counting a tensor, an array or a list. `histogram_from` reads the result.

    That is the count of each slot, then for each piece its finite values' min, max, sum and sum of squares.
    """
    tensor = _as_tensor(name, values)
    inputs.check_readable(name, tensor)
    tensor = tensor.detach().flatten()
    if not tensor.is_cuda:
        tensor = tensor.cpu()  # MPS has no float64
    numpy_can_read = tensor.is_cpu and type(tensor) is torch.Tensor
    return HostCopy(_count_on_host(tensor) if numpy_can_read else _count_on_device(tensor))


def histogram_from(counted: Sequence[float]) -> Histogram:
    buckets = counted[1 : SLOTS - 1]
    counts = {index: int(buckets[index]) for index in itertools.compress(range(len(buckets)), buckets)}
    lows, highs, sums, squares = (counted[SLOTS + column :: 4] for column in range(4))
    low, high = min(lows, default=math.inf), max(highs, default=-math.inf)
    nonfinite = int(counted[0] + counted[SLOTS - 1])
    return Histogram(counts, low, high, sum(sums, 0.0), sum(squares, 0.0), nonfinite)


def _count_on_host(tensor: torch.Tensor) -> torch.Tensor:
    exact = torch.float32 if tensor.dtype == torch.float32 or tensor.itemsize < 4 else torch.float64
    parts = [count_floats(chunk.to(exact).numpy(force=True)) for chunk in tensor.split(_CHUNK)]
    counts, figures = zip(*parts, strict=True)
    return torch.from_numpy(np.concatenate([sum(counts), *figures]))


def _count_on_device(tensor: torch.Tensor) -> torch.Tensor:
    """Eleven kernels a chunk, none of whose sizes depends on the values: that would wait for the GPU."""
    edges, one = _constants(
        tensor.device, torch.cuda.current_stream(tensor.device) if tensor.is_cuda else None
    )
    chunks = tensor.split(_CHUNK) if len(tensor) else ()
    counted = tensor.new_zeros(SLOTS + 4 * len(chunks), dtype=torch.float64)
    for chunk, (low, high, total, squares) in zip(chunks, counted[SLOTS:].view(-1, 4), strict=True):
        wide = chunk.double().contiguous()
        counted.index_add_(0, torch.bucketize(wide, edges), one.expand(len(wide)))  # bincount would wait
        torch.amin(wide.nan_to_num(math.inf, math.inf, math.inf), 0, out=low)
        torch.amax(wide.nan_to_num(-math.inf, -math.inf, -math.inf), 0, out=high)
        finite = wide.nan_to_num(0, 0, 0)
        torch.sum(finite, 0, out=total)
        torch.sum(finite.square_(), 0, out=squares)
    return counted


@functools.cache
def _constants(device: torch.device, stream: object) -> tuple[torch.Tensor, torch.Tensor]:
    """The edges and a 1. Each stream has its own, or it could read them before they have arrived."""
    constants = torch.from_numpy(np.append(EDGES, 1))
    if stream is not None:
        constants = constants.pin_memory().to(device, non_blocking=True)
    return constants[:-1], constants[-1:]


def _as_tensor(name: str, values: Any) -> torch.Tensor:
    if isinstance(values, torch.Tensor):
        return inputs.local_tensor(name, values, shards_allowed=True)
    try:
        array = np.asarray(values)
        exact = np.float32 if array.dtype == np.float32 else np.float64
        return torch.from_numpy(array.astype(exact, order="C", casting="same_kind"))
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(f"{name!r} must be one tensor, array or list of real numbers") from None
