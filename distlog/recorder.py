"""The training thread's side of a run: the open step, and the ended ones that the GPU has yet to reach."""

import itertools
import math
import os
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import ClassVar

from distlog.collector.options import Options
from distlog.collector.outputs import warn
from distlog.courier import Courier, EndedStep
from distlog.destination import open_destination
from distlog.meters.calls import HistogramCall, LogCall
from distlog.meters.step_meters import StepMeters
from distlog.profiling import failure, system
from distlog.profiling.caller import caller
from distlog.profiling.clocks import Lap
from distlog.profiling.observer import Observer
from distlog.profiling.profiler import Profiler
from distlog.record import codec
from distlog.record.entries import RankInfo
from distlog.record.messages import Answer, Query
from distlog.record.text import name_ranks
from distlog.record.values import Number
from distlog.transport.threads import Deadline
from distlog.world import World

# Time for rank 0's answer to arrive after its own timeout.
_ANSWER_SLACK_SECONDS = 3.0
_FAILING_PATIENCE_SECONDS = 1.5
_LOOK_SECONDS = 5.0
_decode_answer = codec.decoder(Answer)


class Recorder:
    # How `distlog run` learns that the script is opening a run of its own.
    before_opening: ClassVar[Callable[[Options, Profiler], None] | None] = None

    def __init__(self, options: Options, world: World, profiler: Profiler) -> None:
        if Recorder.before_opening and not options.automatic_name:
            Recorder.before_opening(options, profiler)
        self.world = world
        self.step = options.start_step or 0
        self._stage = options.stage
        self._profiler = profiler
        self._meters = StepMeters(world.rank)
        self._calls = 0
        self._in_flight: deque[EndedStep] = deque()
        self._query_ids = itertools.count()
        self._next_look = 0.0
        self._lock = threading.RLock()  # for users who log from several threads, or from a signal handler
        self.destination = open_destination(options, world)
        self._observer = Observer(profiler.timeline, lambda: self.step, lambda: self._calls)
        self.courier = Courier(self._info(), self.step, self.destination, self._observer)

    @property
    def dir(self) -> Path:
        return self.destination.dir

    def add(self, call: LogCall | HistogramCall) -> None:
        with self._lock:
            self._calls += 1
            self._meters.add(call)
            if self._in_flight:  # or a long step would keep the one before it from the disk
                self._hand_over()

    def end_step(self, lap: Lap) -> None:
        with self._lock:
            now = time.time()
            self._end(lap, now)
            self._calls += 1
            self._observer.pulse.thread = caller.python_thread
            if now >= self._next_look:
                self._next_look = now + _LOOK_SECONDS
                self.look_at_device()
            self._hand_over()

    def look_at_device(self) -> None:
        self.courier.info = self._info()
        if (device := self._profiler.timeline.device) is not None:
            self._observer.look_at_gpu(device)

    def all_reduce(self, timeout: float) -> dict[str, Number]:
        deadline, answer_deadline = Deadline(timeout), Deadline(timeout + _ANSWER_SLACK_SECONDS)
        with self._lock:
            if not _poll(lambda: self._hand_over() and self._meters.arrived(), deadline):
                raise TimeoutError(
                    f"all_reduce: this rank's GPU did not finish its work within {timeout:g} s"
                )
            self._meters.add_up()
            query = Query(next(self._query_ids), self.step, deadline.left, dict(self._meters.totals))
        self.courier.send(query)
        with self._profiler.phase("wait"):
            reply = self.destination.fetch(answer_deadline)
        answer = _decode_answer(reply) if reply else Answer(missing=[0])
        if answer.missing:
            raise TimeoutError(
                f"{name_ranks(answer.missing)} did not come to all_reduce at step {query.step} "
                f"(timeout={timeout:g}): every rank must call it, at the same step"
            )
        return dict(answer.values)

    def flush(self, deadline: Deadline) -> bool:
        with self._lock:
            arrived = _poll(self._hand_over, deadline)
        self.courier.send()
        return self.destination.flush(deadline) and arrived

    def close(self, patience: float, error: BaseException | None) -> None:
        """With an `error` on its way up, leave soon: the launcher cannot react until this rank exits."""
        if (error := failure.cause_of(error)) is not None:
            patience = min(patience, _FAILING_PATIENCE_SECONDS)
        with self._lock:
            try:
                self._meters.add_up()
                if self._meters.totals or self._meters.histograms or not self._meters.arrived():
                    self._end(Lap(), time.time())  # its values count, but it has no times: it never ended
                    self.step -= 1
                waiting = math.inf
                while len(self._in_flight) < waiting:  # for as long as the GPU finishes steps
                    waiting = len(self._in_flight)
                    arrived = _poll(self._hand_over, Deadline(patience))
            except RuntimeError:  # CUDA has failed, and the user's own traceback says how
                arrived = False
        if not arrived:
            warn(f"rank {self.world.rank} closed before its GPU had finished, so its last steps are missing")
        report = None
        if error is not None and not isinstance(error, KeyboardInterrupt):
            report = failure.describe(error, self._profiler.timeline)
        self.courier.close(patience, report, failing=error is not None)

    def _end(self, lap: Lap, wall_time: float) -> None:
        ended = EndedStep(self.step, wall_time, self._meters, lap, self._observer.garbage.take())
        fresh = StepMeters(self.world.rank)
        # No call comes between these, so a signal handler that closes the run sees all of them or none.
        self._meters, self.step = fresh, self.step + 1
        self._in_flight += (ended,)

    def _hand_over(self) -> bool:
        """Give the courier the steps that are wholly on the host. True if that is all of them."""
        self._profiler.timeline.settle()
        while (
            (oldest := self._in_flight and self._in_flight[0])
            and not oldest.lap.unsettled
            and oldest.meters.arrived()
        ):
            self.courier.take_step(self._in_flight)
        return not self._in_flight

    def _info(self) -> RankInfo:
        timeline = self._profiler.timeline
        if timeline.device is None and (gpu := system.gpu_in_use()) is not None:
            timeline.use_gpu(gpu)
        device, hidden_waits = str(timeline.device or "cpu"), self._profiler.watcher.hidden_waits
        return RankInfo(self.world.rank, socket.gethostname(), os.getpid(), device, self._stage, hidden_waits)


def _poll(done: Callable[[], bool], deadline: Deadline) -> bool:
    """Waits for the GPU within a limit, which `synchronize` cannot."""
    while not done():
        if not deadline.left:
            return False
        time.sleep(0.001)
    return True
