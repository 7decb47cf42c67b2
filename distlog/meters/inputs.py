"""Checks what the user passes, so that a mistake raises at the call that made it."""

import math
import numbers
import sys
from typing import Any

import numpy as np
import torch

from distlog.record.values import Number

# Far beyond any count, and small enough that products and sums still convert to float.
_LARGEST_INTEGER = 2**256


def scalar(name: str, value: Any) -> Number | torch.Tensor:
    """`value` as a Python number, or as a plain tensor of one element."""
    if isinstance(value, torch.Tensor):
        tensor = local_tensor(name, value, shards_allowed=False)
        if tensor.numel() != 1:
            raise not_a_scalar(name, tuple(tensor.shape))
        return tensor
    if isinstance(value, np.ndarray | np.generic):
        if value.size != 1:
            raise not_a_scalar(name, value.shape)
        value = math.nan if np.ma.is_masked(value) else value.item()
    if isinstance(value, numbers.Integral):
        if abs(int(value)) > _LARGEST_INTEGER:
            raise ValueError(f"{name!r} is an integer beyond 2**256: log its logarithm, or a float")
        return int(value)
    if isinstance(value, numbers.Real):
        return float(value)
    cure = "use run.print for text" if isinstance(value, str) else "log each number under a key of its own"
    raise TypeError(
        f"{name!r} must be a real number or a one-element tensor, not {type(value).__name__}: {cure}"
    )


def not_a_scalar(name: str, shape: tuple[int, ...]) -> ValueError:
    return ValueError(
        f"{name!r} has shape {shape}, not one element: reduce it first, as with .mean(), or use run.histogram"
    )


def weight(n: Any, names: Any) -> Number | torch.Tensor:
    """`n` as a checked number. On an accelerator it stays a tensor, and is checked when it arrives."""
    try:
        checked = scalar("n", n)
    except (TypeError, ValueError) as error:
        raise type(error)(bad_weight(f"not one number ({type(n).__name__})", names)) from error
    if isinstance(checked, torch.Tensor):
        check_readable("n", checked)
        if not checked.is_cpu:
            return checked
        checked = checked.item() * 1  # a bool becomes an int
    if not 0 <= checked < math.inf:
        raise ValueError(bad_weight(checked, names))
    return checked


def bad_weight(n: object, names: Any) -> str:
    return f"n is {n} for {', '.join(map(repr, names))}: pass the number of samples, finite and 0 or more"


def local_tensor(name: str, tensor: torch.Tensor, *, shards_allowed: bool) -> torch.Tensor:
    """The part of a DTensor that this rank holds, if that means anything by itself."""
    dtensors = sys.modules.get("torch.distributed.tensor")
    if dtensors is None or not isinstance(tensor, dtensors.DTensor):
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
    if tensor.is_complex():
        raise TypeError(f"{name!r} is complex: log its .abs(), .real or .imag")
    if tensor.is_meta:
        raise ValueError(f"{name!r} is on the meta device, and has no value: log a real tensor")
    if tensor.layout != torch.strided or tensor.is_quantized:
        raise TypeError(f"{name!r} is sparse or quantized: log its .to_dense() or .dequantize()")
    if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            f"{name!r} has no value while a CUDA graph is being captured: log it after graph.replay()"
        )
