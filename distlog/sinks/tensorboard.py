"""The sink that writes TensorBoard event files, and lays out the phase-time charts in Custom Scalars."""

import functools
import itertools
import math
import re
import socket
import struct
import textwrap
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tensorboardX import summary
from tensorboardX.proto import layout_pb2
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import HistogramProto, Summary

from distlog.formats.event_files import frame_event
from distlog.schema.entries import (
    STANDARD_PHASES,
    Entry,
    Finding,
    Histograms,
    Points,
    RawEvent,
    Scalars,
    Start,
)
from distlog.schema.media import Media
from distlog.schema.rows import Ints
from distlog.schema.totals import Layout, to_rows
from distlog.schema.values import Histogram, Number
from distlog.sinks.tensorboard_config import ConfigWriter, hparams_summary
from distlog.sinks.tensorboard_media import media_summary
from distlog.sinks.text import stack_lines
from distlog.utils.files import AppendFile

_LAYOUT_TAG = "custom_scalars__config__"
_SLOWEST_RANK_TAG = "time_ms/slowest_rank"
_PHASE_TAG = re.compile(r"(time_ms|host_time_ms)/(.+)/median")
_CHARTS_TITLE = "Milliseconds a step{}: the median rank, in a band from the fastest to the slowest"
_pack_float = struct.Struct("<f").pack


class TensorBoardSink:
    """Appends entries to a new TensorBoard event file.

    It does not use tensorboardX's writers, because they alter tags and do not recover from a full disk.
    """

    def __init__(
        self,
        folder: Path,
        events_folder: Path,
        suffix: str,
        check_folder: Callable[[], None] | None = None,
        earlier_points: Callable[[], list[Scalars]] = list,
        is_curve: Callable[[str], bool] = lambda _name: False,
    ) -> None:
        """`suffix` goes into the file name, to distinguish and order files created in the same second.

        The first write calls `earlier_points`, for the points that the earlier attempts' files lack.
        """
        name = f"events.out.tfevents.{int(time.time())}.{suffix}.{socket.gethostname()}"
        first = Event(wall_time=time.time(), file_version="brain.Event:2")
        header = frame_event(first.SerializeToString())
        self._file = AppendFile(folder, events_folder / name, header, check_folder)
        self._earlier_points = earlier_points
        self._layout = _ChartLayout()
        self._is_curve = is_curve
        self._config = ConfigWriter(events_folder, check_folder)

    def write(self, entries: Sequence[Entry]) -> None:
        entries, events = [*self._earlier_points(), *entries], []
        for layout, group in itertools.groupby(entries, lambda e: isinstance(e, Points) and e.totals.layout):
            if layout:
                events += _points_events(list(group), layout)  # type: ignore[arg-type]
            else:
                for entry in group:
                    events += self._events(entry)
        events += [event.SerializeToString() for event in self._config.update(entries)]
        if events:
            events += [event.SerializeToString() for event in self._layout.update(entries)]
            self._file.append(b"".join(map(frame_event, events)))
            self._layout.is_written, self._earlier_points = True, list

    def close(self) -> None:
        """Do nothing, because the file is open only during a write."""

    def _events(self, entry: Entry) -> list[bytes]:
        if type(entry) is Scalars:  # distlog's own curves, which have the same tags in step after step
            try:
                return [_scalars_event(entry)]
            except (OverflowError, struct.error):
                pass  # `scalar_summary` writes such a value as infinite
        if not isinstance(entry, Media):
            return [event.SerializeToString() for event in _to_events(entry)]
        # A tag holds one type of data, and one item for each step.
        tag = f"{entry.name}/{entry.kind}" if self._is_curve(entry.name) else entry.name
        tag += f"/#{entry.index + 1}" if entry.index else ""
        event = Event(step=entry.step, wall_time=entry.wall_time, summary=media_summary(tag, entry))
        return [event.SerializeToString()]


def scalar_summary(values: dict[str, Number]) -> Any:
    """Build a protobuf `Summary` of scalars. Parsing it from bytes is far faster than adding each value."""
    try:
        floats = list(map(_pack_float, values.values()))
    except (OverflowError, struct.error):
        floats = list(map(_pack_float_or_inf, values.values()))
    pieces = itertools.chain.from_iterable(zip(map(_serialized_prefix, values), floats, strict=True))
    return Summary.FromString(b"".join(pieces))


def histogram_summary(tag: str, histogram: Histogram) -> Any:
    buckets = histogram.buckets()
    message = HistogramProto(
        min=histogram.min if histogram.counts else 0,
        max=histogram.max if histogram.counts else 0,
        num=histogram.num,
        sum=histogram.sum,
        sum_squares=histogram.sum_squares,
        bucket_limit=[limit for limit, _ in buckets],
        bucket=[count for _, count in buckets],
    )
    return Summary(value=[Summary.Value(tag=tag, histo=message)])


def _points_events(points: list[Points], layout: Layout) -> list[bytes]:
    """Serialize an event for each point, by writing its float32 values into a copy of a template."""
    template, positions = _summary_template(layout)
    with np.errstate(over="ignore"):
        values = to_rows([point.totals for point in points]).float_results().astype("<f4")
    summaries, size = bytearray(template) * len(points), len(template)
    rows = np.frombuffer(summaries, np.uint8).reshape(len(points), size)
    rows[:, positions] = values.view(np.uint8).reshape(len(points), -1)
    return [_event_head(point) + summaries[i * size : (i + 1) * size] for i, point in enumerate(points)]


def _scalars_event(entry: Scalars) -> bytes:
    """Serialize the event with one call of `struct`, which is several times faster than protobuf."""
    pack, template = _scalars_template(tuple(entry.values))
    fields = template.copy()
    fields[2::2] = entry.values.values()
    return _event_head(entry) + pack(*fields)


def _event_head(point: Points | Scalars) -> bytes:
    """The summary can be appended to this, because concatenating serialized messages merges their fields."""
    head: bytes = Event(step=point.step, wall_time=point.wall_time).SerializeToString()
    return head


def _summary_pieces(tags: Sequence[str]) -> tuple[bytes, list[bytes]]:
    """Return the start of a serialized `Event` with only a summary, and what precedes each float32 in it."""
    prefixes = [*map(_serialized_prefix, tags)]
    body = bytes(4).join([*prefixes, b""])
    return Event(summary=Summary.FromString(body)).SerializeToString().removesuffix(body), prefixes


@functools.lru_cache(16)
def _summary_template(layout: Layout) -> tuple[bytes, Ints]:
    """Return a serialized `Event` with only a summary of these keys, and the offsets of its values' bytes."""
    start, prefixes = _summary_pieces(layout.names)
    ends = len(start) + np.cumsum([len(prefix) + 4 for prefix in prefixes])
    return start + bytes(4).join([*prefixes, b""]), np.add.outer(ends, np.arange(-4, 0)).ravel()


@functools.lru_cache(64)
def _scalars_template(tags: tuple[str, ...]) -> tuple[Callable[..., bytes], list[Any]]:
    """Return a function that packs such an event, and its arguments, with 0 in place of each value."""
    start, prefixes = _summary_pieces(tags)
    packer = struct.Struct(f"<{len(start)}s" + "".join(f"{len(prefix)}sf" for prefix in prefixes))
    return packer.pack, [start, *(field for prefix in prefixes for field in (prefix, 0))]


def _to_events(entry: Entry) -> Iterator[Any]:
    match entry:
        case Start():
            position = {"step": entry.start_step, "wall_time": entry.wall_time}
            # On a resume (any START but the first), TensorBoard discards the points from this step on.
            yield Event(session_log=SessionLog(status=SessionLog.START), **position)
            if entry.config:
                yield Event(summary=hparams_summary(entry.config), **position)
        case Scalars():
            yield Event(step=entry.step, wall_time=entry.wall_time, summary=scalar_summary(entry.values))
        case Histograms():
            for tag, histogram in entry.values.items():
                message = histogram_summary(tag, histogram)
                yield Event(step=entry.step, wall_time=entry.wall_time, summary=message)
        case RawEvent():
            yield Event.FromString(entry.event)
        case Finding():
            # Use separate tags: under a shared tag, a finding with a lower step would erase earlier ones.
            subject = entry.evidence.get("key") or "-".join(map(str, entry.ranks[:4])) or "job"
            # Indent the text, so that Markdown shows it verbatim.
            lines = [*textwrap.wrap(entry.message, 100), *stack_lines(entry)]
            text = "".join(f"    {line}\n" for line in lines)
            message = summary.text(f"findings/{entry.kind}/{subject}", text)
            yield Event(step=entry.step, wall_time=time.time(), summary=message)


class _ChartLayout:
    """The charts in TensorBoard's Custom Scalars tab: each phase's time, from fastest to slowest rank.

    TensorBoard shows only a run's last layout, so the whole layout is written again when a phase appears.
    """

    def __init__(self) -> None:
        self._tags: set[str] = set()
        self._phases: set[tuple[str, str]] = set()  # each with the prefix of its tags, which names the clock
        self._user_categories: list[Any] = []  # from the user's call of `add_custom_scalars`
        self._step = 0
        self.is_written = True

    def update(self, entries: Sequence[Entry]) -> Iterator[Any]:
        """Look for new charts in the entries, and yield a layout event if any change is still unwritten."""
        for entry in entries:
            if isinstance(entry, Scalars) and not self._tags.issuperset(entry.values):
                self._add_tags(entry)
            elif isinstance(entry, RawEvent) and _LAYOUT_TAG.encode() in entry.event:
                self._add_user_layout(Event.FromString(entry.event))
        if self._phases and not self.is_written:
            message = summary.custom_scalars(self._charts())
            layouts = message.value[0].tensor.string_val
            layouts[0] = layout_pb2.Layout(category=self._user_categories).SerializeToString() + layouts[0]
            yield Event(step=self._step, wall_time=time.time(), summary=message)

    def _add_tags(self, entry: Scalars) -> None:
        new = [tag for tag in entry.values if tag not in self._tags]
        self._tags.update(new)
        phases = {(match[1], match[2]) for match in map(_PHASE_TAG.fullmatch, new) if match}
        if phases or _SLOWEST_RANK_TAG in new:
            self._phases |= phases
            self._mark_changed(entry.step)

    def _add_user_layout(self, event: Any) -> None:
        for value in event.summary.value:
            if value.tag == _LAYOUT_TAG:
                layout = layout_pb2.Layout.FromString(value.tensor.string_val[0])
                self._user_categories = list(layout.category)
                self._mark_changed(event.step)

    def _mark_changed(self, step: int) -> None:
        self.is_written = False
        self._step = max(self._step, step)  # TensorBoard uses the highest step's layout

    def _charts(self) -> dict[str, dict[str, tuple[str, list[str]]]]:
        charts = {}
        if _SLOWEST_RANK_TAG in self._tags:
            # Draw a band of zero width: TensorBoard smooths plain lines, which would blend rank numbers.
            charts["Stragglers"] = {"The rank with the most own work": ("Margin", [_SLOWEST_RANK_TAG] * 3)}
        clocks = {"time_ms": ""}
        if any(prefix == "host_time_ms" for prefix, _ in self._phases):
            clocks = {"time_ms": " on the GPU", "host_time_ms": " on the host"}
        phases = dict.fromkeys(["step", *STANDARD_PHASES, *sorted(phase for _, phase in self._phases)])
        for prefix, where in clocks.items():
            charts[_CHARTS_TITLE.format(where)] = {
                phase: ("Margin", [f"{prefix}/{phase}/{name}" for name in ("median", "min", "max")])
                for phase in reversed(phases)  # TensorBoard draws the last band first
                if (prefix, phase) in self._phases
            }
        return charts


@functools.lru_cache(1 << 16)
def _serialized_prefix(tag: str) -> bytes:
    """Return the serialized `Summary` of one scalar with this tag, without the float32 at its end."""
    return bytes(Summary(value=[Summary.Value(tag=tag, simple_value=1)]).SerializeToString()[:-4])


def _pack_float_or_inf(value: Number) -> bytes:
    try:
        return _pack_float(value)
    except (OverflowError, struct.error):
        return _pack_float(math.inf if value > 0 else -math.inf)
