"""Phase times summed over stretches of steps, so that a run of any length fits a picture, or a small file."""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from distlog.record.slabs import Ints as Ints
from distlog.record.slabs import Slab, Stretches, axes_of, ranks_in, runs_of
from distlog.record.timings import Floats

Sources = Sequence[Slab | Stretches]


class Overview(NamedTuple):
    """Column `c` covers steps `first[c]` to `last[c]`. Times are seconds; NaN where a rank has no step."""

    first: Ints
    last: Ints
    ranks: tuple[int, ...]
    phases: tuple[str, ...]
    counts: Ints  # by column and rank: the steps that it finished
    mean: Floats  # by column, rank and phase
    peak: Floats  # likewise: the longest that one step spent in the phase
    peak_own: Floats  # by column and rank: the longest that one step spent in all phases but `wait`


def overview_of(sources: Sources, columns: int) -> Overview:
    """Columns are equally wide, but for those that are stored wider."""
    sources = [source for source in sources if source.first]
    spans = _Spans(sources)
    lengths = spans.last - spans.first + 1
    first, last, labels = spans.join((lengths.cumsum() - lengths) // max(1, -(-lengths.sum() // columns)))
    ranks, phases = axes_of(sources)
    sums, peaks = (table.transpose(0, 2, 1) for table in _add_up(sources, labels, ranks, phases))
    counts = sums[:, :, 0].astype(np.int64)
    sums[counts == 0] = peaks[counts == 0] = np.nan
    sums /= counts[:, :, None] * 1e6
    peaks /= 1e6
    mean, peak = sums[:, :, 1:], peaks[:, :, 1:]
    return Overview(first, last, tuple(ranks.tolist()), phases, counts, mean, peak, peaks[:, :, 0])


def stretches_of(sources: Sources, most: int, most_bytes: int) -> Stretches:
    """Each is within a block of 2^n steps, so that thinning again and again keeps them even."""
    ranks, phases = axes_of(sources)
    most = max(1, min(most, most_bytes // max(1, 8 * len(ranks) * (1 + len(phases)))))
    spans = _Spans(sources)
    blocks = spans.first.copy()
    while np.count_nonzero(np.diff(blocks)) >= most:
        blocks >>= 1
    first, last, labels = spans.join(blocks)
    sums, peaks = (table.astype("<f4").tobytes() for table in _add_up(sources, labels, ranks, phases))
    return Stretches(runs_of(ranks.tolist()), phases, first.tolist(), last.tolist(), sums, peaks)


class _Spans:
    """The sources' rows in step order. Those that overlap, as the late part of a step does, make one span."""

    def __init__(self, sources: Sources) -> None:
        first = np.fromiter(chain.from_iterable(source.first for source in sources), np.int64)
        last = np.fromiter(chain.from_iterable(source.last for source in sources), np.int64)
        order = first.argsort(kind="stable")
        begins = np.ones(len(order), bool)
        begins[1:] = first[order][1:] > np.maximum.accumulate(last[order])[:-1]
        self.first, self.last = first[order][begins], np.maximum.reduceat(last[order], begins.nonzero()[0])
        self._of_row = np.empty_like(order)
        self._of_row[order] = begins.cumsum() - 1

    def join(self, groups: Ints) -> tuple[Ints, Ints, Ints]:
        """The first and the last step of each group of spans, and for each row its group."""
        _, starts, labels = np.unique(groups, return_index=True, return_inverse=True)
        return self.first[starts], np.maximum.reduceat(self.last, starts), labels[self._of_row]


def _add_up(sources: Sources, labels: Ints, ranks: Ints, phases: tuple[str, ...]) -> tuple[Floats, Floats]:
    shape = int(labels.max(initial=-1)) + 1, 1 + len(phases), len(ranks)
    sums, peaks = np.zeros(shape), np.zeros(shape)
    for source in sources:
        ours, labels = labels[: len(source.first)], labels[len(source.first) :]
        order = ours.argsort(kind="stable")
        columns, starts = np.unique(ours[order], return_index=True)
        rows = np.array([0, *(1 + phases.index(phase) for phase in source.phases)])
        cells = np.ix_(columns, rows, ranks.searchsorted(ranks_in(source.ranks)))
        more_sums, more_peaks = source.tables()
        sums[cells] += np.add.reduceat(more_sums[order], starts)
        peaks[cells] = np.maximum(peaks[cells], np.maximum.reduceat(more_peaks[order], starts))
    return sums, peaks
