"""TensorBoard events."""

import contextlib
import textwrap
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tensorboardX import summary
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import HistogramProto, Summary

from distlog.record.entries import Entry, Finding, Histograms, Scalars, Start
from distlog.record.values import Histogram, Number


class TensorBoardSink:
    """Uses tensorboardX's synchronous writer. `SummaryWriter` rewrites tags, and its flush loses events."""

    def __init__(self, folder: Path, attempt: str) -> None:
        folder.mkdir(exist_ok=True)
        self._prefix = str(folder / "events")
        self._attempt = attempt
        self._files = 0
        self._writer: Any = None

    def write(self, entries: Sequence[Entry]) -> None:
        events = [event for entry in entries for event in _events(entry)]
        if not events:
            return
        if self._writer is None:
            self._files += 1
            # The rest of a file's name only changes once a second.
            self._writer = EventsWriter(self._prefix, f".{self._attempt}.{self._files:04d}")
        try:
            for event in events:
                self._writer.write_event(event)
            self._writer.flush()
        except OSError:
            # TensorBoard stops reading a file at a torn event, so the next write starts a new one.
            with contextlib.suppress(OSError):
                self.close()
            raise

    def close(self) -> None:
        writer, self._writer = self._writer, None
        if writer is not None:
            writer.close()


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
        case Finding():
            # A tag each, since a finding's step may lie before an earlier one's, which would erase that.
            subject = entry.evidence.get("key") or "-".join(map(str, entry.ranks[:4])) or "job"
            # Indented, so that Markdown shows it as it is.
            text = "".join(f"    {line}\n" for line in textwrap.wrap(entry.message, 100))
            message = summary.text(f"findings/{entry.kind}/{subject}", text)
            yield Event(step=entry.step, wall_time=time.time(), summary=message)
