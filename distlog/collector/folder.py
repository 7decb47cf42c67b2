"""Decides which folder a run goes to."""

import os
import time
from pathlib import Path

from distlog.record import files
from distlog.sinks.record import END_FRAME

_CONTENTS = ("record", "tensorboard", "meta.txt", "train.log")
# A running job adds to its record at least this often.
HEARTBEAT_SECONDS = 1.0
_WATCH_SECONDS = 2.5


def claim(wanted: Path, *, resume: bool) -> Path:
    """Create the record file of a new attempt in `wanted`, or if that is taken, in `wanted-2`, `-3`, ...

    Creating is atomic, also on NFS, so jobs that start together get one each without a lock.
    """
    earlier = files.attempt_files(wanted)
    path = files.attempt_file(wanted, int(earlier[-1].stem) + 1 if earlier else 1)
    if resume and not (earlier and _is_running(earlier[-1])) and _create(path):
        return path
    folder, number = wanted, 1
    while any((folder / name).exists() for name in _CONTENTS) or not _create(files.attempt_file(folder, 1)):
        number += 1
        folder = wanted.with_name(f"{wanted.name}-{number}")
    return files.attempt_file(folder, 1)


def _create(path: Path) -> bool:
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        path.touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def _is_running(attempt: Path) -> bool:
    """A record without an end belongs to a job that runs or was killed. Only watching it tells which."""
    try:
        sizes = _sizes(attempt)
        age = time.time() - max(path.stat().st_mtime for path in sizes)
        deadline = time.monotonic() + _WATCH_SECONDS - max(age, 0)
        while not _has_ended(attempt) and time.monotonic() < deadline:
            time.sleep(0.1)
            if _sizes(attempt) != sizes:
                return True
    except OSError as error:
        if error.errno not in files.GONE:
            raise
        return True  # it has just sealed a journal
    return False


def _sizes(attempt: Path) -> dict[Path, int]:
    sizes = {}
    for path in (attempt, *attempt.parent.glob(f"{attempt.stem}.*.journal")):
        with path.open("rb") as file:  # NFS would answer a bare stat from its cache
            sizes[path] = file.seek(0, os.SEEK_END)
    return sizes


def _has_ended(attempt: Path) -> bool:
    with attempt.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - len(END_FRAME)))
        return file.read() == END_FRAME
