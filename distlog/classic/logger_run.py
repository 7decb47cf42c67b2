"""The run behind a classic `Logger`."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal

from distlog.classic.event_writer import EventWriter, InertWriter
from distlog.collector.home import Home
from distlog.collector.options import Options
from distlog.exiting import call_at_exit, current_error
from distlog.profiling.clocks import Lap
from distlog.profiling.profiler import Profiler
from distlog.record.entries import Entry, Finding, Trouble, Verbatim
from distlog.recorder import Recorder
from distlog.sinks.console import ConsoleSink
from distlog.sinks.text import TextSink
from distlog.sinks.wording import details, line_for
from distlog.transport.threads import Deadline
from distlog.world import World, find_world

File = Literal["meta", "trainlog"]
_PATIENCE_SECONDS = 5.0
# Scripts expect a line to be out when the call returns. A disk that takes longer is not waited for.
_WRITE_SECONDS = 0.25


class LoggerRun:
    def __init__(self, folder: Path, name: str, rank_id: int | None) -> None:
        world = find_world()
        self.rank = world.rank if world else rank_id or 0
        self.writer: Any = InertWriter()
        self._folder = folder
        self._name = name
        self._home: Home | None = None
        self._recorder: Recorder | None = None
        self._closed = False
        if world is None and self.rank:  # all that this rank knows is that it is not the writer
            return
        # The Logger sees nothing between two batches, so it cannot tell an evaluation from a hang.
        options = Options(folder, hang_after=float("inf"))
        options.standard_text = False
        profiler = Profiler()
        profiler.watcher.hidden_waits = True
        self._recorder = Recorder(options, world or World(), profiler)
        self._cancel_exit = call_at_exit(self.close)
        if isinstance(home := self._recorder.destination, Home):
            self._open_outputs(home)

    @property
    def dir(self) -> Path:
        return self._recorder.destination.dir if self._recorder else self._folder

    def path(self, file: File) -> Path:
        return self.dir / "logout" / f"{self._name}_{file}.txt"

    def write(self, file: File, text: str) -> None:
        if self._home is None:
            return
        if self._closed:
            raise RuntimeError("this Logger is closed")
        keeping_up = [feed for feed in self._text_feeds if not feed.backlog]
        self._home.outputs.put([Verbatim(file, line) for line in re.split(r"\r?\n", text)])
        deadline = Deadline(_WRITE_SECONDS)
        for feed in keeping_up:
            feed.backlog.wait_handled(deadline)

    def end_step(self, step: int, seconds: dict[str, float]) -> None:
        if self._recorder is not None and not self._closed and step >= self._recorder.step:
            lap = Lap()
            lap.seconds.update(seconds)
            self._recorder.step = step
            self._recorder.end_step(lap)

    def close(self) -> None:
        if self._recorder is not None and not self._closed:
            self._closed = True
            self._cancel_exit()
            self._recorder.close(_PATIENCE_SECONDS, current_error())

    def _open_outputs(self, home: Home) -> None:
        self._home = home
        self.writer = EventWriter(home.dir / "tensorboard", home.outputs)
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
