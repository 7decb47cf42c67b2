"""How a command gives up."""

import sys
from typing import NoReturn

import typer

from distlog.record.text import one_line


def fail(reason: object, status: int = 1) -> NoReturn:
    print(f"distlog: {one_line(str(reason))}", file=sys.stderr)
    raise typer.Exit(status)
