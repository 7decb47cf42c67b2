"""`distlog top`."""

from distlog.cli.errors import fail


def top() -> None:
    fail("top is not built yet")
