"""`distlog analyze`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from distlog.cli.errors import fail, file_errors
from distlog.cli.opening import opened, standard_output, working

if TYPE_CHECKING:
    from distlog.report.analysis import Analysis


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
    from distlog.report.analysis import as_json  # numpy would slow down `distlog --help`

    analysis = _analysis_at(path.expanduser())
    if json:
        print(as_json(analysis))
    else:
        _show(analysis)
    worst = max(analysis.findings, key=lambda finding: finding.cost, default=None)
    if worst is not None and max_cost is not None and worst.cost > max_cost:
        fail(f"the {worst.kind} finding costs {worst.cost:.3f}, more than --max-cost {max_cost:g}", status=3)


def _analysis_at(path: Path) -> "Analysis":
    from distlog.record.timing_csv import read_timings
    from distlog.report.analysis import analysis_of, analysis_of_run

    if not path.exists():
        fail(f"{path} does not exist")
    if not path.is_dir():
        with file_errors(), working(f"Reading {path}"):
            return analysis_of(read_timings(path))
    with opened(path) as history:
        analysis = analysis_of_run(history)
    if not (analysis.timings.steps or analysis.findings or analysis.thinned_before):
        fail(f"{path} holds no step times: distlog did not write it, or no step has finished yet")
    return analysis


def _show(analysis: "Analysis") -> None:
    from distlog.report.terminal import render

    console = standard_output()
    # In a pipe a finding stays on one line, for grep.
    console.print(render(analysis), soft_wrap=not console.is_terminal)
