"""Each rank's own loss in a step, which the merged totals no longer show.

A spread has the highest loss, but not whose it is, nor what is usual for that rank. So a merge across ranks
also keeps one record for each rank and loss. Records are merged by joining their bytes. They reach rank 0's
search for spikes, and are not stored.
"""

import struct
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from distlog.schema.entries import Step
from distlog.schema.rows import MEAN
from distlog.schema.totals import Totals
from distlog.schema.training_keys import training_keys

RECORD = np.dtype([("rank", "<u4"), ("value", "<f4"), ("weight", "<f4")])
_pack, _unpack_float = struct.Struct("<Iff").pack, struct.Struct("<d").unpack_from
_LARGEST = float(np.finfo(np.float32).max)


def record_of(totals: Totals, position: int, rank: int) -> bytes:
    """Return the record of the key at `position`."""
    values, weights = totals.arrays.values, totals.arrays.weights
    (value,) = _unpack_float(values, 8 * position % len(values))
    (weight,) = _unpack_float(weights, 8 * position % len(weights))
    if totals.layout.reduces[position] == MEAN:
        value /= weight
    try:
        return _pack(rank, value, weight)
    except OverflowError:
        return _pack(rank, *np.clip([value, weight], -_LARGEST, _LARGEST))


def rank_losses_of(step: Step) -> dict[str, bytes]:
    """Return the records by key. A step of one rank is sent without them, because its totals say the same."""
    totals = step.totals
    if len(step.ranks) > 1:
        return step.rank_losses
    if not (losses := training_keys(totals.layout).losses):
        return {}
    if step.folded_from is not None:  # only a mean over several steps can be compared with single steps
        losses = {key: at for key, at in losses.items() if totals.layout.reduces[at] == MEAN}
    return {key: record_of(totals, at, step.ranks[0]) for key, at in losses.items()}


def join_rank_losses(parts: Iterable[Step]) -> dict[str, bytes]:
    pieces = defaultdict(list)
    for part in parts:
        for key, records in rank_losses_of(part).items():
            pieces[key].append(records)
    return {key: b"".join(records) for key, records in pieces.items()}


def join_rank_losses_by_step(steps: Sequence[Sequence[Step]]) -> list[dict[str, bytes]]:
    """As `join_rank_losses` for each step's parts, but faster if they are single ranks with the same keys."""
    kinds = {(part.totals.layout, len(part.ranks), part.folded_from) for parts in steps for part in parts}
    if kinds != {(layout := steps[0][0].totals.layout, 1, None)}:
        return [*map(join_rank_losses, steps)]
    joined: list[dict[str, bytes]] = [{} for _ in steps]
    for key, position in training_keys(layout).losses.items():
        for records, parts in zip(joined, steps, strict=True):
            records[key] = b"".join([record_of(part.totals, position, part.ranks[0]) for part in parts])
    return joined


@np.errstate(all="ignore")
def fold_rank_losses(steps: Iterable[Step]) -> dict[str, bytes]:
    """Return each rank's weighted mean over the steps."""
    folded = {}
    for key, joined in join_rank_losses(steps).items():
        records = np.frombuffer(
            joined, RECORD, len(joined) // RECORD.itemsize
        )  # even if a link cut one short
        ranks, targets = np.unique(records["rank"], return_inverse=True)
        weights = records["weight"].astype(float)
        sums, weights = np.bincount(targets, records["value"] * weights), np.bincount(targets, weights)
        folded[key] = np.rec.fromarrays([ranks, sums / weights, weights], RECORD).tobytes()
    return folded
