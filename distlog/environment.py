"""The environment variables that change a run without a change to its script."""

import os
from collections.abc import Sequence
from pathlib import Path

VERBOSITIES = ("normal", "quiet", "silent", "verbose")
_NO, _YES = ("0", "false", "no", "off"), ("1", "true", "yes", "on")


def moved(folder: Path) -> Path:
    """Beneath DISTLOG_DIR, and not in its place, or one experiment's resume would supersede another's."""
    if not (root := os.environ.get("DISTLOG_DIR")):
        return folder
    if "://" in root:
        raise ValueError(f"DISTLOG_DIR must be the path of a local or mounted folder, not {root!r}")
    base = Path(os.path.abspath(os.path.expanduser(root)))
    if folder.is_relative_to(base):
        return folder
    return base / folder.relative_to(Path.cwd() if folder.is_relative_to(Path.cwd()) else folder.anchor)


def verbosity() -> str:
    return _one_of("DISTLOG_VERBOSITY", VERBOSITIES)


def disabled() -> bool:
    return _one_of("DISTLOG_DISABLE", (*_NO, *_YES)) in _YES


def _one_of(variable: str, choices: Sequence[str]) -> str:
    value = os.environ.get(variable, "").strip().lower() or choices[0]
    if value not in choices:
        raise ValueError(f"{variable} is {os.environ[variable]!r}: use one of {', '.join(choices)}")
    return value
