"""The lines that the console and the text log have in common."""

from collections.abc import Iterator

from distlog.record.entries import STANDARD_PHASES, Entry, Finding, Line, Progress, Start, Verbatim
from distlog.record.text import duration, milliseconds, name_ranks, one_line
from distlog.record.values import Number

_MAX_VALUES = 6
_SHORT = {"forward": "fwd", "backward": "bwd", "optimizer": "opt"}
_RATES = {
    "throughput/samples_per_s": "{:,.1f} samples/s",
    "throughput/tokens_per_s": "{:,.0f} tokens/s",
    "throughput/mfu": "MFU {:.1%}",
}


def line_for(entry: Entry) -> str | None:
    match entry:
        case Start():
            ranks = count_of(entry.world_size, "rank")
            resumed = f", from step {entry.start_step}" if entry.start_step else ""
            return one_line(f"distlog: logging {ranks} to {entry.dir}{resumed}")
        case Progress():
            return one_line(_progress(entry))
        case Finding():
            return one_line(f"{entry.kind}: {entry.message}")
        case Verbatim():
            return one_line(entry.text)
        case Line():
            return one_line(f"[{name_ranks(entry.ranks)}] {entry.text}" if entry.ranks else entry.text)
    return None


def details(finding: Finding) -> Iterator[str]:
    """A finding's traceback, or its stacks."""
    yield from map(one_line, finding.evidence.get("traceback", ()))
    for stack in finding.evidence.get("stacks", ()):
        yield f"stack of {name_ranks(stack['ranks'])}, innermost last:"
        yield from (f"  {one_line(frame)}" for frame in stack["frames"])


def _progress(progress: Progress) -> str:
    parts = [f"step {progress.steps_done}" + (f"/{progress.total_steps}" if progress.total_steps else "")]
    values = list(progress.values.items())
    parts += [f"{name} {number(value)}" for name, value in values[:_MAX_VALUES]]
    if len(values) > _MAX_VALUES:
        parts.append(f"+{len(values) - _MAX_VALUES} more")
    if seconds := sum(progress.phases.values()):
        parts.append(f"{duration(seconds)}/step")
        if set(progress.phases) != {"other"}:
            parts.append(_phases(progress.phases, seconds))
        parts += [form.format(progress.rates[tag]) for tag, form in _RATES.items() if tag in progress.rates]
        if progress.total_steps and progress.total_steps > progress.steps_done:
            parts.append(f"ETA {duration(seconds * (progress.total_steps - progress.steps_done))}")
    return " | ".join(parts)


def _phases(phases: dict[str, float], step_seconds: float) -> str:
    """In the unit of the step's time, without those under 1% of it."""
    names = [
        name
        for name in dict.fromkeys((*STANDARD_PHASES, *phases))
        if phases.get(name, 0) >= step_seconds / 100
    ]
    unit = milliseconds if step_seconds < 1 else "{:.2f}".format
    return " ".join(f"{_SHORT.get(name, name)} {unit(phases[name])}" for name in names)


def count_of(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"


def number(value: Number) -> str:
    return f"{value:,}" if isinstance(value, int) and abs(value) < 1e12 else f"{value:.4g}"
