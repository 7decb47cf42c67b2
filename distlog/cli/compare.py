"""`distlog compare`."""

from pathlib import Path
from typing import Annotated

import typer

from distlog.cli.opening import opened, refuse_foreign, standard_output


def compare(
    a: Annotated[Path, typer.Argument(metavar="A", help="The run folder from before the change.")],
    b: Annotated[Path, typer.Argument(metavar="B", help="The run folder from after it.")],
    json: Annotated[bool, typer.Option("--json", help="Print the comparison as JSON.")] = False,
) -> None:
    """Say whether a change worked: two runs' speed, phases, findings, final metrics and config."""
    from distlog.report.comparison import comparison_of
    from distlog.report.comparison_text import as_json, render

    with opened(a) as before:
        refuse_foreign(before)
    with opened(b) as after:
        refuse_foreign(after)
        comparison = comparison_of(before, after)
    if json:
        print(as_json(comparison))
    else:
        console = standard_output()
        # In a pipe the verdict and each finding stay on one line, for grep.
        console.print(render(comparison), soft_wrap=not console.is_terminal)
