"""`distlog export`."""

from distlog.cli.errors import fail


def export() -> None:
    fail("export is not built yet")
