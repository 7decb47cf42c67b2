"""Decides whether a run folder still belongs to an attempt.

A folder can be moved, emptied or unmounted while its job runs, and another job can then start at the same
path, or resume the run of a suspended job. Inode numbers, locks and cached attributes are unreliable on NFS
and across a remount, so an attempt recognizes its files by a random token in their content.
"""

import errno
import os
import secrets
import threading
from contextlib import suppress
from pathlib import Path

from distlog.record import files
from distlog.record.chunk import SealedChunk
from distlog.record.files import SIGNATURE, IncrementalReader, RecordError
from distlog.schema.entries import End, Start
from distlog.utils.files import FolderTakenError

_FINGERPRINT_BYTES = 64  # enough for a token, or for the checksum of the `Start` in a file without one


class Claim:
    """An attempt's right to change its run folder. Creating a claim writes the attempt's main file."""

    def __init__(self, main_file: Path, start: Start) -> None:
        self.token = secrets.token_hex(8)
        self.file_header = SIGNATURE + files.encode_frame([{"type": "owner", "token": self.token}])
        self.main_header = self.file_header + files.encode_frame([start])
        self._main_file = main_file
        self._folder = main_file.parent.parent
        self._next_main_file = files.main_file(self._folder, int(main_file.stem) + 1)
        self._earlier = self._other_attempts()
        self._was_taken = False
        self._is_creating = True  # whether an incomplete main file is this attempt's own
        self._lock = threading.Lock()  # each sink checks from its own thread
        main_file.parent.mkdir(exist_ok=True)
        main_file.touch()
        self.check()

    def check(self) -> None:
        """Raise OSError unless the folder is this attempt's. An emptied folder is claimed again."""
        with self._lock:
            try:
                self._check()
            except FolderTakenError:
                self._was_taken = True
                raise
            except FileNotFoundError as error:
                cause = f"the run folder {self._folder} was moved, deleted or unmounted"
                raise FileNotFoundError(errno.ENOENT, f"{error.strerror}: {cause}") from None
            self._was_taken = False

    def delete(self, path: Path) -> None:
        self.check()
        path.unlink(missing_ok=True)

    def _check(self) -> None:
        content = _read_start(self._main_file, len(self.file_header))
        if content is None:
            self._recreate_main_file()
        elif content != self.file_header and not (self._is_creating and self.file_header.startswith(content)):
            raise FolderTakenError(self._folder)
        if self._is_creating:
            with self._main_file.open("r+b") as file:
                if not self.file_header.startswith(file.read(len(self.file_header))):
                    raise FolderTakenError(self._folder)
                file.seek(0)
                file.write(self.main_header)
            self._is_creating = False
        os.scandir(self._main_file.parent).close()  # makes NFS forget that a name was missing, if it is stale
        if _read_start(self._next_main_file, 0) is not None:
            raise FolderTakenError(self._folder, "another job has resumed the run in {}")

    def _recreate_main_file(self) -> None:
        # Fail if the run folder is missing. If its disk is unmounted, a new folder would be on another disk.
        os.scandir(self._folder).close()
        if self._was_taken or self._other_attempts() - self._earlier:
            raise FolderTakenError(self._folder)
        self._main_file.parent.mkdir(exist_ok=True)
        try:
            self._main_file.touch(exist_ok=False)
        except FileExistsError:
            raise FolderTakenError(self._folder) from None
        if self._other_attempts() - self._earlier:  # a job has started at the same moment
            self._main_file.unlink()
            raise FolderTakenError(self._folder)
        self._is_creating = True

    def _other_attempts(self) -> set[tuple[str, bytes]]:
        others = (path for path in files.main_files(self._folder) if path != self._main_file)
        starts = ((path.name, _read_start(path, _FINGERPRINT_BYTES)) for path in others)
        # Leave out the signature, which changes when a killed attempt of an earlier version is sealed.
        return {(name, start[len(SIGNATURE) :]) for name, start in starts if start is not None}


def owns_folder(start: Start) -> bool:
    """For a sink, which knows only its `Start`: whether the folder is there and no other job has it."""
    with suppress(OSError, RecordError):
        if not (paths := files.main_files(Path(start.dir))):
            return Path(start.dir).is_dir()
        first = next(IncrementalReader(paths[-1], list[Start | SealedChunk | End]).read(), None)
        return isinstance(first, Start) and first.wall_time == start.wall_time
    return False


def _read_start(path: Path, size: int) -> bytes | None:
    """Return a file's first bytes, or None if it is missing. NFS would answer a plain stat from its cache."""
    try:
        descriptor = os.open(path, os.O_RDONLY)  # cheaper than a file object, and every write calls this
        try:
            return os.read(descriptor, size)
        finally:
            os.close(descriptor)
    except FileNotFoundError:
        return None
