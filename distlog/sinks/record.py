"""The run record. A batch is one append to a journal, so it is written whole or not at all."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import accumulate
from pathlib import Path

from distlog.record import files
from distlog.record.attempt import Attempt
from distlog.record.chunk import Chunk, Packer, Sealed
from distlog.record.entries import End, Entry, Start, Trouble
from distlog.record.files import SIGNATURE, Piece, RecordError
from distlog.sinks.appending import AppendFile
from distlog.sinks.thinning import Thinner

END_FRAME = files.frame([End()])
JOURNAL_BYTES = 2 << 20


class RecordSink:
    def __init__(self, folder: Path, path: Path, start: Start) -> None:
        self._folder = folder
        self._path = path
        self._main = AppendFile(folder, path, header=SIGNATURE + files.frame([start]))
        self._values = AppendFile(folder, files.values_file(path), header=SIGNATURE)
        self._packer = Packer()
        self._thinner = Thinner(path)
        self._number, self._chunk = 1, Chunk()
        self._journal: AppendFile | None = None
        self._troubles: list[Trouble] = []
        self._has_failed = False

    def write(self, entries: Sequence[Entry]) -> None:
        """With no entries it writes an empty frame, which shows that the job is alive."""
        packed = self._packer.pack([*self._troubles, *entries])
        frame = files.frame(packed)
        self._journal = self._journal or AppendFile(self._folder, self._journal_path(), header=SIGNATURE)
        offset = self._journal.append(frame)
        # The entries are written, so from here on an OSError must not make the feed give them again.
        self._troubles = []
        self._chunk.add(packed)
        if offset == len(SIGNATURE):
            with suppress(OSError):
                self._main.append(b"")  # brings it back if the folder was emptied
            if self._number == 1:
                with self._compacting():
                    self._seal_killed_attempts()
        if offset + len(frame) >= JOURNAL_BYTES:
            self._turn()

    def close(self) -> None:
        if self._journal:
            self._turn()
        self._main.append(END_FRAME)

    def _journal_path(self) -> Path:
        return self._path.with_name(Piece(int(self._path.stem), self._number, self._number, "journal").name)

    def _turn(self) -> None:
        """Go on to the next chunk in any case. A journal that cannot be sealed stays, and can be read."""
        number, chunk, journal = self._number, self._chunk, self._journal_path()
        self._number, self._chunk, self._journal = number + 1, Chunk(), None
        self._thinner.note(chunk.notes)
        with self._compacting():
            self._seal(int(self._path.stem), number, chunk, self._main, self._values)
            journal.unlink(missing_ok=True)
            del chunk  # before thinning takes its own memory
            self._thinner.thin()

    @contextmanager
    def _compacting(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not self._has_failed:
                text = (
                    f"the run record could not be compacted ({error}), so it takes more disk; nothing is lost"
                )
                self._troubles, self._has_failed = [Trouble(time.time(), text)], True

    def _seal_killed_attempts(self) -> None:
        """Or a job that is often preempted would pile up journals. The last attempt may only be frozen."""
        pieces, last = files.pieces_in(self._path.parent), int(self._path.stem) - 1
        journals = [piece for piece in pieces if piece.kind == "journal" and piece.attempt < last]
        for number in sorted({piece.attempt for piece in journals}):
            with suppress(RecordError, FileNotFoundError):  # what cannot be read stays as it is
                self._seal_attempt(number, [piece for piece in journals if piece.attempt == number])
        if journals:
            self._thinner.thin()

    def _seal_attempt(self, number: int, journals: list[Piece]) -> None:
        path = files.attempt_file(self._folder, number)
        attempt = Attempt(path)
        attempt.refresh(journals)
        if attempt.start is None:
            return
        os.truncate(path, attempt.whole_bytes)
        if not attempt.sealed:  # it was never synced, so a crash may have left it unsigned
            files.values_file(path).unlink(missing_ok=True)
        main, values = (AppendFile(self._folder, one, SIGNATURE) for one in (path, files.values_file(path)))
        for chunk_number, chunk in attempt.open.items():
            self._seal(number, chunk_number, chunk, main, values)
        for journal in journals:
            path.with_name(journal.name).unlink(missing_ok=True)

    def _seal(self, attempt: int, number: int, chunk: Chunk, main: AppendFile, values: AppendFile) -> None:
        frames = [files.frame(chunk.column(key)) for key in chunk.last_steps]
        frames += [files.frame(chunk.clock()), files.frame(chunk.histograms)]
        first = values.append(b"".join(frames), sync=True)
        *offsets, clock, histograms = accumulate(map(len, frames[:-1]), initial=first)
        self._thinner.add(attempt, number, chunk.details())
        columns = {key: (at, step) for at, (key, step) in zip(offsets, chunk.last_steps.items(), strict=True)}
        notes = chunk.notes_and_roll()
        sealed = Sealed(number, notes, chunk.steps, clock, histograms if chunk.histograms else None, columns)
        main.append(files.frame([sealed]), sync=True)
