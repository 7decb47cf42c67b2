"""The run behind a classic `Logger`."""

import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal

from distlog.classic.event_writer import EventWriter, InertWriter
from distlog.collector.home import Home
from distlog.collector.options import Options
from distlog.exiting import current_error
from distlog.profiling.clocks import Lap
from distlog.profiling.profiler import Profiler
from distlog.record.entries import Entry, Finding, Trouble, Verbatim
from distlog.recorder import Recorder
from distlog.sinks.console import ConsoleSink
from distlog.sinks.text import TextSink
from distlog.sinks.wording import details, line_for
from distlog.transport.threads import Deadline
from distlog.world import World, find_world, rank_may_come_later

File = Literal["meta", "trainlog"]
_PATIENCE_SECONDS = 5.0
# Scripts expect a line to be out when the call returns. A disk that takes longer is not waited for.
_WRITE_SECONDS = 0.25


class LoggerRun:
    """Opens at once if this process knows its rank. Until it does, lines for the meta file are held."""

    def __init__(self, folder: Path, name: str, rank_id: int) -> None:
        self._folder = folder
        self._name = name
        self._rank = rank_id
        self._pid = os.getpid()
        self._held: list[str] = []
        self._writer: Any = InertWriter()
        self._home: Home | None = None
        self._recorder: Recorder | None = None
        self._opened = self._closed = False
        if not rank_may_come_later():
            self._open()

    @property
    def rank(self) -> int:
        world = None if self._opened else find_world()
        return world.rank if world else self._rank

    @property
    def writer(self) -> Any:
        self._open()
        return self._writer

    @property
    def dir(self) -> Path:
        self._open()
        return self._recorder.destination.dir if self._recorder else self._folder

    def path(self, file: File) -> Path:
        return self.dir / "logout" / f"{self._name}_{file}.txt"

    def write(self, file: File, text: str) -> None:
        if self._closed or os.getpid() != self._pid:  # or in a DataLoader's worker, which has no sinks
            if self.rank == 0:
                print(text)
            return
        if not self._opened and file == "meta" and rank_may_come_later():
            self._held.append(text)
            return
        self._open()
        if self._home is not None:
            keeping_up = [feed for feed in self._text_feeds if not feed.backlog]
            self._home.outputs.put([Verbatim(file, line) for line in re.split(r"\r?\n", text)])
            deadline = Deadline(_WRITE_SECONDS)
            for feed in keeping_up:
                feed.backlog.wait_handled(deadline)

    def end_step(self, step: int, seconds: dict[str, float]) -> None:
        if self._closed:
            raise RuntimeError("log_for_batch was called after close: make another Logger")
        self._open()
        if self._recorder is not None and step >= self._recorder.step:
            lap = Lap()
            lap.seconds.update(seconds)
            self._recorder.step = step
            self._recorder.end_step(lap)

    def close(self) -> None:
        if not self._closed and os.getpid() == self._pid:  # a forked child shares the parent's sockets
            self._open()
            self._closed = True
            if self._recorder is not None:
                self._recorder.close(_PATIENCE_SECONDS, current_error())

    def _open(self) -> None:
        if self._opened:
            return
        world, self._rank = find_world(), self.rank
        if world is not None or self._rank == 0:  # otherwise it knows only that it is not the writer
            # The Logger sees nothing between two batches, so it cannot tell an evaluation from a hang.
            options = Options(self._folder, hang_after=float("inf"))
            options.classic = True
            profiler = Profiler()
            profiler.watcher.hidden_waits = True
            self._recorder = Recorder(options, world or World(), profiler)
        self._opened = True
        if self._recorder is not None and isinstance(home := self._recorder.destination, Home):
            self._open_outputs(home)
        while self._held:
            self.write("meta", self._held.pop(0))

    def _open_outputs(self, home: Home) -> None:
        self._home = home
        self._writer = EventWriter(home.dir / "tensorboard", home.outputs)
        kinds = Verbatim | Finding | Trouble
        files: dict[File, Callable[[Entry], Iterator[str]]] = {"meta": _meta_lines, "trainlog": _train_lines}
        self._text_feeds = [
            home.outputs.add(
                f"the {file} file", TextSink(home.dir, self.path(file), lines), kinds=kinds, on_disk=True
            )
            for file, lines in files.items()
        ]
        self._text_feeds.append(home.outputs.add("the console", ConsoleSink(), kinds=kinds))


def _meta_lines(entry: Entry) -> Iterator[str]:
    if isinstance(entry, Verbatim) and entry.file == "meta":
        yield entry.text


def _train_lines(entry: Entry) -> Iterator[str]:
    if isinstance(entry, Verbatim) and entry.file == "trainlog":
        yield entry.text
    elif isinstance(entry, Trouble):
        yield f"distlog: {entry.text}"
    elif isinstance(entry, Finding):
        yield line_for(entry) or ""
        yield from (f"    {detail}" for detail in details(entry))
