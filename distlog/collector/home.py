"""Rank 0's side of a run: the folder, the sinks, the collector and the hub, opened and closed together."""

import os
import time
from pathlib import Path

from distlog.collector import folder, setup
from distlog.collector.collector import Collector
from distlog.collector.options import Options
from distlog.collector.outputs import Outputs, warn
from distlog.record.entries import Start
from distlog.record.text import one_line
from distlog.sinks import Sink
from distlog.sinks.console import ConsoleSink
from distlog.sinks.record import RecordSink
from distlog.sinks.tensorboard import TensorBoardSink
from distlog.sinks.text import TextSink, log_lines, meta_lines
from distlog.transport.hub import Hub
from distlog.transport.store import StoreFinder
from distlog.transport.threads import Deadline

# Ranks that train together report a step within this time of each other.
_FLUSH_GRACE_SECONDS = 1.5


class Home:
    """To rank 0's courier it looks like any other rank's `Uplink`."""

    def __init__(self, options: Options, world_size: int, stores: StoreFinder | None) -> None:
        try:
            record_file = folder.claim(options.dir, resume=options.start_step is not None)
            self.dir = record_file.parent.parent
            start = _start(options, self.dir, world_size)
            record, sinks = RecordSink(record_file, start), _standard_sinks(self.dir, record_file.stem)
        except OSError as error:
            raise type(error)(f"cannot write the run folder {options.dir}: {error}") from error
        if self.dir != options.dir:
            warn(
                f"{options.dir} already holds a run, so this one goes to {self.dir}; "
                "to continue a run, pass start_step"
            )
        self._outputs = Outputs(record, [*sinks, *((type(sink).__name__, sink) for sink in options.sinks)])
        self._collector = Collector(start, self._outputs)
        self._hub = Hub(world_size, stores, os.fsencode(self.dir), self._collector) if stores else None

    def post(self, message: bytes) -> bool:
        self._collector.serve(0, message, hold=0)
        return True

    def fetch(self, deadline: Deadline) -> bytes:
        return self._collector.serve(0, b"", hold=deadline.left)

    def flush(self, deadline: Deadline) -> bool:
        self._collector.flush(Deadline(min(_FLUSH_GRACE_SECONDS, deadline.left / 2)))
        return self._outputs.flush(deadline)

    def close(self, patience: float, *, failing: bool) -> bool:
        self._collector.wait_for_others(patience, failing=failing)
        if self._hub is not None:
            self._hub.close()
        self._collector.finish()
        self._outputs.close(patience)
        return True


def _start(options: Options, dir: Path, world_size: int) -> Start:
    return Start(
        time.time(),
        one_line(str(dir)),
        world_size,
        options.start_step or 0,
        options.every,
        options.total_steps,
        options.config,
        setup.describe_setup(),
        setup.allowed_environment(),
    )


def _standard_sinks(dir: Path, attempt: str) -> list[tuple[str, Sink]]:
    return [
        ("TensorBoard", TensorBoardSink(dir / "tensorboard", attempt)),
        ("meta.txt", TextSink(dir / "meta.txt", meta_lines)),
        ("train.log", TextSink(dir / "train.log", log_lines)),
        ("the console", ConsoleSink()),
    ]
