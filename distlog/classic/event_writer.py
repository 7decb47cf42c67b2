"""The `writer` of the classic classes: tensorboardX's methods, on distlog's own event sink."""

import os
import time
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from tensorboardX import FileWriter, SummaryWriter

from distlog.classic.arguments import checked_tag, count, number, step_number
from distlog.collector.outputs import Outputs, warn
from distlog.exiting import call_at_exit
from distlog.record.entries import Entry, Given, Histograms, RawEvent, Shown
from distlog.sinks.tensorboard import TensorBoardSink
from distlog.training.writing import is_writer
from distlog.transport.threads import Deadline
from distlog.world import rank_may_come_later

_PATIENCE_SECONDS = 5.0


class EventWriter(SummaryWriter):  # type: ignore[misc]
    """Writes from a background thread, at once, with tags as they are given. Only for global rank 0."""

    def __init__(self, folder: Path, outputs: "Outputs | _OwnFile") -> None:
        self._outputs = outputs
        self._warned_of: set[str] = set()
        super().__init__(str(folder))

    @property
    def writes(self) -> bool:
        """False in a process that learnt only after making this writer that it is not rank 0."""
        return not isinstance(self._outputs, _OwnFile) or self._outputs.writes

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
        tag, step, counted = checked_tag(tag), step_number(global_step), count(tag, values)
        if counted.nonfinite and tag not in self._warned_of:
            self._warned_of.add(tag)
            warn(
                f"the histogram {tag!r} leaves out NaN and inf: {counted.nonfinite:,} of them at step {step}"
            )
        self._outputs.put([Histograms(step, float(walltime or time.time()), {tag: counted})])

    def flush(self) -> None:
        super().flush()
        self._outputs.flush(Deadline(_PATIENCE_SECONDS))

    def close(self) -> None:
        """As with tensorboardX's writer, a later call still writes, unless its `Logger` is closed."""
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

    writes = False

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
        self._by_pid: dict[int, Outputs] = {}  # a forked child lacks its parent's thread
        folder.mkdir(parents=True, exist_ok=True)
        if not rank_may_come_later():
            self.put([])

    @cached_property
    def writes(self) -> bool:
        """Decided once, since a spawned process forgets its rank with its process group."""
        return is_writer()

    def put(self, entries: Sequence[Entry]) -> None:
        if self.writes:
            (self._by_pid.get(os.getpid()) or self._open()).put(entries)

    def flush(self, deadline: Deadline) -> None:
        if outputs := self._by_pid.get(os.getpid()):
            outputs.flush(deadline)

    def close(self) -> None:
        if outputs := self._by_pid.pop(os.getpid(), None):
            self._cancel_exit()
            outputs.close(_PATIENCE_SECONDS)

    def _open(self) -> Outputs:
        sink = TensorBoardSink(self._folder, self._folder, f"{time.time_ns() % 10**9:09d}.{os.getpid()}")
        outputs = self._by_pid[os.getpid()] = Outputs()
        outputs.add(f"the TensorBoard file in {self._folder}", sink, kinds=Shown | RawEvent, on_disk=True)
        self._cancel_exit = call_at_exit(self.close)
        return outputs


def open_writer(folder: Path) -> Any:
    """A writer with an event file of its own in `folder`."""
    folder = folder.absolute()
    return EventWriter(folder, _OwnFile(folder)) if is_writer() else InertWriter()
