"""TensorBoard events."""

import socket
import struct
import textwrap
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tensorboardX import summary
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import HistogramProto, Summary
from tensorboardX.record_writer import masked_crc32c

from distlog.record.entries import Entry, Finding, Histograms, RawEvent, Scalars, Start
from distlog.record.values import Histogram, Number
from distlog.sinks.appending import AppendFile
from distlog.sinks.wording import details


class TensorBoardSink:
    """Appends tensorboardX's events itself. Its writers rewrite tags, and cannot get over a full disk."""

    def __init__(self, folder: Path, events_folder: Path, suffix: str) -> None:
        """`suffix` orders, and keeps apart, the files that are started within one second."""
        name = f"events.out.tfevents.{int(time.time())}.{suffix}.{socket.gethostname()}"
        first = Event(wall_time=time.time(), file_version="brain.Event:2")
        self._file = AppendFile(folder, events_folder / name, header=_framed(first))

    def write(self, entries: Sequence[Entry]) -> None:
        if data := b"".join(_framed(event) for entry in entries for event in _events(entry)):
            self._file.append(data)

    def close(self) -> None:
        """The file is open only during a write."""


def _framed(event: Any) -> bytes:
    body = event.SerializeToString()
    length = struct.pack("<Q", len(body))
    return b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in (length, body))


def scalar_summary(values: dict[str, Number]) -> Any:
    message = Summary()
    for tag, value in values.items():
        message.value.add(tag=tag, simple_value=float(value))
    return message


def histogram_summary(tag: str, histogram: Histogram) -> Any:
    buckets = np.array(histogram.buckets()).reshape(-1, 2)
    message = HistogramProto(
        min=histogram.min if histogram.counts else 0,
        max=histogram.max if histogram.counts else 0,
        num=histogram.num,
        sum=histogram.sum,
        sum_squares=histogram.sum_squares,
        bucket_limit=buckets[:, 0],
        bucket=buckets[:, 1],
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
