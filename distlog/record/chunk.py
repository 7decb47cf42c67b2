"""The newest data of a run: the entries of its journal (an append-only file), and their copy in memory.

`Chunk` is that copy. When a chunk is full, the writer *seals* it: it stores the data in a compact, permanent
form and deletes the journal.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import groupby

from msgspec import Struct, structs

from distlog.record import columns
from distlog.record.columns import ColumnTable, StepTable
from distlog.record.system_samples import pack_samples
from distlog.record.timing_blocks import (
    RankRanges,
    TimingBlock,
    TimingRollup,
    concat_timing_blocks,
    pack_timings,
    to_rank_ranges,
)
from distlog.schema.entries import Entry, Heartbeat, Note, RecordedSteps, Sample, Step, UnmergedScalars
from distlog.schema.key_names import KeyDecoder, KeyEncoder, KeyNames
from distlog.schema.sample_block import SampleBlock
from distlog.schema.totals import Arrays, Totals, check_decoded, layout_of, pack_float
from distlog.schema.values import Histogram, Number, Total
from distlog.utils import codec

PerRankBlock = TimingBlock | TimingRollup | SampleBlock


class StepValues(Struct, frozen=True, tag="values", omit_defaults=True):
    """The logged values of a `Step`. Its per-rank times and gauges are stored apart, in a `TimingBlock`."""

    step: int
    wall_time: float
    ranks: RankRanges
    layout: int  # an index into the layouts of the frame's `KeyNames`
    arrays: Arrays
    histograms: dict[str, Histogram] = {}
    folded_from: int | None = None


class StepValuesVersion1(Struct, frozen=True, tag="part"):
    """What format version 1 has in place of `StepValues`. It is only read."""

    step: int
    wall_time: float
    ranks: RankRanges
    totals: dict[str, Total] = {}
    spreads: dict[str, tuple[Number, Number]] = {}
    histograms: dict[str, Histogram] = {}

    def as_arrays(self) -> Totals:
        totals = Totals.from_dict(self.totals)
        spreads = [self.spreads.get(name, (math.nan, math.nan)) for name in self.totals]
        lows, highs = (b"".join(pack_float(spread[end]) for spread in spreads) for end in (0, 1))
        return Totals(totals.layout, structs.replace(totals.arrays, lows=lows, highs=highs))


class ValuesIndex(Struct, frozen=True):
    """Where a chunk's `ColumnTable` is in the values file. Its size does not grow with the names."""

    names: int  # the offset of the frame of names
    digest: bytes  # of that frame, so that a reader can skip names that it already has
    starts: list[int]  # as in `ColumnTable`
    offsets: list[int]  # of each `ColumnGroup`
    last_steps: tuple[int, int]  # as in `ColumnTable`


class SealedChunk(Struct, frozen=True, tag="sealed", rename={"step_table": "clock"}):
    """A sealed chunk's entry in the attempt's main file: its notes, and an index into the values file."""

    number: int
    notes: list[Note]
    steps: tuple[int, int] | None  # the lowest and the highest step
    step_table: int  # the offset of the step table's frame in the values file
    histograms: int | None  # the offset of the histograms' frame, if the chunk has histograms
    values: ValuesIndex | None = None
    # In format version 1, in place of `values`. By key: the offset of its column, and its highest step.
    columns: dict[str, tuple[int, int]] = {}


_StoredUnchanged = Note | UnmergedScalars | SampleBlock
JournalEntry = KeyNames | StepValues | StepValuesVersion1 | TimingBlock | _StoredUnchanged


class JournalPacker:
    """Converts batches of entries to the form that a journal stores, with per-rank data in blocks."""

    def __init__(self) -> None:
        self._keys = KeyEncoder()
        # Nearly every step has the same ranks as the step before, so the result of sorting them is kept.
        self._ranks: list[int] = []
        self._ranges: RankRanges = ()
        self._order: list[int] | None = None  # the indices that sort `_ranks`, or None if they are in order

    def pack(self, entries: Sequence[Entry]) -> list[JournalEntry]:
        packed: list[JournalEntry] = [entry for entry in entries if isinstance(entry, _StoredUnchanged)]
        packed += pack_samples(entry for entry in entries if isinstance(entry, Sample))
        for ranks, group in groupby((e for e in entries if isinstance(e, Step)), lambda step: step.ranks):
            if ranks != self._ranks:
                ordered = sorted(ranks)
                self._ranks, self._ranges = ranks, to_rank_ranges(ordered)
                self._order = None if ranks == ordered else sorted(range(len(ranks)), key=ranks.__getitem__)
            steps, ranges = list(group), self._ranges
            packed += [
                StepValues(
                    step.step,
                    step.wall_time,
                    ranges,
                    self._keys.index(step.totals.layout),
                    step.totals.arrays,
                    step.histograms,
                    step.folded_from,
                )
                for step in steps
            ]
            packed += pack_timings(steps, ranges, self._order)
        keys = self._keys.take_names()
        return [keys, *packed] if keys.layouts else packed


class Chunk:
    """A chunk that is not sealed yet. The writer builds one to seal it, and a reader to read a journal."""

    def __init__(self) -> None:
        self.steps: tuple[int, int] | None = None  # the lowest and the highest step
        self.histograms: list[bytes] = []  # kept encoded, which takes a twentieth of the memory
        self.value_count = 0
        self.value_bytes = 0  # how much of the journal is logged values and the names of their keys
        self._notes: list[Note] = []
        self._heartbeat: Heartbeat | None = None
        self._recorded: RecordedSteps | None = None
        self._keys = KeyDecoder()
        self._totals: list[Totals] = []  # one for each row of the step table
        self._columns: ColumnTable | None = None
        self._step_rows = bytearray()
        self._rank_sets: dict[RankRanges, int] = {(): 0}  # maps each to its index in the step table's `ranks`
        self._timing_blocks: list[TimingBlock] = []
        self._sample_rows: defaultdict[tuple[str, ...], bytearray] = defaultdict(bytearray)  # by metric names

    def add(self, entries: Iterable[JournalEntry], *, is_from_file: bool = True) -> None:
        """Raises ValueError if entries from a file do not fit together."""
        checked = len(self._totals)
        for entry in entries:
            if isinstance(entry, StepValues):
                self._add_step(
                    entry, Totals(self._keys.layout(entry.layout), entry.arrays), entry.folded_from
                )
            elif isinstance(entry, StepValuesVersion1):
                self._add_step(entry, entry.as_arrays(), None)
            elif isinstance(entry, UnmergedScalars):
                layout = layout_of(tuple(entry.values), bytes([columns.UNMERGED]) * len(entry.values))
                totals = Totals.from_numbers(layout, [*entry.values.values()], pack_float(1), pack_float(0))
                self._add_row(entry.step, entry.step, entry.wall_time, (), totals)
            elif isinstance(entry, KeyNames):
                self._keys.add(entry)
                self.value_bytes += sum(map(len, entry.names)) + sum(5 * len(r) for _, r in entry.layouts)
            elif isinstance(entry, TimingBlock):
                self._timing_blocks.append(entry)
            elif isinstance(entry, SampleBlock):
                self._sample_rows[entry.names] += entry.rows
            elif isinstance(entry, Heartbeat):
                self._heartbeat = merge_heartbeats(self._heartbeat, entry)
            elif isinstance(entry, RecordedSteps):
                self._recorded = entry
            else:
                self._notes.append(entry)
        if is_from_file:
            check_decoded(self._totals[checked:])

    @property
    def notes(self) -> list[Note]:
        """The chunk's notes. Of its `RecordedSteps` and its heartbeats, it keeps only the latest state."""
        return [*self._notes, *(note for note in (self._recorded, self._heartbeat) if note)]

    def step_table(self) -> StepTable:
        return columns.build_step_table(self._step_rows, list(self._rank_sets))

    def columns(self) -> ColumnTable:
        self._columns = self._columns or columns.build_columns(self._totals, self.step_table())
        return self._columns

    def per_rank_blocks(self) -> list[PerRankBlock]:
        self._timing_blocks = concat_timing_blocks(self._timing_blocks)
        sample_blocks = [SampleBlock(names, bytes(rows)) for names, rows in self._sample_rows.items()]
        return [*self._timing_blocks, *sample_blocks]

    def _add_step(self, entry: StepValues | StepValuesVersion1, totals: Totals, first: int | None) -> None:
        first = entry.step if first is None else first
        self._add_row(first, entry.step, entry.wall_time, entry.ranks, totals)
        if entry.histograms:
            self.histograms.append(codec.encode((entry.step, entry.histograms)))
        lowest, highest = self.steps or (first, entry.step)
        self.steps = min(lowest, first), max(highest, entry.step)

    def _add_row(self, first: int, step: int, wall_time: float, ranks: RankRanges, totals: Totals) -> None:
        rank_set = self._rank_sets.setdefault(ranks, len(self._rank_sets))
        self._step_rows += columns.STEP_ROW.pack(step - len(self._totals), wall_time, rank_set, step - first)
        self._totals.append(totals)
        self._columns = None
        self.value_count += len(totals)
        self.value_bytes += sum(map(len, totals.arrays.float_fields)) + len(totals.arrays.is_integer)


def merge_heartbeats(earlier: Heartbeat | None, later: Heartbeat) -> Heartbeat:
    """Return `later`. If it omits the job's state because that is unchanged, copy it from `earlier`."""
    if earlier and later.statuses is None:
        return structs.replace(earlier, wall_time=later.wall_time)
    return later
