"""How a command opens a run and its output, and shows that it is working."""

import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from distlog.cli.errors import fail, file_errors
from distlog.record.text import one_line

if TYPE_CHECKING:
    from rich.console import Console

    from distlog.record.history import History


@contextmanager
def opened(path: Path) -> Iterator["History"]:
    """The run. Reading is lazy, so do the work in the block; print the result after it, past the spinner."""
    from distlog.record.history import History

    with file_errors(), working(f"Reading {path}"):
        yield History(path)


def refuse_foreign(history: "History") -> None:
    """`History` also opens another program's event files."""
    if history.start is None:
        fail(f"{history.folder} holds no distlog run: distlog did not write it, or its job has not started")


def standard_output() -> "Console":
    from rich.console import Console

    if isinstance(sys.stdout, io.TextIOWrapper):  # names may not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    return Console()


@contextmanager
def working(what: str) -> Iterator[None]:
    """A spinner with the time so far, on standard error if that is a terminal."""
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
    from rich.table import Column

    console = Console(stderr=True, soft_wrap=True)
    label = Column(no_wrap=True, overflow="crop")  # an ellipsis is not ASCII
    text = TextColumn("{task.description}", markup=False, table_column=label)
    columns = SpinnerColumn("line"), text, TimeElapsedColumn()
    # FORCE_COLOR makes rich take a log file for a terminal.
    quiet = not (console.file.isatty() and console.is_interactive)
    with Progress(
        *columns, console=console, transient=True, redirect_stdout=False, disable=quiet
    ) as progress:
        progress.add_task(one_line(what), total=None)
        yield
