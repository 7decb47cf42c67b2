"""Rank 0's side of a run: the folder, the sinks, the collector and the hub, opened and closed together."""

import os
import sys
import time

from msgspec import structs

from distlog.collector import folder, setup
from distlog.collector.collector import Collector
from distlog.collector.options import Options
from distlog.collector.outputs import Outputs, warn
from distlog.collector.roster import Roster
from distlog.record import codec
from distlog.record.entries import Finding, Line, RawEvent, Roll, Shown, Standing, Start, Stored, Worded
from distlog.record.text import one_line
from distlog.sinks.console import ConsoleSink
from distlog.sinks.record import RecordSink
from distlog.sinks.tensorboard import TensorBoardSink
from distlog.sinks.text import TextSink, log_lines, meta_lines
from distlog.transport.hub import Hub
from distlog.transport.store import StoreFinder
from distlog.transport.threads import Deadline
from distlog.transport.tree import Tree

# Ranks that train together report a step within this time of each other.
_FLUSH_GRACE_SECONDS = 1.5


class Home:
    """To rank 0's courier it looks like any other rank's `Uplink`."""

    def __init__(self, options: Options, tree: Tree, stores: StoreFinder | None) -> None:
        start = _start(options, tree.size)  # slow, so it comes before the folder is claimed
        try:
            record_file = folder.claim(options.dir, resume=options.start_step is not None)
            self.dir = record_file.parent.parent
            start = structs.replace(start, dir=one_line(str(self.dir)))
            record = RecordSink(self.dir, record_file, start)
            events = TensorBoardSink(self.dir, self.dir / "tensorboard", record_file.stem)
            texts = {"meta.txt": meta_lines, "train.log": log_lines} if not options.classic else {}
            text_sinks = {name: TextSink(self.dir, self.dir / name, lines) for name, lines in texts.items()}
        except OSError as error:
            raise type(error)(f"cannot write the run folder {options.dir}: {error}") from error
        if self.dir != options.dir and not options.classic:
            taken = "holds a run" if options.start_step is None else "is in use by a running job"
            warn(f"{options.dir} already {taken}, so this one goes to {self.dir}")

        self.outputs = Outputs()
        self._record = self.outputs.add("the run record", record, kinds=Stored, on_disk=True)
        self.outputs.add("the TensorBoard file", events, kinds=Shown | RawEvent, on_disk=True)
        for name, text_sink in text_sinks.items():
            self.outputs.add(name, text_sink, kinds=Worded, on_disk=True)
        if not options.classic and options.verbosity != "silent":
            console = ConsoleSink(
                sys.__stderr__ if options.automatic_name else None, with_stacks=options.verbosity == "verbose"
            )
            self.outputs.add(
                "the console", console, kinds=Finding | Line if options.verbosity == "quiet" else Worded
            )
        for sink in options.sinks:
            self.outputs.add(f"the sink {type(sink).__name__}", sink)
        self._next_heartbeat = Deadline(0)
        self._query = 0
        self._standings: list[Standing] = []
        self._collector = Collector(start, tree, self.outputs, options, self._heartbeat)
        self._hub = Hub(0, tree, stores, lambda: os.fsencode(self.dir), self._collector) if stores else None

    def post(self, message: bytes) -> bool:
        self._collector.post(message)
        return True

    def expect(self, query: int) -> None:
        self._query = query

    def fetch(self, deadline: Deadline) -> bytes:
        return self._collector.answer(self._query, deadline)

    def flush(self, deadline: Deadline) -> bool:
        self._collector.flush(Deadline(min(_FLUSH_GRACE_SECONDS, deadline.left / 2)))
        return self.outputs.flush(deadline)

    def close(self, patience: float, *, failing: bool) -> bool:
        self._collector.wait_for_others(patience, failing=failing)
        if self._hub is not None:
            self._hub.close()
        self._collector.finish()
        self.outputs.close(patience)
        return True

    def _heartbeat(self, roster: Roster) -> None:
        if not self._next_heartbeat.left and not self._record.backlog:
            self._next_heartbeat = Deadline(folder.HEARTBEAT_SECONDS * 0.9)
            earlier, self._standings = self._standings, roster.standings()
            roll = Roll(time.time(), None if self._standings == earlier else self._standings)
            self._record.put(codec.encode([roll]), 0)


def _start(options: Options, world_size: int) -> Start:
    return Start(
        time.time(),
        "",
        world_size,
        options.start_step or 0,
        options.every,
        options.total_steps,
        options.config,
        setup.describe_setup(),
        setup.allowed_environment(),
    )
