"""How the reports show a job's goodput, which collector/account.py computes."""

from pathlib import Path

from msgspec import Struct

from distlog.collector.verdict import describe_missing_attempts
from distlog.diagnosis.goodput import Goodput
from distlog.utils.text import duration, format_count, one_line

MIN_SHOWN_SHARE = 0.0005  # a smaller loss would be shown as 0.0%
_MAX_LISTED_FOLDERS = 4


class GoodputSummary(Struct):
    """What the JSON outputs have of a `Goodput`."""

    wall_seconds: float
    productive_seconds: float
    lost_seconds: dict[str, float]


def summarize_goodput(goodput: Goodput) -> GoodputSummary:
    return GoodputSummary(goodput.wall_seconds, goodput.productive_seconds, goodput.lost_seconds)


def goodput_rows(goodput: Goodput) -> list[tuple[str, str, float]]:
    """Return the name, time and share of the productive part, and then of each loss, largest first."""
    parts = [("productive", goodput.productive_seconds), *goodput.losses(MIN_SHOWN_SHARE)]
    return [(name, duration(seconds), goodput.share(seconds)) for name, seconds in parts]


def describe_attempts(goodput: Goodput) -> str:
    """Return sentences about the job's restarts, or an empty string if it had none."""
    sentences = []
    if goodput.attempts > 1:
        names = [one_line(Path(folder).name) for folder in goodput.folders]
        listed = ", ".join(names) if len(names) <= _MAX_LISTED_FOLDERS else f"{names[0]} to {names[-1]}"
        where = f" in {listed}" if len(names) > 1 else ""
        redone = f", with {format_count(goodput.redone_steps, 'redone step')}" if goodput.redone_steps else ""
        sentences.append(f"This covers {goodput.attempts} attempts{where}{redone}.")
    if goodput.missing_attempts:
        sentences.append(f"The account is incomplete, because {describe_missing_attempts(goodput)}.")
    return " ".join(sentences)
