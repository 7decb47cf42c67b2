"""The `writer` of the classic classes: tensorboardX's methods, on distlog's own event sink."""

import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from tensorboardX import FileWriter, SummaryWriter

from distlog.classic.arguments import checked_tag, count, number, step_number
from distlog.collector.outputs import Outputs
from distlog.exiting import call_at_exit
from distlog.record.entries import Entry, Given, Histograms, RawEvent, Shown
from distlog.sinks.tensorboard import TensorBoardSink
from distlog.training.writing import is_writer
from distlog.transport.threads import Deadline

_PATIENCE_SECONDS = 5.0


class EventWriter(SummaryWriter):  # type: ignore[misc]
    """Writes from a background thread, at once, with tags as they are given. Only for global rank 0."""

    def __init__(self, folder: Path, outputs: "Outputs | _OwnFile") -> None:
        self._outputs = outputs
        super().__init__(str(folder))

    def add_scalar(
        self, tag: str, scalar_value: Any, global_step: Any = None, walltime: float | None = None, **_: Any
    ) -> None:
        values = {checked_tag(tag): number(tag, scalar_value)}
        self._outputs.put([Given(step_number(global_step), float(walltime or time.time()), dict(values))])

    def add_histogram(
        self,
        tag: str,
        values: Any,
        global_step: Any = None,
        bins: Any = None,
        walltime: float | None = None,
        **_: Any,
    ) -> None:
        """`bins` is ignored: the buckets are fixed."""
        histograms = {checked_tag(tag): count(tag, values)}
        self._outputs.put([Histograms(step_number(global_step), float(walltime or time.time()), histograms)])

    def flush(self) -> None:
        super().flush()
        self._outputs.flush(Deadline(_PATIENCE_SECONDS))

    def close(self) -> None:
        """As with tensorboardX's writer, a later call still writes."""
        super().close()
        if isinstance(self._outputs, _OwnFile):
            self._outputs.close()
        else:
            self.flush()

    def _get_file_writer(self) -> Any:
        """Where all of tensorboardX's other methods, such as `add_image`, send their events."""
        if self.file_writer is None:
            self.file_writer: Any = _Relay(self.logdir, self._outputs)
            self.all_writers = {self.logdir: self.file_writer}
        return self.file_writer


class InertWriter:
    """The `writer` on every other rank: the same methods, which do nothing."""

    def __getattr__(self, name: str) -> Callable[..., None]:
        if name.startswith("_") or not hasattr(SummaryWriter, name):
            raise AttributeError(name)
        return lambda *_, **__: None


class _Relay(FileWriter):  # type: ignore[misc]
    """tensorboardX's `FileWriter`, without the thread and the file that its constructor opens."""

    def __init__(self, logdir: str, outputs: "Outputs | _OwnFile") -> None:
        self._default_metadata: dict[str, Any] = {}
        self.event_writer = SimpleNamespace(
            get_logdir=lambda: logdir,
            add_event=lambda event: outputs.put([RawEvent(event.SerializeToString())]),
            flush=lambda: None,
            close=lambda: None,
        )


class _OwnFile:
    """An event file that is complete at exit without a `close`. After a `close`, a write opens another."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._outputs: Outputs | None = self._open()

    def put(self, entries: Sequence[Entry]) -> None:
        self._outputs = self._outputs or self._open()
        self._outputs.put(entries)

    def flush(self, deadline: Deadline) -> None:
        if self._outputs is not None:
            self._outputs.flush(deadline)

    def close(self) -> None:
        if self._outputs is not None:
            self._cancel_exit()
            self._outputs.close(_PATIENCE_SECONDS)
            self._outputs = None

    def _open(self) -> Outputs:
        self._folder.mkdir(parents=True, exist_ok=True)
        sink = TensorBoardSink(self._folder, self._folder, f"{time.time_ns() % 10**9:09d}.{os.getpid()}")
        outputs = Outputs()
        outputs.add(f"the TensorBoard file in {self._folder}", sink, kinds=Shown | RawEvent, on_disk=True)
        self._cancel_exit = call_at_exit(self.close)
        return outputs


def open_writer(folder: Path) -> Any:
    """A writer with an event file of its own in `folder`."""
    folder = folder.absolute()
    return EventWriter(folder, _OwnFile(folder)) if is_writer() else InertWriter()
