"""Keeps a run's per-rank data within a fixed amount of disk, over all its attempts.

A file is never changed, and is deleted only when the one that replaces it is whole. So a kill loses nothing.
"""

import os
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from itertools import pairwise
from pathlib import Path

import numpy as np

from distlog.record import files
from distlog.record.attempt import Attempt
from distlog.record.chunk import Detail, Note
from distlog.record.entries import Finding
from distlog.record.files import Piece, RecordError
from distlog.record.overview import stretches_of
from distlog.record.readings import Readings, thinned_readings
from distlog.record.shelf import read_piece
from distlog.record.slabs import Slab

BYTES = {"full": 64 << 20, "excerpt": 32 << 20, "summary": 64 << 20}
# Clusters ration files too, so each counts as at least this share of its kind's bytes.
FILES = {"full": 512, "excerpt": 256, "summary": 64}
# In one summary. They bound the work and the memory of one merge.
STRETCHES, _STRETCH_BYTES, SAMPLES = 64, 3 << 18, 1024
# The steps that an excerpt keeps, from a finding's first on and before it.
_BEFORE, _AFTER = 32, 96


class Thinner:
    def __init__(self, attempt: Path) -> None:
        self._record = attempt.parent
        self._scratch = attempt.with_suffix(".tmp")
        self._attempt = int(attempt.stem)
        self._onsets: dict[int, set[int]] = {self._attempt: set()}
        self._sizes: dict[Piece, int] = {}

    def add(self, attempt: int, chunk: int, details: list[Detail]) -> None:
        self._write(Piece(attempt, chunk, chunk, "full"), details)

    def note(self, notes: Iterable[Note]) -> None:
        self._onsets[self._attempt] |= _onsets(notes)

    def thin(self) -> None:
        self._take_stock()
        while self._too_much("full"):
            self._summarize(min(self._of("full")))
        while self._too_much("excerpt"):
            self._delete(min(self._of("excerpt")))
        while self._too_much("summary") and (pair := self._shortest_neighbours()):
            details = [detail for piece in pair for detail in self._read(piece)]
            self._write(pair[0]._replace(last=pair[1].last), _summary(details))
            self._delete(*pair)

    @cached_property
    def _newer(self) -> set[int]:
        """The attempts of a later distlog, whose files would pass for damaged ones."""
        return {int(path.stem) for path in files.attempt_files(self._record.parent) if files.is_newer(path)}

    def _take_stock(self) -> None:
        """Also clears away what a kill has left."""
        listed = files.pieces_in(self._record)
        found = [piece for piece in listed if piece.kind != "journal" and piece.attempt not in self._newer]
        kept = {*files.covering(found), *(piece for piece in found if piece.kind == "excerpt")}
        self._delete(*{*found} - kept)
        for scratch in self._record.glob("[0-9]" * 6 + ".tmp"):
            scratch.unlink(missing_ok=True)
        self._sizes = {one: self._sizes.get(one) or (self._record / one.name).stat().st_size for one in kept}

    def _of(self, kind: str) -> list[Piece]:
        return [piece for piece in self._sizes if piece.kind == kind]

    def _too_much(self, kind: str) -> bool:
        least = BYTES[kind] // FILES[kind]
        return sum(max(self._sizes[piece], least) for piece in self._of(kind)) > BYTES[kind]

    def _summarize(self, piece: Piece) -> None:
        details, onsets = self._read(piece), np.array([*self._onsets_of(piece.attempt)], np.int64)
        slabs = (_around(detail, onsets) for detail in details if isinstance(detail, Slab))
        if excerpt := [slab for slab in slabs if slab.steps]:
            self._write(piece._replace(kind="excerpt"), excerpt)
        self._write(piece._replace(kind="summary"), _summary(details))
        self._delete(piece)

    def _shortest_neighbours(self) -> tuple[Piece, Piece] | None:
        pairs = pairwise(sorted(self._of("summary")))
        neighbours = ((a, b) for a, b in pairs if (a.attempt, a.last + 1) == (b.attempt, b.first))
        return min(neighbours, key=lambda pair: pair[1].last - pair[0].first, default=None)

    def _onsets_of(self, number: int) -> set[int]:
        if number not in self._onsets:
            earlier = Attempt(files.attempt_file(self._record.parent, number))
            with suppress(RecordError, FileNotFoundError):  # its damage must not stop this attempt
                earlier.refresh(files.pieces_in(self._record))
            self._onsets[number] = _onsets(earlier.notes())
        return self._onsets[number]

    def _read(self, piece: Piece) -> list[Detail]:
        try:
            return read_piece(self._record / piece.name)
        except RecordError:  # nobody can read it, and it would hold up all thinning
            return []

    def _write(self, piece: Piece, details: Iterable[Detail]) -> None:
        try:
            with self._scratch.open("wb") as file:
                size = file.write(files.SIGNATURE) + file.write(files.frame(list(details)))
                file.flush()
                os.fsync(file.fileno())  # or a crash could leave neither this nor what it replaces
            self._scratch.replace(self._record / piece.name)
        finally:
            self._scratch.unlink(missing_ok=True)
        self._sizes[piece] = size

    def _delete(self, *pieces: Piece) -> None:
        for piece in pieces:
            (self._record / piece.name).unlink(missing_ok=True)
            self._sizes.pop(piece, None)


def _onsets(notes: Iterable[Note]) -> set[int]:
    return {note.step for note in notes if isinstance(note, Finding) and note.kind != "recovered"}


def _around(slab: Slab, onsets: np.ndarray) -> Slab:
    onsets, steps = np.sort(onsets), np.array(slab.steps)
    return slab.where(
        onsets.searchsorted(steps + _BEFORE, "right") > onsets.searchsorted(steps - _AFTER, "right")
    )


def _summary(details: list[Detail]) -> list[Detail]:
    times = [detail for detail in details if not isinstance(detail, Readings)]
    readings = [detail for detail in details if isinstance(detail, Readings)]
    return [stretches_of(times, STRETCHES, _STRETCH_BYTES), *thinned_readings(readings, SAMPLES)]
