"""Reads what a run has written."""

import time

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import distlog
from distlog.record import files


def points(folder):
    """`{tag: [(step, value), ...]}`, from `distlog.read`."""
    run = distlog.read(folder)
    return {tag: [(step, value) for step, value, _ in run.scalar(tag)] for tag in run.tags}


def events(folder):
    """TensorBoard's own reading of the event files."""
    keep_all = {"scalars": 0, "histograms": 0, "tensors": 0}
    return EventAccumulator(str(folder / "tensorboard"), size_guidance=keep_all).Reload()


def event_points(folder):
    """As `points`, without distlog's own curves."""
    loaded = events(folder)
    tags = [tag for tag in loaded.Tags()["scalars"] if not tag.startswith(("time_ms/", "system/"))]
    return {tag: [(event.step, event.value) for event in loaded.Scalars(tag)] for tag in tags}


def stored(folder, kind):
    entries = (entry for path in files.attempt_files(folder) for entry in files.read_entries(path))
    return [entry for entry in entries if isinstance(entry, kind)]


def log_lines(folder):
    """The text log, without its timestamps."""
    return [line[20:] for line in (folder / "train.log").read_text(encoding="utf-8").splitlines()]


def eventually(condition, timeout=30):
    """The first true result of `condition()`."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout} s"
        time.sleep(0.05)
    return result
