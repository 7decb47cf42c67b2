"""Who writes files, and how a file is replaced without ever being torn."""

import contextlib
import glob
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from distlog.world import World, find_world

PathName = str | os.PathLike[str]


def is_writer() -> bool:
    return (find_world() or World()).rank == 0


def as_path(argument: str, value: Any) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"{argument} must be a path, not {type(value).__name__}")
    return Path(value)


def ensure_dir(dirname: PathName) -> None:
    """Make a folder and its parents. Any number of ranks may do so at once."""
    as_path("dirname", dirname).mkdir(parents=True, exist_ok=True)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path` once it is whole and on disk."""
    path = path.resolve()  # so that a link stays a link
    ensure_dir(path.parent)
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        with partial.open("xb") as file:
            with contextlib.suppress(OSError):  # there may be no old file, or no modes on this file system
                shutil.copymode(path, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        partial.unlink(missing_ok=True)


def remove_leftovers(path: Path) -> None:
    """Delete what a process left behind when it was killed while replacing `path`."""
    path = path.resolve()
    for partial in path.parent.glob(f".{glob.escape(path.name)}.{'[0-9a-f]' * 8}.partial"):
        partial.unlink(missing_ok=True)
