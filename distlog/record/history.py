"""Everything that a run folder holds, for distlog's own tools."""

import math
import os
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
from msgspec.structs import replace

from distlog.record.entries import (
    End,
    Finding,
    Given,
    Line,
    RankInfo,
    Roll,
    Sample,
    Standing,
    Start,
    Step,
    Stored,
    Trouble,
    merge_steps,
)
from distlog.record.files import RecordError, attempt_files, read_entries
from distlog.record.overview import Ints, Overview, overview_of
from distlog.record.points import Window
from distlog.record.timings import Floats, Timings, timings_of
from distlog.record.values import Histogram, Number, merge_by_name

Kind = TypeVar("Kind")


class Point(NamedTuple):
    step: int
    value: Number
    wall_time: float


class Curve(NamedTuple):
    """One key's points. `low` and `high` are the ends of the ranks' own results."""

    steps: Ints
    values: Floats
    wall_times: Floats
    low: Floats
    high: Floats


class History:
    """A run, live or ended. A folder of foreign event files gives only tags and curves."""

    thinned = False

    def __init__(self, dir: str | os.PathLike[str]) -> None:
        self.folder = Path(dir).expanduser()
        if not self.folder.is_dir():
            error = NotADirectoryError if self.folder.exists() else FileNotFoundError
            raise error(f"{self.folder} is not a folder")
        self.refresh()

    def refresh(self) -> None:
        """Take in what a live job has added."""
        files = attempt_files(self.folder)
        read = [list(read_entries(path)) for path in files]
        self._entries = [entries for entries in read if entries and isinstance(entries[0], Start)]
        self._points = {} if files else _foreign_points(self.folder)
        self._spreads: dict[tuple[str, int], tuple[Number, Number]] = {}
        self._steps: list[Step] = []
        self.histograms: dict[str, list[tuple[int, Histogram]]] = {}
        starts = self._all(Start)
        for index, entries in enumerate(self._entries):
            end = min((later.start_step for later in starts[index + 1 :]), default=math.inf)
            self._take(entries, starts[index].every, end)
        last = self._entries[-1] if self._entries else []
        self.start = starts[-1] if starts else None
        self.ended = not files or any(isinstance(entry, End) for entry in last)
        self.roll: Roll | None = None
        for roll in (entry for entry in last if isinstance(entry, Roll)):
            held: list[Standing] | None = self.roll.standings if self.roll else []
            self.roll = replace(roll, standings=held) if roll.standings is None else roll
        self.info = {info.rank: info for info in self._all(RankInfo)}
        self.findings, self.lines = self._all(Finding), self._all(Line)
        self.troubles, self.samples = self._all(Trouble), self._all(Sample)

    @property
    def tags(self) -> list[str]:
        return sorted(self._points)

    def scalar(self, tag: str) -> list[Point]:
        if tag not in self._points:
            raise KeyError(f"no points for {tag!r}; the run has: {', '.join(self.tags) or 'none'}")
        return sorted(self._points[tag], key=lambda point: point.step)

    def curve(self, tag: str) -> Curve:
        rows = [(*p, *self._spreads.get((tag, p.step), (p.value, p.value))) for p in self.scalar(tag)]
        steps, *rest = np.array(rows, np.float64).T
        return Curve(steps.astype(np.int64), *rest)

    @property
    def latest(self) -> dict[str, Point]:
        return {tag: self.scalar(tag)[-1] for tag in self._points}

    @property
    def clock(self) -> tuple[Ints, Floats]:
        """The steps, and when each ended."""
        steps = np.array([step.step for step in self._steps], np.int64)
        return steps, np.array([step.wall_time for step in self._steps])

    @property
    def timings(self) -> Timings:
        """Every step that is still kept in full."""
        return timings_of(self._steps, self.info)

    def recent(self, steps: int) -> Timings:
        return timings_of([step for step in self._steps if step.times][-steps:], self.info)

    def overview(self, columns: int) -> Overview:
        return overview_of(self.timings, columns)

    def _all(self, kind: type[Kind]) -> list[Kind]:
        return [entry for entries in self._entries for entry in entries if isinstance(entry, kind)]

    def _take(self, entries: list[Stored], every: int, end: float) -> None:
        steps = list(_whole_steps(entries))
        self._steps += [step for step in steps if step.step < end]
        scalars = []
        for _, group in groupby(steps, lambda step: step.step // every):
            window, parts = Window(), list(group)
            for part in parts:
                window.add(part.step, part.wall_time, part.totals)
                self._spreads |= {(tag, part.step): ends for tag, ends in part.spreads.items()}
            scalars += window.points()
            for tag, histogram in merge_by_name(part.histograms for part in parts).items():
                if (step := max(part.step for part in parts if tag in part.histograms)) < end:
                    self.histograms.setdefault(tag, []).append((step, histogram))
        for point in (*scalars, *(entry for entry in entries if isinstance(entry, Given))):
            for tag, value in point.values.items() if point.step < end else ():
                self._points.setdefault(tag, []).append(Point(point.step, value, point.wall_time))


def _whole_steps(entries: list[Stored]) -> Iterator[Step]:
    parts = sorted((entry for entry in entries if isinstance(entry, Step)), key=lambda part: part.step)
    return (merge_steps(list(group)) for _, group in groupby(parts, lambda part: part.step))


def _foreign_points(folder: Path) -> dict[str, list[Point]]:
    from distlog.record.event_files import read_scalars  # importing protobuf is slow

    scalars = read_scalars(folder)
    if scalars is None:
        inside = sorted(path.name for path in folder.iterdir() if attempt_files(path))
        hint = f"; these folders in it do: {', '.join(inside[:5])}" if inside else ""
        raise RecordError(f"{folder} holds no distlog run and no TensorBoard event files{hint}")
    return {tag: [Point(*point) for point in points] for tag, points in scalars.items()}
