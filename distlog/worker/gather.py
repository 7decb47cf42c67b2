"""`run.gather`: gives every rank the rows of all ranks' tensors, in rank order.

The bytes travel in rounds of bounded size, so that heartbeats keep their pace and rank 0 holds little data.
Each round is an all-gather of bytes. Every rank sees the same shapes, so all raise the same error.
"""

import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from msgspec import Struct

from distlog.meters.inputs import PinnedCopy, check_readable, local_tensor
from distlog.utils import codec
from distlog.utils.threads import Deadline, poll_until

MAX_BYTES = 1 << 30  # of the result, which every rank holds
_ROUND_BYTES = 4 << 20  # from all ranks together
# Sends this rank's bytes, and returns those of every rank that takes part, by rank.
Exchange = Callable[[bytes], Mapping[int, bytes]]


class _Part(Struct, frozen=True, array_like=True):
    """What one rank sends in one round."""

    round: int
    dtype: str
    shape: tuple[int, ...]
    size: int  # of the whole tensor, in bytes
    data: bytes


_decode = codec.decoder(_Part)


def gather_rows(value: Any, world_size: int, timeout: float, exchange: Exchange) -> torch.Tensor:
    """Return the rows of all ranks, on the device of `value`."""
    tensor = _as_rows(value)
    description = str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), tensor.nbytes
    # A rank with too much data still takes part, so that the others learn of it and do not wait.
    unsent = _bytes_of(_on_host(tensor, timeout)) if tensor.nbytes <= MAX_BYTES else memoryview(b"")
    senders, rounds = world_size, itertools.count()
    while senders:
        number, length = next(rounds), math.ceil(_ROUND_BYTES / senders)
        own, unsent = _Part(number, *description, bytes(unsent[:length])), unsent[length:]
        parts = {rank: _decode(part) for rank, part in sorted(exchange(codec.encode(own)).items())}
        if strays := [rank for rank, part in parts.items() if part.round != number]:
            raise RuntimeError(f"rank {strays[0]} is in another call of gather, because one call timed out")
        if number == 0:
            result, unfilled = _allocate(parts)
        for rank, part in parts.items():
            unfilled[rank][: len(part.data)] = part.data
            unfilled[rank] = unfilled[rank][len(part.data) :]
        senders = sum(map(bool, unfilled.values()))
    return result.to(tensor.device)


def _as_rows(value: Any) -> torch.Tensor:
    """Return `value` as a plain tensor with at least one dimension."""
    if not isinstance(value, torch.Tensor):
        refusal = TypeError(
            f"gather takes a tensor, an array or a list of numbers, and this {type(value).__name__} is "
            "none of those: join a list of tensors with torch.cat first"
        )
        if isinstance(value, list | tuple) and any(getattr(first, "ndim", 0) for first in value[:1]):
            raise refusal  # each of them could be a row, or a batch of rows
        try:
            value = torch.from_numpy(np.array(value))
        except (RuntimeError, TypeError, ValueError) as error:
            raise refusal from error
    tensor = local_tensor("tensor", value, shards_allowed=False).detach()
    check_readable("tensor", tensor)
    return tensor.reshape(1) if tensor.ndim == 0 else tensor


def _on_host(tensor: torch.Tensor, timeout: float) -> torch.Tensor:
    if not tensor.is_cuda:
        return tensor.cpu()
    # A blocking copy would have no time limit if the stream is stuck in a collective.
    copy = PinnedCopy(tensor)
    if not poll_until(copy.arrived, Deadline(timeout)):
        raise TimeoutError(f"gather: this rank's GPU did not finish its work within {timeout:g} s")
    return copy.tensor


def _bytes_of(tensor: torch.Tensor) -> memoryview:
    """Return the elements in row-major order. For a contiguous tensor, this is its own memory."""
    if not tensor.numel():
        return memoryview(bytearray())
    flat = tensor.resolve_neg().contiguous().as_strided([tensor.numel()], [1])
    return flat.view(torch.uint8).numpy().data


def _allocate(parts: dict[int, _Part]) -> tuple[torch.Tensor, dict[int, memoryview]]:
    """Check that the ranks' rows fit together. Return the result, and the memory of each rank's rows."""
    # A rank with no rows may not know their shape or dtype, as in `torch.tensor([])`.
    with_rows = {rank: part for rank, part in parts.items() if part.shape[0]}
    first_rank, first = max((with_rows or parts).items(), key=lambda item: len(item[1].shape))
    for rank, part in with_rows.items():
        if (part.dtype, part.shape[1:]) != (first.dtype, first.shape[1:]):
            raise ValueError(
                f"gather got {first.dtype} of shape {first.shape} from rank {first_rank}, but {part.dtype} "
                f"of shape {part.shape} from rank {rank}: only the number of rows may differ"
            )
    ends = [0, *itertools.accumulate(part.size for part in parts.values())]
    if ends[-1] > MAX_BYTES:
        raise ValueError(
            f"gather would return {ends[-1] / 2**20:,.0f} MiB, and its limit is {MAX_BYTES >> 20:,}: "
            "gather less, such as scores in place of logits, or use torch.distributed.all_gather"
        )
    rows = sum(part.shape[0] for part in parts.values())
    result = torch.empty(rows, *first.shape[1:], dtype=getattr(torch, first.dtype), device="cpu")
    memory = _bytes_of(result)
    return result, {rank: memory[a:b] for rank, (a, b) in zip(parts, itertools.pairwise(ends), strict=True)}
