"""Formats entries as lines of text, for the console and the text files, and writes those files."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from distlog.schema.config import ConfigUpdate
from distlog.schema.entries import (
    STANDARD_PHASES,
    Entry,
    Finding,
    InternalWarning,
    Line,
    LoggerLine,
    Progress,
    RankInfo,
    Start,
)
from distlog.utils.files import AppendFile
from distlog.utils.text import duration, format_count, format_number, format_ranks, milliseconds, one_line

MetaEntry = Start | ConfigUpdate | RankInfo  # what `meta_lines` shows
_MAX_PROGRESS_VALUES = 6
_PHASE_ABBREVIATIONS = {"forward": "fwd", "backward": "bwd", "optimizer": "opt"}
_RATE_FORMATS = {
    "throughput/samples_per_s": "{:,.1f} samples/s",
    "throughput/tokens_per_s": "{:,.0f} tokens/s",
    "throughput/mfu": "MFU {:.1%}",
}


class TextSink:
    """Appends entries to a text file. The function `render` turns each entry into lines."""

    def __init__(
        self,
        folder: Path,
        path: Path,
        render: Callable[[Entry], Iterator[str]],
        check_folder: Callable[[], None] | None = None,
    ) -> None:
        self._file = AppendFile(folder, path, check_folder=check_folder)
        self._render = render
        self._rank_lines: dict[int, list[str]] = {}

    def write(self, entries: Sequence[Entry]) -> None:
        if text := "".join(f"{one_line(line)}\n" for entry in entries for line in self._lines(entry)):
            self._file.append(text.encode())

    def close(self) -> None:
        """Do nothing, because the file is open only during a write."""

    def _lines(self, entry: Entry) -> list[str]:
        lines = list(self._render(entry))
        if isinstance(entry, RankInfo):  # it is sent again whenever a field changes, shown here or not
            if self._rank_lines.get(entry.rank) == lines:
                return []
            self._rank_lines[entry.rank] = lines
        return lines


def log_lines(entry: Entry) -> Iterator[str]:
    """Yield an entry's lines for train.log: its console line with a timestamp, and any stack traces."""
    line = f"distlog: {entry.text}" if isinstance(entry, InternalWarning) else console_line(entry)
    if line is not None:
        yield f"{_timestamp(getattr(entry, 'wall_time', None))} {line}"
    if isinstance(entry, ConfigUpdate):
        timestamp = _timestamp(entry.wall_time)
        yield from (f"{timestamp} config {key}: {value}" for key, value in entry.values.items())
    if isinstance(entry, Finding):
        yield from (f"    {detail}" for detail in stack_lines(entry))


def meta_lines(entry: Entry) -> Iterator[str]:
    """Yield an entry's lines for meta.txt, which describes the run's set-up and lists its ranks."""
    if isinstance(entry, Start):
        started = {
            "started": _timestamp(entry.wall_time),
            "first step": entry.start_step,
            "ranks": entry.world_size,
        }
        yield from _section("run", {**started, **entry.setup})
        yield from _section("config", entry.config)
        yield from _section("environment", entry.environment)
        yield "[ranks]"
    elif isinstance(entry, ConfigUpdate):
        yield ""
        yield from _section(f"config from step {entry.step}", entry.values)
        yield "[ranks]"  # a rank may be listed at any time
    elif isinstance(entry, RankInfo):
        stage = "" if entry.stage is None else f", stage {entry.stage}"
        yield f"rank {entry.rank}: host {entry.host}, pid {entry.pid}, device {entry.device}{stage}"


def console_line(entry: Entry) -> str | None:
    """Return the line that the console shows for an entry, or None if that type of entry is not shown."""
    match entry:
        case Start():
            ranks = format_count(entry.world_size, "rank")
            resumed = f", from step {entry.start_step}" if entry.start_step else ""
            return one_line(f"distlog: logging {ranks} to {entry.dir}{resumed}")
        case Progress():
            return one_line(_format_progress(entry))
        case Finding():
            return one_line(f"{entry.kind}: {entry.message}")
        case LoggerLine():
            return one_line(entry.text)
        case Line():
            return one_line(f"[{format_ranks(entry.ranks)}] {entry.text}" if entry.ranks else entry.text)
    return None


def stack_lines(finding: Finding) -> Iterator[str]:
    """Yield the lines of the traceback or the stack traces in a finding's evidence."""
    yield from map(one_line, finding.evidence.get("traceback", ()))
    for stack in finding.evidence.get("stacks", ()):
        yield f"stack of {format_ranks(stack['ranks'])}, innermost last:"
        yield from (f"  {one_line(frame)}" for frame in stack["frames"])


def _format_progress(progress: Progress) -> str:
    parts = [f"step {progress.steps_done}" + (f"/{progress.total_steps}" if progress.total_steps else "")]
    values = list(progress.values.items())
    parts += [f"{name} {format_number(value)}" for name, value in values[:_MAX_PROGRESS_VALUES]]
    if len(values) > _MAX_PROGRESS_VALUES:
        parts.append(f"+{len(values) - _MAX_PROGRESS_VALUES} more")
    if seconds := sum(progress.phases.values()):
        parts.append(f"{duration(seconds)}/step")
        if set(progress.phases) != {"other"}:
            parts.append(_format_phases(progress.phases, seconds))
        rates = progress.rates
        parts += [template.format(rates[tag]) for tag, template in _RATE_FORMATS.items() if tag in rates]
        if progress.total_steps and progress.total_steps > progress.steps_done:
            parts.append(f"ETA {duration(seconds * (progress.total_steps - progress.steps_done))}")
    return " | ".join(parts)


def _format_phases(phases: dict[str, float], step_seconds: float) -> str:
    """Format the phases that take at least 1% of the step, in the same unit as the step's time."""
    ordered = dict.fromkeys((*STANDARD_PHASES, *phases))
    names = [name for name in ordered if phases.get(name, 0) >= step_seconds / 100]
    format_time = milliseconds if step_seconds < 1 else "{:.2f}".format
    return " ".join(f"{_PHASE_ABBREVIATIONS.get(name, name)} {format_time(phases[name])}" for name in names)


def _section(title: str, values: Mapping[str, object]) -> Iterator[str]:
    if values:
        yield f"[{title}]"
        yield from (f"{name}: {value}" for name, value in values.items())
        yield ""


def _timestamp(wall_time: float | None) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(wall_time))
