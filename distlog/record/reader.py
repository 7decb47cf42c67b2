"""Opens a run folder, live or ended."""

import math
import os
from collections.abc import Iterator
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import NamedTuple, TypeVar

from distlog.record.entries import ConfigValue, Finding, Given, RankInfo, Sample, Scalars, Start, Step, Stored
from distlog.record.files import RecordError, attempt_files, read_entries
from distlog.record.points import Window
from distlog.record.timings import Timings, timings_of
from distlog.record.values import Number

Kind = TypeVar("Kind")


class Point(NamedTuple):
    step: int
    value: Number
    wall_time: float


class _Attempt(NamedTuple):
    start: Start
    steps: list[Step]  # in step order
    given: list[Given]
    superseded_from: float


class StoredRun:
    """A run as it stood when `read` opened it."""

    def __init__(self, entries: list[list[Stored]], foreign: dict[str, list[Point]]) -> None:
        self._entries = entries
        self._foreign = foreign

    @property
    def tags(self) -> list[str]:
        """The keys that have points, sorted."""
        return sorted(self._points)

    def scalar(self, tag: str) -> list[Point]:
        """One key's `(step, value, wall_time)`, in step order."""
        if tag not in self._points:
            raise KeyError(f"no points for {tag!r}; the run has: {', '.join(self.tags) or 'none'}")
        return sorted(self._points[tag], key=lambda point: point.step)

    def ranks_at(self, step: int) -> list[int]:
        """The ranks whose values are in the points of that step."""
        live = (attempt for attempt in self._attempts if step < attempt.superseded_from)
        return sorted(rank for one in live for part in one.steps if part.step == step for rank in part.ranks)

    @property
    def findings(self) -> list[Finding]:
        """What was reported while the job ran, in that order."""
        return self._all(Finding)

    @cached_property
    def timings(self) -> Timings:
        steps = [step for _, steps, _, end in self._attempts for step in steps if step.step < end]
        return timings_of(steps, {info.rank: info for info in self._all(RankInfo)})

    @property
    def samples(self) -> list[Sample]:
        """Each rank's use of its machine, every few seconds."""
        return self._all(Sample)

    @property
    def config(self) -> dict[str, ConfigValue]:
        """The latest attempt's config, flattened, without secrets."""
        return self._attempts[-1].start.config if self._attempts else {}

    def _all(self, kind: type[Kind]) -> list[Kind]:
        return [entry for entries in self._entries for entry in entries if isinstance(entry, kind)]

    @cached_property
    def _attempts(self) -> list[_Attempt]:
        attempts: list[_Attempt] = []
        end = math.inf
        for entries in reversed(self._entries):
            # A job that was killed at once leaves a file without a start, which supersedes nothing.
            if entries and isinstance(start := entries[0], Start):
                steps = sorted((entry for entry in entries if isinstance(entry, Step)), key=lambda s: s.step)
                attempts.insert(0, _Attempt(start, steps, [e for e in entries if isinstance(e, Given)], end))
                end = min(end, start.start_step)
        return attempts

    @cached_property
    def _points(self) -> dict[str, list[Point]]:
        points = dict(self._foreign)
        for attempt in self._attempts:
            for scalars in (*_merged_points(attempt), *attempt.given):
                if scalars.step < attempt.superseded_from:
                    for tag, value in scalars.values.items():
                        points.setdefault(tag, []).append(Point(scalars.step, value, scalars.wall_time))
        return points


def _merged_points(attempt: _Attempt) -> Iterator[Scalars]:
    for _, parts in groupby(attempt.steps, lambda part: part.step // attempt.start.every):
        window = Window()
        for part in parts:
            window.add(part.step, part.wall_time, part.totals)
        yield from window.points()


def read(dir: str | os.PathLike[str]) -> StoredRun:
    """Open a run folder, or any folder of TensorBoard event files. This does not import torch."""
    folder = Path(dir).expanduser()
    if not folder.is_dir():
        raise (NotADirectoryError if folder.exists() else FileNotFoundError)(f"{folder} is not a folder")
    if files := attempt_files(folder):
        return StoredRun([list(read_entries(path)) for path in files], {})

    from distlog.record.event_files import read_scalars  # importing protobuf is slow

    scalars = read_scalars(folder)
    if scalars is None:
        inside = sorted(path.name for path in folder.iterdir() if attempt_files(path))
        hint = f"; these folders in it do: {', '.join(inside[:5])}" if inside else ""
        raise RecordError(f"{folder} holds no distlog run and no TensorBoard event files{hint}")
    return StoredRun([], {tag: [Point(*point) for point in points] for tag, points in scalars.items()})
