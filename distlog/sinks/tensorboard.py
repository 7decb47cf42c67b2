"""TensorBoard events."""

import functools
import itertools
import math
import socket
import struct
import textwrap
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from crc32c import crc32c
from tensorboardX import summary
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import HistogramProto, Summary

from distlog.record.entries import Entry, Finding, Histograms, RawEvent, Scalars, Start
from distlog.record.values import Histogram, Number
from distlog.sinks.appending import AppendFile
from distlog.sinks.tensorboard_layout import Layout
from distlog.sinks.wording import details

_pack_float = struct.Struct("<f").pack
_pack_length = struct.Struct("<Q").pack
_pack_crc = struct.Struct("<I").pack


class TensorBoardSink:
    """Appends tensorboardX's events itself. Its writers rewrite tags, and cannot get over a full disk."""

    def __init__(self, folder: Path, events_folder: Path, suffix: str) -> None:
        """`suffix` orders, and keeps apart, the files that are started within one second."""
        name = f"events.out.tfevents.{int(time.time())}.{suffix}.{socket.gethostname()}"
        first = Event(wall_time=time.time(), file_version="brain.Event:2")
        self._file = AppendFile(folder, events_folder / name, header=_framed(first))
        self._layout = Layout()

    def write(self, entries: Sequence[Entry]) -> None:
        events = [event for entry in entries for event in _events(entry)]
        if events:
            self._file.append(b"".join(map(_framed, [*events, *self._layout.update(entries)])))
            self._layout.written()

    def close(self) -> None:
        """The file is open only during a write."""


def _framed(event: Any) -> bytes:
    body = event.SerializeToString()
    length = _pack_length(len(body))
    return b"".join((length, _masked_crc(length), body, _masked_crc(body)))


def _masked_crc(data: bytes) -> bytes:
    crc = crc32c(data)
    return _pack_crc(((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def scalar_summary(values: dict[str, Number]) -> Any:
    """Parsing all values at once takes a fraction of the time of adding each to a message."""
    try:
        floats = list(map(_pack_float, values.values()))
    except (OverflowError, struct.error):
        floats = list(map(_pack_any_size, values.values()))
    pieces = itertools.chain.from_iterable(zip(map(_up_to_the_value, values), floats, strict=True))
    return Summary.FromString(b"".join(pieces))


@functools.lru_cache(1 << 16)
def _up_to_the_value(tag: str) -> bytes:
    """A serialized summary of one scalar, less the float32 at its end."""
    return bytes(Summary(value=[Summary.Value(tag=tag, simple_value=1)]).SerializeToString()[:-4])


def _pack_any_size(value: Number) -> bytes:
    try:
        return _pack_float(value)
    except (OverflowError, struct.error):
        return _pack_float(math.inf if value > 0 else -math.inf)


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


def _events(entry: Entry) -> Iterator[Any]:
    match entry:
        case Start():
            place = {"step": entry.start_step, "wall_time": entry.wall_time}
            # TensorBoard drops the points from this step on at every start but a run's first.
            yield Event(session_log=SessionLog(status=SessionLog.START), **place)
            if entry.config:
                # With no experiment summary to list metrics, TensorBoard offers all of the run's scalars.
                shown = {key: "None" if value is None else value for key, value in entry.config.items()}
                yield Event(summary=summary.hparams(shown, {})[1], **place)
        case Scalars():
            yield Event(step=entry.step, wall_time=entry.wall_time, summary=scalar_summary(entry.values))
        case Histograms():
            for tag, histogram in entry.values.items():
                yield Event(
                    step=entry.step, wall_time=entry.wall_time, summary=histogram_summary(tag, histogram)
                )
        case RawEvent():
            yield Event.FromString(entry.event)
        case Finding():
            # A tag each, since a finding's step may lie before an earlier one's, which would erase that.
            subject = entry.evidence.get("key") or "-".join(map(str, entry.ranks[:4])) or "job"
            # Indented, so that Markdown shows it as it is.
            text = "".join(f"    {line}\n" for line in (*textwrap.wrap(entry.message, 100), *details(entry)))
            message = summary.text(f"findings/{entry.kind}/{subject}", text)
            yield Event(step=entry.step, wall_time=time.time(), summary=message)
