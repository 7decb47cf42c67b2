"""The two text files: the set-up, and the log of progress and findings."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from distlog.record.entries import Entry, Finding, RankInfo, Start, Trouble
from distlog.record.text import one_line
from distlog.sinks.appending import AppendFile
from distlog.sinks.wording import details, line_for


class TextSink:
    """Appends the lines that `render` gives for each entry."""

    def __init__(self, folder: Path, path: Path, render: Callable[[Entry], Iterator[str]]) -> None:
        self._file = AppendFile(folder, path)
        self._render = render

    def write(self, entries: Sequence[Entry]) -> None:
        if text := "".join(f"{one_line(line)}\n" for entry in entries for line in self._render(entry)):
            self._file.append(text.encode())

    def close(self) -> None:
        """The file is open only during a write."""


def log_lines(entry: Entry) -> Iterator[str]:
    line = f"distlog: {entry.text}" if isinstance(entry, Trouble) else line_for(entry)
    if line is not None:
        yield f"{_clock(getattr(entry, 'wall_time', None))} {line}"
    if isinstance(entry, Finding):
        yield from (f"    {detail}" for detail in details(entry))


def meta_lines(entry: Entry) -> Iterator[str]:
    if isinstance(entry, Start):
        started = {
            "started": _clock(entry.wall_time),
            "first step": entry.start_step,
            "ranks": entry.world_size,
        }
        yield from _section("run", {**started, **entry.setup})
        yield from _section("config", entry.config)
        yield from _section("environment", entry.environment)
        yield "[ranks]"
    elif isinstance(entry, RankInfo):
        stage = "" if entry.stage is None else f", stage {entry.stage}"
        yield f"rank {entry.rank}: host {entry.host}, pid {entry.pid}, device {entry.device}{stage}"


def _section(title: str, values: Mapping[str, object]) -> Iterator[str]:
    if values:
        yield f"[{title}]"
        yield from (f"{name}: {value}" for name, value in values.items())
        yield ""


def _clock(wall_time: float | None) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(wall_time))
