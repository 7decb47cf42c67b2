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
from distlog.record.timing_csv import read_timings
from distlog.report.analysis import Analysis, analysis_of, as_json
from distlog.report.terminal import render


def analyze(
    path: Annotated[
        Path, typer.Argument(metavar="PATH", help="A run folder, live or ended, or a CSV file of timings.")
    ],
    json: Annotated[bool, typer.Option("--json", help="Print the slowdown and findings as JSON.")] = False,
    max_cost: Annotated[
        float | None,
        typer.Option(metavar="SHARE", help="Exit with status 3 if a finding costs more, such as 0.1."),
    ] = None,
) -> None:
    """Say what slows a run down, and where each rank's time went."""
    if max_cost is not None and not 0 <= max_cost <= 1:
        raise typer.BadParameter("--max-cost is a share from 0 to 1, such as 0.1 for 10%")
    try:
        analysis = _analysis_at(path.expanduser())
    except (OSError, RecordError) as error:
        fail(error)
    if json:
        print(as_json(analysis))
    else:
        _show(analysis)
    worst = max(analysis.findings, key=lambda finding: finding.cost, default=None)
    if worst is not None and max_cost is not None and worst.cost > max_cost:
        fail(f"the {worst.kind} finding costs {worst.cost:.3f}, more than --max-cost {max_cost:g}", status=3)


def _analysis_at(path: Path) -> Analysis:
    if not path.exists():
        fail(f"{path} does not exist")
    if not path.is_dir():
        return analysis_of(read_timings(path))
    run = read(path)
    if not run.timings.steps and not run.findings:
        fail(f"{path} holds no step times: distlog did not write it, or no step has finished yet")
    return analysis_of(run.timings, run.findings, run.samples)


def _show(analysis: Analysis) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # names may not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    console = Console()
    # In a pipe a finding stays on one line, for grep.
    console.print(render(analysis), soft_wrap=not console.is_terminal)
