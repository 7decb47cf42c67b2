"""`distlog analyze`."""

import io
import sys
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from distlog.cli.errors import fail
from distlog.record.files import RecordError
from distlog.record.reader import read
from distlog.report.analysis import analysis_of, as_json
from distlog.report.terminal import render


def analyze(
    path: Annotated[Path, typer.Argument(metavar="PATH", help="A run folder, live or ended.")],
    json: Annotated[bool, typer.Option("--json", help="Print the slowdown and findings as JSON.")] = False,
) -> None:
    """Say what slows a run down, and where each rank's time went."""
    try:
        run = read(path)
    except (OSError, RecordError) as error:
        fail(error)
    if not run.timings.steps and not run.findings:
        fail(f"{path} holds no step times: distlog did not write it, or no step has finished yet")
    analysis = analysis_of(run.timings, run.findings)
    if json:
        print(as_json(analysis))
        return
    if isinstance(sys.stdout, io.TextIOWrapper):  # names may not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    console = Console()
    # In a pipe a finding stays on one line, for grep.
    console.print(render(analysis), soft_wrap=not console.is_terminal)
