"""The run record."""

from collections.abc import Sequence
from pathlib import Path

from distlog.record import files
from distlog.record.entries import End, Entry, Start, Stored
from distlog.sinks.appending import AppendFile

END_FRAME = files.frame([End()])


class RecordSink:
    def __init__(self, folder: Path, path: Path, start: Start) -> None:
        self._file = AppendFile(folder, path, header=files.SIGNATURE + files.frame([start]))

    def write(self, entries: Sequence[Entry]) -> None:
        """With no entries it writes an empty frame, which shows that the job is alive."""
        stored = [entry for entry in entries if isinstance(entry, Stored) and not isinstance(entry, Start)]
        self._file.append(files.frame(stored))

    def close(self) -> None:
        self._file.append(END_FRAME)
