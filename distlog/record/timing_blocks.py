"""The stored forms of each rank's phase times: `TimingBlock` for single steps, `TimingRollup` for ranges.

Both forms can be added up over wider ranges of steps. `build_rollup` does that to save disk space, and
`build_overview` to fit a run of any length into a chart.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import chain, pairwise
from typing import Any, Literal, NamedTuple

import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import NDArray

from distlog.schema.entries import STANDARD_PHASES, RankInfo, Step
from distlog.schema.rank_values import stack_values
from distlog.schema.rows import Floats, Ints
from distlog.schema.timings import Timings, fill_host
from distlog.utils.gil import MANY_RANKS, share_gil

RankRanges = tuple[tuple[int, int], ...]  # a set of ranks, as half-open `(start, stop)` ranges
SumsAndPeaks = tuple[NDArray[np.float32], NDArray[np.float32]]
_Names = tuple[str, ...]


class TimingBlock(Struct, frozen=True, tag="slab", rename={"gauge_values": "amounts"}, omit_defaults=True):
    """Each rank's phase times and gauges (such as its token count) in a number of steps.

    All the steps have the same ranks, phases and gauges. The steps may be in any order.
    """

    ranks: RankRanges
    phases: tuple[str, ...]
    gauges: tuple[str, ...]
    dtype: Literal["<u4", "<i8"]  # of `times` and `host_times`
    steps: list[int]
    times: bytes  # microseconds, by step, phase and rank
    gauge_values: bytes  # float64, by step, gauge and rank
    host_times: bytes = b""  # as `times`, on the host's clock; zeros where a rank used no GPU in a step

    def __post_init__(self) -> None:
        cells = len(self.steps) * _count_ranks(self.ranks)
        expected = cells * len(self.phases) * int(self.dtype[2]), cells * len(self.gauges) * 8
        sizes = len(self.times), len(self.gauge_values)
        if sizes != expected or len(self.host_times) not in (0, len(self.times)):
            raise ValueError("the stored phase times have the wrong size for their steps and ranks")

    # `first`, `last` and `sums_and_peaks` let a block act as a `TimingRollup` whose ranges are single steps.
    @property
    def first(self) -> list[int]:
        return self.steps

    last = first

    @property
    def has_host_times(self) -> bool:
        return bool(self.host_times)

    def arrays(self) -> tuple[NDArray[Any], Floats]:
        """Return `times` and `gauge_values` as 3-D arrays."""
        steps, ranks = len(self.steps), _count_ranks(self.ranks)
        times = np.frombuffer(self.times, self.dtype).reshape(steps, len(self.phases), ranks)
        return times, np.frombuffer(self.gauge_values, "<f8").reshape(steps, len(self.gauges), ranks)

    def host_array(self) -> NDArray[Any]:
        """Return the times on the host's clock, which are `times` where a rank used no GPU."""
        times = self.arrays()[0]
        if not self.host_times:
            return times
        host = np.frombuffer(self.host_times, self.dtype).reshape(times.shape)
        return np.where(host.any(axis=1, keepdims=True) & times.any(axis=1, keepdims=True), host, times)

    def sums_and_peaks(self, *, host: bool = False) -> SumsAndPeaks:
        times = self.host_array() if host else self.arrays()[0]
        wall = times.sum(axis=1, keepdims=True, dtype=np.int64)
        own = wall - times[:, [self.phases.index("wait")]] if "wait" in self.phases else wall
        sums, peaks = (np.concatenate([extra, times], axis=1, dtype=np.float32) for extra in (wall > 0, own))
        return sums, peaks

    def select(self, mask: NDArray[np.bool_]) -> "TimingBlock":
        if mask.all():
            return self
        times, gauge_values = (array[mask].tobytes() for array in self.arrays())
        steps = np.array(self.steps)[mask].tolist()
        host_times = self.host_times and self.host_array()[mask].tobytes()
        return replace(self, steps=steps, times=times, gauge_values=gauge_values, host_times=host_times)

    def before(self, end: float) -> "TimingBlock":
        return self.select(np.array(self.steps) < end)


class TimingRollup(Struct, frozen=True, tag="stretches", omit_defaults=True):
    """Each rank's total and peak phase times over ascending ranges of steps, `first[i]` to `last[i]`."""

    ranks: RankRanges
    phases: tuple[str, ...]
    first: list[int]
    last: list[int]
    # Both arrays are float32 microseconds by range, phase and rank, with an extra entry before phase 0.
    sums: bytes  # the extra entry is the number of steps that the rank finished
    peaks: bytes  # the extra entry is the rank's longest time in all phases but `wait` together
    # The same on the host's clock, if any rank used a GPU. A rank with no GPU has its one clock in both.
    host_sums: bytes = b""
    host_peaks: bytes = b""
    # By range: the sum over its steps of the shortest `wait` of any rank, in microseconds. The ranks' sums
    # alone cannot tell communication from waiting for a rank that differs from step to step. NaN or missing
    # if an earlier release downsampled the steps.
    least_waits: list[float] = []

    def __post_init__(self) -> None:
        size = 4 * len(self.first) * (1 + len(self.phases)) * _count_ranks(self.ranks)
        arrays = [self.sums, self.peaks, *[self.host_sums, self.host_peaks] * self.has_host_times]
        rows = {len(self.last), len(self.least_waits or self.first)}
        if rows != {len(self.first)} or {*map(len, arrays)} != {size}:
            raise ValueError("the downsampled phase times have the wrong size for their steps and ranks")

    @property
    def has_host_times(self) -> bool:
        return bool(self.host_sums)

    def sums_and_peaks(self, *, host: bool = False) -> SumsAndPeaks:
        shape = len(self.first), 1 + len(self.phases), _count_ranks(self.ranks)
        stored = (self.host_sums, self.host_peaks) if host and self.host_sums else (self.sums, self.peaks)
        sums, peaks = (np.frombuffer(array, "<f4").reshape(shape) for array in stored)
        return sums, peaks

    def before(self, end: float) -> "TimingRollup":
        """Drop the steps from `end` on. A range that contains `end` keeps the times of all its steps."""
        if not self.last or self.last[-1] < end:
            return self
        first = [step for step in self.first if step < end]
        size = len(self.sums) // len(self.first) * len(first)
        arrays = {name: getattr(self, name)[:size] for name in ("sums", "peaks", "host_sums", "host_peaks")}
        last = [min(step, int(end) - 1) for step in self.last[: len(first)]]
        return replace(self, first=first, last=last, least_waits=self.least_waits[: len(first)], **arrays)


class Overview(NamedTuple):
    """A whole run's phase times in seconds, for a chart. Column `c` covers steps `first[c]` to `last[c]`."""

    first: Ints
    last: Ints
    ranks: tuple[int, ...]
    phases: tuple[str, ...]
    counts: Ints  # by column and rank: the number of finished steps; where it is 0, the times are NaN
    mean: Floats  # by column, rank and phase
    peak: Floats  # by column, rank and phase: the longest time in any one step
    peak_own: Floats  # by column and rank: the longest time that one step spent in all phases but `wait`
    host: "Overview | None" = None  # the same columns on the host's clock, if any rank used a GPU


StoredTimings = Sequence[TimingBlock | TimingRollup]


def to_rank_ranges(sorted_ranks: Sequence[int]) -> RankRanges:
    gaps = (i for i in range(1, len(sorted_ranks)) if sorted_ranks[i] != sorted_ranks[i - 1] + 1)
    bounds = pairwise([0, *gaps, len(sorted_ranks)])
    return tuple((sorted_ranks[start], sorted_ranks[stop - 1] + 1) for start, stop in bounds if stop)


def expand_rank_ranges(ranges: RankRanges) -> Ints:
    return np.concatenate([np.arange(0), *(np.arange(start, stop) for start, stop in ranges)])


def pack_timings(steps: Sequence[Step], ranks: RankRanges, order: list[int] | None) -> Iterable[TimingBlock]:
    """Pack the times and gauges of `steps` into blocks. All the steps must have the same list of ranks.

    `order` holds the indices that sort that list, or is None if the list is already sorted.
    """
    groups = defaultdict(list)
    for step in steps:
        if step.times and step.ranks:
            groups[_block_key(tuple(step.times), tuple(step.host_times), tuple(step.gauges))].append(step)
    for (phases, gauges, has_host_times), group in groups.items():
        count, columns = len(group[0].ranks), slice(None) if order is None else order
        clocks = [step.times for step in group] + [step.host_times for step in group if has_host_times]
        share_gil(count)
        times = stack_values(clocks, phases, count)[:, :, columns]
        values = stack_values([step.gauges for step in group], gauges, count)[:, :, columns]
        # The wider type is for a phase that took over 71 minutes, which is 2^32 microseconds.
        dtype: Literal["<u4", "<i8"] = "<u4" if 0 <= times.min() <= times.max() < 2**32 else "<i8"
        packed, host = (part.astype(dtype).tobytes() for part in (times[: len(group)], times[len(group) :]))
        numbers = [step.step for step in group]
        share_gil(count)
        yield TimingBlock(ranks, phases, gauges, dtype, numbers, packed, values.tobytes(), host)


@lru_cache(64)
def _block_key(phases: _Names, host_phases: _Names, gauges: _Names) -> tuple[_Names, _Names, bool]:
    """Return what the steps of one block have in common."""
    return tuple(sorted({*phases, *host_phases})), tuple(sorted(gauges)), bool(host_phases)


def concat_timing_blocks(blocks: Iterable[TimingBlock]) -> list[TimingBlock]:
    """Join the blocks that have the same ranks, phases, gauges, dtype and clocks."""
    groups = defaultdict(list)
    for block in blocks:
        groups[(block.ranks, block.phases, block.gauges, block.dtype), block.has_host_times].append(block)
    return [
        TimingBlock(
            *layout,
            list(chain.from_iterable(block.steps for block in group)),
            b"".join(block.times for block in group),
            b"".join(block.gauge_values for block in group),
            b"".join(block.host_times for block in group),
        )
        for (layout, _), group in groups.items()
    ]


def unpack_timings(blocks: Sequence[TimingBlock], info: Mapping[int, RankInfo]) -> Timings:
    blocks = [block for block in blocks if block.steps]
    steps = np.unique(np.fromiter(chain.from_iterable(block.steps for block in blocks), np.int64))
    ranks, phases = all_ranks_and_phases(blocks)
    seconds = np.zeros((len(steps), len(ranks), len(phases)))
    gauges = {name: np.zeros(seconds.shape[:2]) for name in {name for b in blocks for name in b.gauges}}
    host = np.zeros(seconds.shape) if any(block.has_host_times for block in blocks) else None
    finished = np.zeros(seconds.shape[:2], bool)
    for block in blocks:
        times, gauge_values = block.arrays()
        cells = steps.searchsorted(block.steps)[:, None], ranks.searchsorted(expand_rank_ranges(block.ranks))
        finished[cells] = times.any(axis=1)
        for array, microseconds in (seconds, times), (host, block.host_array()):
            if array is not None:
                for index, phase in enumerate(block.phases):
                    array[:, :, phases.index(phase)][cells] = microseconds[:, index] / 1e6
        for index, name in enumerate(block.gauges):
            gauges[name][cells] = gauge_values[:, index]
    seconds[~finished] = np.nan
    host = fill_host(host, seconds)
    return Timings(tuple(steps.tolist()), tuple(ranks.tolist()), phases, seconds, dict(info), gauges, host)


def build_overview(blocks: StoredTimings, columns: int) -> Overview:
    """Summarize timings in at most `columns` chart columns, each covering the same number of steps.

    A rollup's range of steps is never split, so it can make a column wider.
    """
    blocks = [block for block in blocks if block.first]
    first, last = _covered_ranges(blocks)
    lengths = last - first + 1
    width = max(1, (lengths.sum() + columns - 1) // columns)
    first, last = _join_ranges(first, last, labels=(lengths.cumsum() - lengths) // width)
    ranks, phases = all_ranks_and_phases(blocks)

    def on_clock(*, host: bool) -> Overview:
        sums, peaks = (array.transpose(0, 2, 1) for array in _add_up(blocks, first, ranks, phases, host=host))
        counts = sums[:, :, 0].astype(np.int64)
        sums[counts == 0] = peaks[counts == 0] = np.nan
        sums /= counts[:, :, None] * 1e6
        peaks /= 1e6
        mean, peak, peak_own = sums[:, :, 1:], peaks[:, :, 1:], peaks[:, :, 0]
        return Overview(first, last, tuple(ranks.tolist()), phases, counts, mean, peak, peak_own)

    has_host_times = any(block.has_host_times for block in blocks)
    return on_clock(host=False)._replace(host=on_clock(host=True) if has_host_times else None)


def build_rollup(blocks: StoredTimings, max_rows: int, max_bytes: int) -> TimingRollup:
    """Add up timings over ranges of 2^n steps, with the smallest n that fits `max_rows` and `max_bytes`.

    The ranges are aligned to multiples of 2^n, which keeps them equally wide when rollups are merged again
    and again.
    """
    ranks, phases = all_ranks_and_phases(blocks)
    clocks = (False, True) if any(block.has_host_times for block in blocks) else (False,)
    row_bytes = max(1, 8 * len(clocks) * len(ranks) * (1 + len(phases)))
    max_rows = max(1, min(max_rows, max_bytes // row_bytes))
    first, last = _covered_ranges(blocks)
    labels = first.copy()
    while np.count_nonzero(np.diff(labels)) >= max_rows:
        labels >>= 1
    first, last = _join_ranges(first, last, labels)
    arrays = (array for host in clocks for array in _add_up(blocks, first, ranks, phases, host=host))
    stored: list[Any] = [array.astype("<f4").tobytes() for array in arrays]
    least_waits = np.zeros(len(first))
    for block in filter(lambda block: block.first, blocks):
        np.add.at(least_waits, first.searchsorted(block.first, "right") - 1, _least_waits(block))
    rollup = TimingRollup(to_rank_ranges(ranks.tolist()), phases, first.tolist(), last.tolist(), *stored)
    return replace(rollup, least_waits=least_waits.tolist())


def _least_waits(block: TimingBlock | TimingRollup) -> Floats:
    if isinstance(block, TimingRollup):
        return np.array(block.least_waits or [np.nan] * len(block.first))
    if "wait" not in block.phases:
        return np.zeros(len(block.steps))
    times = block.arrays()[0]
    waits = np.where(times.any(axis=1), times[:, block.phases.index("wait")], np.nan)
    return np.asarray(np.nan_to_num(np.fmin.reduce(waits, axis=1)))


def _covered_ranges(blocks: StoredTimings) -> tuple[Ints, Ints]:
    """Return the first and the last steps of the sorted, disjoint ranges that the blocks' rows cover.

    Rows that overlap, such as those of a step for which some ranks reported late, share one range.
    """
    first = np.fromiter(chain.from_iterable(block.first for block in blocks), np.int64)
    last = np.fromiter(chain.from_iterable(block.last for block in blocks), np.int64)
    return join_overlapping(first, last)


def join_overlapping(first: Ints, last: Ints) -> tuple[Ints, Ints]:
    """Sort ranges of steps, and join those that overlap."""
    order = first.argsort(kind="stable")
    first, last = first[order], last[order]
    is_start = np.ones(len(order), bool)
    is_start[1:] = first[1:] > np.maximum.accumulate(last)[:-1]
    return _join_ranges(first, last, labels=is_start.cumsum())


def _join_ranges(first: Ints, last: Ints, labels: Ints) -> tuple[Ints, Ints]:
    """Join the consecutive ranges of steps that have the same label."""
    starts = np.flatnonzero(np.diff(labels, prepend=-1))
    return first[starts], np.maximum.reduceat(last, starts)


def _add_up(
    blocks: StoredTimings, first: Ints, ranks: Ints, phases: Sequence[str], *, host: bool
) -> tuple[Floats, Floats]:
    """Return the sums and peaks over the ranges of steps that begin at `first`, laid out as in a rollup."""
    shape = len(first), 1 + len(phases), len(ranks)
    sums, peaks = np.zeros(shape), np.zeros(shape)
    for block in blocks:
        range_by_row = first.searchsorted(np.fromiter(block.first, np.int64), "right") - 1
        order = range_by_row.argsort(kind="stable")
        ranges, starts = np.unique(range_by_row[order], return_index=True)
        phase_indices = np.array([0, *(1 + phases.index(phase) for phase in block.phases)])
        cells = np.ix_(ranges, phase_indices, ranks.searchsorted(expand_rank_ranges(block.ranks)))
        block_sums, block_peaks = block.sums_and_peaks(host=host)
        sums[cells] += _reduce_rows(np.add, block_sums[order], starts)
        peaks[cells] = np.maximum(peaks[cells], _reduce_rows(np.maximum, block_peaks[order], starts))
    return sums, peaks


def _reduce_rows(operation: np.ufunc, rows: NDArray[Any], starts: Ints) -> NDArray[Any]:
    """As `operation.reduceat`, which is several times slower for the long rows of a wide job."""
    if len(starts) and rows.shape[2] >= MANY_RANKS:
        return np.stack([operation.reduce(part) for part in np.split(rows, starts[1:])])
    return operation.reduceat(rows, starts)


def all_ranks_and_phases(blocks: StoredTimings) -> tuple[Ints, tuple[str, ...]]:
    ranks = np.sort(expand_rank_ranges(tuple({pair for block in blocks for pair in block.ranks})))
    ranks = ranks[np.diff(ranks, prepend=ranks[:1] - 1) > 0]  # `np.unique` takes many times as long
    custom_phases = {phase for block in blocks for phase in block.phases} - {*STANDARD_PHASES}
    return ranks, (*STANDARD_PHASES, *sorted(custom_phases))


def _count_ranks(ranges: RankRanges) -> int:
    return sum(stop - start for start, stop in ranges)
