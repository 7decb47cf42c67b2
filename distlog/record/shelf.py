"""Reads the per-rank data of a run, whose files a running job merges and deletes at any moment."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from distlog.record import files
from distlog.record.attempt import Attempt
from distlog.record.chunk import Detail, decode_details
from distlog.record.files import Piece, RecordError
from distlog.record.readings import Readings

_TRIES = 100
_LISTINGS = 3


class Shelved(NamedTuple):
    piece: Piece
    steps: tuple[int, int] | None  # the lowest and the highest that no later attempt supersedes


Choice = Callable[[Shelved], bool]


def read_piece(path: Path) -> list[Detail]:
    (details,) = files.frames_at(path, [len(files.SIGNATURE)], decode_details)
    return list(details)


class Shelf:
    def __init__(self, record: Path, attempts: Sequence[Attempt]) -> None:
        self._record = record
        self._attempts = {attempt.number: attempt for attempt in attempts}

    def listing(self) -> list[Shelved]:
        """Oldest first. Only the excerpts repeat what another piece has."""
        # A listing can miss both a file that goes and the one that replaces it. What stays missing is lost.
        for _ in range(_LISTINGS):
            pieces = self._pieces()
            covered = {
                (p.attempt, n) for p in pieces if p.kind != "excerpt" for n in range(p.first, p.last + 1)
            }
            if all((number, n) in covered for number, one in self._attempts.items() for n in one.chunks):
                break
        return [Shelved(piece, self._steps(piece)) for piece in pieces]

    def read(self, wanted: Choice) -> list[Detail]:
        """What the wanted pieces hold, without the steps that are superseded."""
        known: dict[Piece, list[Detail]] = {}
        for _ in range(_TRIES):
            pieces = [shelved.piece for shelved in self.listing() if wanted(shelved)]
            try:
                for piece in pieces:
                    known[piece] = known[piece] if piece in known else self._details(piece)
            except OSError as error:
                if error.errno not in files.GONE:
                    raise
            else:
                return [detail for piece in pieces for detail in known[piece]]
        raise RecordError(f"{self._record / piece.name} is listed but cannot be opened")

    def _pieces(self) -> list[Piece]:
        if not self._attempts:
            return []
        found = files.pieces_in(self._record)
        # What was a journal at the last refresh stays as it was then, unless it has been thinned since.
        journals = [Piece(one.number, n, n, "full") for one in self._attempts.values() for n in one.open]
        pieces = [*files.covering([*found, *journals]), *(one for one in found if one.kind == "excerpt")]
        ends = {number: max(attempt.chunks, default=0) for number, attempt in self._attempts.items()}
        return sorted(piece for piece in pieces if piece.first <= ends.get(piece.attempt, 0))

    def _steps(self, piece: Piece) -> tuple[int, int] | None:
        attempt = self._attempts[piece.attempt]
        known = (n for n in range(piece.first, piece.last + 1) if n in attempt.sealed or n in attempt.open)
        spans = [steps for steps in map(attempt.steps_of, known) if steps]
        return (min(spans)[0], max(last for _, last in spans)) if spans else None

    def _details(self, piece: Piece) -> list[Detail]:
        attempt = self._attempts[piece.attempt]
        chunk = attempt.open.get(piece.first) if piece.kind == "full" else None
        details = chunk.details() if chunk else read_piece(self._record / piece.name)
        return [one if isinstance(one, Readings) else one.before(attempt.superseded_from) for one in details]
