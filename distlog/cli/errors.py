"""How a command warns, and how it gives up."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

import typer

from distlog.record.files import RecordError
from distlog.record.text import one_line


def warn(reason: object) -> None:
    print(f"distlog: {one_line(str(reason))}", file=sys.stderr)


def fail(reason: object, status: int = 1) -> NoReturn:
    warn(reason)
    raise typer.Exit(status)


@contextmanager
def file_errors() -> Iterator[None]:
    """A file that cannot be read or written ends the command with one line."""
    try:
        yield
    except BrokenPipeError:
        raise  # as after `| head`, which typer ends without a word
    except (OSError, RecordError) as error:
        fail(error)
