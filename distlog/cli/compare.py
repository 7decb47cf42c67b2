"""`distlog compare`."""

from distlog.cli.errors import fail


def compare() -> None:
    fail("compare is not built yet")
