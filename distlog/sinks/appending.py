"""Appends to a file of the run folder, all or nothing."""

import os
from io import FileIO
from pathlib import Path


class AppendFile:
    """Opens the file for each write, so that it gets over a remount, and NFS clients see the data."""

    def __init__(self, folder: Path, path: Path, header: bytes = b"") -> None:
        self._folder = folder
        self._path = path
        self._header = header
        self._torn_at: int | None = None
        self.append(b"")

    def append(self, data: bytes, *, sync: bool = False) -> int:
        """Returns the offset of `data`. With `sync` it outlasts a crash of the machine."""
        with self._open() as file:
            size = os.fstat(file.fileno()).st_size
            # A full disk leaves part of a write, behind which nothing would be readable.
            if self._torn_at is not None and self._torn_at < size:
                size = file.truncate(self._torn_at)
            self._torn_at = size
            rest = memoryview(data if size else self._header + data)
            while rest:
                rest = rest[file.write(rest) :]
            if sync:
                os.fsync(file.fileno())
        self._torn_at = None  # only now, since NFS reports a failed write on closing
        return size or len(self._header)

    def _open(self) -> FileIO:
        try:
            return self._path.open("ab", buffering=0)
        except FileNotFoundError:
            # Never the run folder itself: if its disk is unmounted, that would write to the one underneath.
            if self._path.parent != self._folder:
                self._path.parent.mkdir(exist_ok=True)
            return self._path.open("ab", buffering=0)
