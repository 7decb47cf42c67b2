"""Decides which folder a run goes to."""

import itertools
from pathlib import Path

from distlog.record import files

_CONTENTS = ("record", "tensorboard", "meta.txt", "train.log")


def claim(wanted: Path, *, resume: bool) -> Path:
    """Create a record file in `wanted`, or in `wanted-2`, `-3`, ... if a fresh run finds that one taken.

    Creating is atomic, also on NFS, so jobs that start together get one each without a lock.
    """
    for number in itertools.count(1):
        folder = wanted if resume or number == 1 else wanted.with_name(f"{wanted.name}-{number}")
        if not resume and any((folder / name).exists() for name in _CONTENTS):
            continue
        earlier = files.attempt_files(folder) if resume else []
        path = files.attempt_file(folder, int(earlier[-1].stem) + 1 if earlier else 1)
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            path.touch(exist_ok=False)
        except FileExistsError:
            continue
        return path
    raise AssertionError("unreachable")
