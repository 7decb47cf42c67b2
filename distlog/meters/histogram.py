"""Counts a tensor's values into the fixed buckets, on the tensor's own device."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from distlog.meters import inputs
from distlog.meters.host import HostCopy
from distlog.record.values import BUCKET_LIMITS, Histogram

_NONFINITE = len(BUCKET_LIMITS)  # one more bucket, after the real ones
# Counting widens to 64 bits, which must not multiply the memory that a large tensor takes.
_CHUNK = 1 << 22


def count(name: str, values: Any) -> HostCopy:
    """Start counting a tensor, an array or a list. `histogram_from` reads the result."""
    tensor = _as_tensor(name, values)
    inputs.check_readable(name, tensor)
    tensor = tensor.detach().flatten()
    if not tensor.is_cuda:
        tensor = tensor.cpu()  # MPS has no float64
    counts = tensor.new_zeros(_NONFINITE + 1, dtype=torch.float64)
    low, high, sums = counts.new_full((1,), math.inf), counts.new_full((1,), -math.inf), counts.new_zeros(2)
    for chunk in tensor.split(_CHUNK) if tensor.numel() else ():
        wide = chunk.double().contiguous()
        # The last limit is left out of the search, so the last bucket also takes all that is beyond it.
        buckets = torch.bucketize(wide, _limits(tensor.device)).masked_fill_(~wide.isfinite(), _NONFINITE)
        counts.index_add_(0, buckets, counts.new_ones(1).expand(len(wide)))  # bincount would synchronize
        low = low.minimum(wide.nan_to_num(math.inf, math.inf, math.inf).min())
        high = high.maximum(wide.nan_to_num(-math.inf, -math.inf, -math.inf).max())
        finite = wide.nan_to_num(0, 0, 0)
        sums += torch.stack([finite.sum(), finite.square_().sum()])
    return HostCopy(torch.cat([counts, low, high, sums]))


def histogram_from(counted: Sequence[float]) -> Histogram:
    nonfinite, low, high, total, squares = counted[_NONFINITE:]
    counts = {index: int(count) for index, count in enumerate(counted[:_NONFINITE]) if count}
    return Histogram(counts, low, high, total, squares, int(nonfinite))


def _as_tensor(name: str, values: Any) -> torch.Tensor:
    if isinstance(values, torch.Tensor):
        return inputs.local_tensor(name, values, shards_allowed=True)
    try:
        return torch.from_numpy(np.asarray(values).astype(np.float64, order="C", casting="same_kind"))
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(f"{name!r} must be one tensor, array or list of real numbers") from None


@functools.cache
def _limits(device: torch.device) -> torch.Tensor:
    limits = torch.tensor(BUCKET_LIMITS[:-1], dtype=torch.float64, device="cpu")
    return limits.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else limits
