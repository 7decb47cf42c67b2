"""The run record."""

from collections.abc import Sequence
from pathlib import Path

from distlog.record import files
from distlog.record.entries import Entry, Start, Stored


class RecordSink:
    def __init__(self, path: Path, start: Start) -> None:
        self._file = path.open("ab", buffering=0)
        self._size = 0
        self._append(files.SIGNATURE + files.frame([start]))

    def write(self, entries: Sequence[Entry]) -> None:
        self._append(files.frame([entry for entry in entries if isinstance(entry, Stored)]))

    def close(self) -> None:
        self._file.close()

    def _append(self, data: bytes) -> None:
        # A full disk can leave part of a frame, behind which nothing would be readable.
        if self._file.tell() != self._size:
            self._file.truncate(self._size)
        written = 0
        while written < len(data):
            written += self._file.write(data[written:])
        self._size += written
