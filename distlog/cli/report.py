"""`distlog report`."""

from pathlib import Path
from typing import Annotated

import typer

from distlog.cli.errors import fail
from distlog.cli.opening import opened, refuse_foreign
from distlog.record.text import one_line
from distlog.training.writing import replacing


def report(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run folder, live or ended.")],
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", help="An .html file, or a folder to put it in.", show_default="RUN/report.html"
        ),
    ] = None,
) -> None:
    """Write a run's verdict, heat maps and curves as one HTML file that opens offline."""
    from distlog.report.html.page import FILE_NAME, page

    path = (output or run).expanduser()
    with opened(run) as history:
        if not history.tags:
            refuse_foreign(history)
        path = path / FILE_NAME if path.is_dir() else path
        # No file of a run has this ending, so a slip cannot replace one.
        if path.resolve().suffix.lower() not in (".html", ".htm"):
            fail(f"{path.resolve()} is neither a folder nor named *.html")
        content = page(history)
    try:
        with replacing(path) as file:
            file.write(content)
    except OSError as error:
        fail(f"cannot write {path}: {error.strerror}; choose another place with --output")
    print(one_line(str(path)))
