"""A chunk: some minutes of a run. It grows in a journal, and is then sealed: stored for quick reading."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import groupby

from msgspec import Struct

from distlog.record import codec
from distlog.record.columns import CELL, EXACT, INTEGER, KINDS, NO_SPREAD, TICK, Clock, Column, split
from distlog.record.entries import (
    End,
    Entry,
    Finding,
    Given,
    Line,
    RankInfo,
    Roll,
    Sample,
    Start,
    Step,
    Trouble,
)
from distlog.record.readings import Readings, joined_readings, readings_of
from distlog.record.slabs import Runs, Slab, Stretches, joined_slabs, runs_of, slabs_of
from distlog.record.values import Histogram, Number, Total

Note = RankInfo | Roll | Finding | Line | Trouble
Detail = Slab | Stretches | Readings
Histograms = tuple[int, dict[str, Histogram]]


class Part(Struct, frozen=True, tag="part", omit_defaults=True):
    """A `Step` without what it has for each rank, which is in a slab."""

    step: int
    wall_time: float
    ranks: Runs
    totals: dict[str, Total] = {}
    spreads: dict[str, tuple[Number, Number]] = {}
    histograms: dict[str, Histogram] = {}


class Sealed(Struct, frozen=True, tag="sealed"):
    """Stands for a chunk in the attempt's main file. Offsets are those of frames in its file of values."""

    number: int
    notes: list[Note]
    steps: tuple[int, int] | None  # the lowest and the highest
    clock: int
    histograms: int | None
    columns: dict[str, tuple[int, int]]  # by key: the offset, and the highest step


Journaled = Part | Given | Slab | Readings | Note
decode_journal = codec.decoder(list[Journaled])
decode_main = codec.decoder(list[Start | Sealed | End])
decode_details = codec.decoder(list[Detail])


class Packer:
    """Turns entries into what a journal holds."""

    def __init__(self) -> None:
        self._ranks: list[int] = []
        self._runs: Runs = ()
        self._order: list[int] | None = None

    def pack(self, entries: Sequence[Entry]) -> list[Journaled]:
        packed: list[Journaled] = [entry for entry in entries if isinstance(entry, Note | Given)]
        packed += readings_of(entry for entry in entries if isinstance(entry, Sample))
        for ranks, alike in groupby((e for e in entries if isinstance(e, Step)), lambda step: step.ranks):
            self._meet(ranks)
            steps = list(alike)
            packed += [
                Part(s.step, s.wall_time, self._runs, s.totals, s.spreads, s.histograms) for s in steps
            ]
            packed += slabs_of(steps, self._runs, self._order)
        return packed

    def _meet(self, ranks: list[int]) -> None:
        """Nearly every step has the ranks of the one before."""
        if ranks != self._ranks:
            in_order = sorted(ranks)
            self._ranks, self._runs = ranks, runs_of(in_order)
            self._order = None if ranks == in_order else sorted(range(len(ranks)), key=ranks.__getitem__)


class _Key:
    def __init__(self) -> None:
        self.cells = bytearray()
        self.length = 0
        self.integers: dict[int, int] = {}
        self.last_step = -(2**63)

    def add(self, row: int, step: int, kind: int, value: Number, *rest: Number) -> None:
        if isinstance(value, int):
            kind += INTEGER
            if abs(value) > EXACT:
                self.integers[self.length], value = value, 0
        self.cells += CELL.pack(row - self.length, kind, value, *rest)
        self.length += 1
        if step > self.last_step:  # `max` would take as long as all the rest
            self.last_step = step


class Chunk:
    """Sorts a journal's entries as they come, so that sealing is quick. The writer and readers share this."""

    def __init__(self) -> None:
        self.notes: list[Note] = []
        self.keys: defaultdict[str, _Key] = defaultdict(_Key)
        self.steps: tuple[int, int] | None = None
        self.histograms: list[bytes] = []  # encoded, or they would take twenty times the memory
        self._roll: Roll | None = None
        self._ticks = bytearray()
        self._ranks: dict[Runs, int] = {(): 0}
        self._slabs: list[Slab] = []
        self._readings: list[Readings] = []

    def add(self, entries: Iterable[Journaled]) -> None:
        for entry in entries:
            if isinstance(entry, Part):
                self._add_part(entry)
            elif isinstance(entry, Given):
                row = self._tick(entry.step, entry.wall_time, ())
                for key, value in entry.values.items():
                    self.keys[key].add(row, entry.step, KINDS["given"], value, 1, 0, *NO_SPREAD)
            elif isinstance(entry, Slab):
                self._slabs.append(entry)
            elif isinstance(entry, Readings):
                self._readings.append(entry)
            elif isinstance(entry, Roll):
                self._roll = latest_roll(self._roll, entry)
            else:
                self.notes.append(entry)

    def notes_and_roll(self) -> list[Note]:
        return [*self.notes, self._roll] if self._roll else self.notes

    def clock(self) -> Clock:
        return Clock(*split(self._ticks, TICK), list(self._ranks))

    def column(self, key: str) -> Column:
        return Column(*split(self.keys[key].cells, CELL), dict(self.keys[key].integers))

    def details(self) -> list[Detail]:
        self._slabs, self._readings = joined_slabs(self._slabs), joined_readings(self._readings)
        return [*self._slabs, *self._readings]

    def _add_part(self, part: Part) -> None:
        step, keys, spread = part.step, self.keys, part.spreads.get
        row = self._tick(step, part.wall_time, part.ranks)
        for key, total in part.totals.items():
            low, high = spread(key, NO_SPREAD)
            keys[key].add(row, step, KINDS[total.reduce], total.value, total.weight, total.rank, low, high)
        if part.histograms:
            self.histograms.append(codec.encode((step, part.histograms)))
        lowest, highest = self.steps or (step, step)
        self.steps = min(lowest, step), max(highest, step)

    def _tick(self, step: int, wall_time: float, ranks: Runs) -> int:
        row = len(self._ticks) // TICK.size
        self._ticks += TICK.pack(step - row, wall_time, self._ranks.setdefault(ranks, len(self._ranks)))
        return row


def latest_roll(earlier: Roll | None, later: Roll) -> Roll:
    """The later one, with the standings that hold."""
    return Roll(later.wall_time, earlier.standings) if earlier and later.standings is None else later
