"""`distlog report`."""

from distlog.cli.errors import fail


def report() -> None:
    fail("report is not built yet")
