"""Merges entries across ranks, and folds neighbouring steps into wider points when a queue falls behind.

Folding is exact, because totals and histograms are merged before any division. Each rank and each queue folds
on its own, and a reader joins the points whose steps overlap. So that such a join stays short, steps are only
folded within aligned ranges of `every * 2**k` steps.
"""

import functools
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, groupby, islice, repeat
from operator import attrgetter, concat, iadd
from typing import Any, TypeVar

import numpy as np
from msgspec import structs

from distlog.schema.entries import Entry, Histograms, Points, RawEvent, RecordedSteps, Scalars, Step
from distlog.schema.rank_losses import fold_rank_losses, join_rank_losses_by_step
from distlog.schema.rank_values import MIN_PACKED_RANKS, RankValues, join_ranks
from distlog.schema.sample_block import SampleBlock
from distlog.schema.totals import Totals, merge_totals
from distlog.schema.values import Histogram, merge_by_name
from distlog.utils.gil import MANY_RANKS, share_gil

FOLDING_NOTE = "so neighbouring steps are being folded into wider points, whose sums and means stay exact"
# Estimates of memory, in bytes. They only need to be right to within a small factor.
_ENTRY_BYTES, _NAMED_VALUE_BYTES, _BUCKET_BYTES, _TIME_BYTES = 500, 80, 50, 36
_PACKED_BYTES = 12  # for a packed time, with its share of the list of ranks
AnyEntry = TypeVar("AnyEntry", bound=Entry)
_ranks = attrgetter("ranks")
_fields = attrgetter("wall_time", "histograms", "times", "gauges", "host_times", "folded_from")


def merge_steps(groups: Iterable[Sequence[Step]]) -> list[Step]:
    """Merge each group of several ranks' entries for one step, in rank order, so that sums are repeatable."""
    ordered = [sorted(parts, key=lambda part: part.ranks[0]) for parts in groups]
    if ordered and (count := sum([len(part.ranks) for part in ordered[0]])) >= MANY_RANKS:
        share_gil(count)
        if len(ordered) > 1:  # merging all steps at once is faster, but would hold the GIL for too long
            return [step for parts in ordered for step in merge_steps([parts])]
    totals = iter(merge_totals(([part.totals for part in parts] for parts in ordered), across_ranks=True))
    merged: list[Step] = []
    # Nearly every step comes in the same parts as the step before.
    for senders, same in groupby(ordered, lambda parts: [*map(_ranks, parts)]):
        own_totals = [*islice(totals, len(steps := [*same]))]
        merged += chain(*steps) if len(senders) == 1 else _merge_alike(steps, senders, own_totals)
    return merged


def _merge_alike(steps: list[list[Step]], senders: list[list[int]], totals: list[Totals]) -> Iterator[Step]:
    """Merge steps whose parts all have the ranks in `senders`. Each field is merged for all steps at once."""
    parts, counts = [*chain(*steps)], [*map(len, senders)]
    ranks: list[int] = functools.reduce(iadd, senders, [])
    # They are out of order only if a leader sent some of its ranks earlier than others.
    order = None if (sorted_ranks := sorted(ranks)) == ranks else np.argsort(ranks, kind="stable")

    def by_step(values: Sequence[Any]) -> Iterator[tuple[Any, ...]]:
        return zip(*[iter(values)] * len(senders), strict=True)

    def join(mappings: Sequence[Mapping[str, RankValues]]) -> Iterable[dict[str, RankValues]]:
        if order is None and len(ranks) < MIN_PACKED_RANKS and len({*map(tuple, mappings)}) == 1:
            return _concatenate_lists(mappings, len(senders))
        return [join_ranks(of_step, counts, order) for of_step in by_step(mappings)]

    wall_times, histograms, times, gauges, host_times, firsts = zip(*map(_fields, parts), strict=True)
    folded_from: Iterable[int | None] = repeat(None)
    if {*firsts} != {None}:
        folded_from = [min({*of_step} - {None}, default=None) for of_step in by_step(firsts)]
    return map(
        Step,
        [of_step[0].step for of_step in steps],
        map(max, by_step(wall_times)),
        repeat(sorted_ranks),
        totals,
        [merge_by_name(of_step) if any(of_step) else {} for of_step in by_step(histograms)],
        join(times),
        join(gauges),
        join(host_times),
        folded_from,
        join_rank_losses_by_step(steps),
    )


def _concatenate_lists(mappings: Sequence[Mapping[str, Any]], senders: int) -> list[dict[str, RankValues]]:
    """As `join_ranks` for each step, if all parts have lists under the same names, in the same order."""
    names, steps = [*mappings[0]], range(len(mappings) // senders)
    if not names:
        return [{} for _ in steps]
    by_sender = ([one for part in mappings[i::senders] for one in part.values()] for i in range(senders))
    joined = iter(functools.reduce(lambda left, right: [*map(concat, left, right)], by_sender))
    return [dict(zip(names, joined, strict=False)) for _ in steps]


def may_fold(first: int, last: int, step: int, every: int) -> bool:
    """Whether a point that covers the steps `first` to `last` stays aligned if `step` is folded into it.

    It does not if it would cross a multiple of `every * 2**k` while it covers fewer steps than that.
    """
    first, last, step = first // every, last // every, step // every
    slack = 2 if step - last > 1 else 0  # step numbers with gaps would seldom meet the strict rule
    return last <= step and (last ^ step).bit_length() <= (step - first).bit_length() + slack


def is_foldable(entry: Entry) -> bool:
    return type(entry) in (Step, Points, Histograms, Scalars, RecordedSteps)


def fold_groups(groups: Sequence[Sequence[AnyEntry]]) -> list[AnyEntry]:
    """Fold each group, which has entries of one type in step order, into its last entry.

    Times cannot be merged, so only those of the last step are kept. This includes `Scalars`, which hold
    distlog's own curves.
    """
    totals = merge_totals([e.totals for e in group if isinstance(e, Step | Points)] for group in groups)
    folded = []
    for group, merged in zip(groups, totals, strict=True):
        entries: Sequence[Any] = group
        changes: dict[str, Any] = {}
        if len(group) > 1 and isinstance(group[-1], Step | Points):
            changes["totals"] = merged
        if len(group) > 1 and isinstance(group[-1], Step):
            changes["histograms"] = merge_by_name(step.histograms for step in entries)
            changes["folded_from"] = min(step.first_step for step in entries)
            changes["rank_losses"] = fold_rank_losses(entries) if len(group[-1].ranks) > 1 else {}
        if len(group) > 1 and isinstance(group[-1], Histograms):
            changes["values"] = merge_by_name(entry.values for entry in entries)
        folded.append(structs.replace(group[-1], **changes) if changes else group[-1])
    return folded


def fold_to_size(entries: list[AnyEntry], max_bytes: int, every: int) -> list[AnyEntry]:
    """Fold ever wider ranges of steps, until the foldable entries fit into `max_bytes` or are all folded.

    A folded entry takes the place of the last of its parts, but points stay in step order.
    """
    width, highest = every, max(map(_step_of, entries), default=0)
    while sum(map(size_of, filter(is_foldable, entries))) > max_bytes and width <= 2 * max(highest, every):
        groups: dict[Hashable, list[AnyEntry]] = {}
        for position, entry in enumerate(entries):
            key = _fold_key(entry, width) if is_foldable(entry) else position
            groups[key] = groups.pop(key, [])
            groups[key].append(entry)
        ordered = [sorted(group, key=_step_of) for group in groups.values()]
        entries, width = fold_groups(ordered), 2 * width
        # A late point has moved the other keys of its range behind newer points.
        points = iter(sorted((e for e in entries if isinstance(e, Points | Histograms)), key=_step_of))
        entries = [next(points) if isinstance(entry, Points | Histograms) else entry for entry in entries]
    return entries


def size_of(entry: Entry) -> int:
    """Estimate the memory that an entry takes, in bytes."""
    if isinstance(entry, Step):
        per_rank = len(entry.times) + len(entry.host_times) + len(entry.gauges)
        count = len(entry.ranks)
        times = per_rank * (
            _NAMED_VALUE_BYTES + count * (_TIME_BYTES if count < MIN_PACKED_RANKS else _PACKED_BYTES)
        )
        histograms = size_of_histograms(entry.histograms) if entry.histograms else 0
        losses = sum(map(len, entry.rank_losses.values())) if entry.rank_losses else 0
        return _ENTRY_BYTES + entry.totals.size + times + histograms + losses
    if isinstance(entry, Points):
        return _ENTRY_BYTES + entry.totals.size
    if isinstance(entry, Scalars):
        return _ENTRY_BYTES // 2 + _NAMED_VALUE_BYTES * len(entry.values)
    if isinstance(entry, Histograms):
        return size_of_histograms(entry.values)
    if isinstance(entry, RawEvent):
        return _ENTRY_BYTES + len(entry.event)
    if isinstance(entry, SampleBlock):
        return _ENTRY_BYTES + len(entry.rows)
    named_values, text = getattr(entry, "values", ()), getattr(entry, "text", "")
    return _ENTRY_BYTES // 2 + _NAMED_VALUE_BYTES * len(named_values) + len(text)


def size_of_histograms(histograms: dict[str, Histogram]) -> int:
    return sum([_ENTRY_BYTES + _BUCKET_BYTES * len(histogram.counts) for histogram in histograms.values()])


def _step_of(entry: Entry) -> int:
    return getattr(entry, "step", 0)


def _fold_key(entry: Any, width: int) -> Hashable:
    """Return a key that is equal for the entries that become one when `width` steps are folded."""
    if isinstance(entry, RecordedSteps):
        return "recorded", entry.last_step < 0  # the first one says that nothing is recorded yet
    content = entry.ranks if isinstance(entry, Step) else entry.values if isinstance(entry, Scalars) else ()
    return type(entry).__name__, entry.step // width, tuple(content)
