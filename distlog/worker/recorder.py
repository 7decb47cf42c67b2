"""The training thread's state: the current step, and ended steps whose values are still on the GPU."""

import contextlib
import itertools
import os
import socket
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from distlog.meters.media.snapshot import Snapshot
from distlog.meters.step_meters import HistogramCall, LogCall, StepMeters
from distlog.profiling import exceptions
from distlog.profiling.gpu import gpu_in_use
from distlog.profiling.pause_hooks import PauseHooks
from distlog.profiling.phase_clocks import StepTimes
from distlog.profiling.phase_profiler import PhaseProfiler
from distlog.profiling.sampler import RankSampler
from distlog.profiling.timeline import Timeline
from distlog.profiling.waits import WaitHooks
from distlog.schema.collectives import to_spans
from distlog.schema.entries import RankInfo
from distlog.schema.media import Kind
from distlog.schema.messages import AllReduceRequest, AllReduceResult, JoinRequest
from distlog.schema.values import Number
from distlog.transport.remote_channel import RemoteChannel
from distlog.transport.rendezvous import StoreFinder
from distlog.transport.tree import Tree
from distlog.utils import codec
from distlog.utils.process import World, caller, node_count
from distlog.utils.text import format_ranks, warn
from distlog.utils.threads import Deadline, poll_until
from distlog.utils.torch_internals import is_early_termination
from distlog.worker.media_queue import MediaQueue
from distlog.worker.options import Options
from distlog.worker.reporter import Channel, Reporter
from distlog.worker.step_queue import Slot, StepQueue

# When an all_reduce times out on rank 0, the result that names the missing ranks needs this long to arrive.
_RESULT_GRACE_SECONDS = 3.0
# The launcher cannot react to a failure until the rank exits, so a failing rank closes with a short timeout.
_FAILING_TIMEOUT_SECONDS = 1.5
_DEVICE_INFO_INTERVAL_SECONDS = 5.0
# When a `Join` block ends, every rank has sent its request, so the result takes milliseconds. If a result
# does not arrive, a rank probably has no run, and the following blocks use the second timeout.
_JOIN_TIMEOUT_SECONDS, _JOIN_RETRY_TIMEOUT_SECONDS = 5.0, 0.25
_JOIN_GPU_TIMEOUT_SECONDS = 30.0
_decode_result = codec.decoder(AllReduceResult)
_run_numbers = defaultdict[str, Iterator[int]](itertools.count)  # by `Options.series`


class Recorder:
    """Collects the current step's values, and passes each ended step to the reporter.

    A step is passed on only once its values and times have been copied from the GPU to the host.
    """

    def __init__(self, options: Options, world: World, profiler: PhaseProfiler) -> None:
        self.world = world
        self._start_step = options.start_step or 0
        self.in_join = False  # this rank has run out of inputs in a `Join` block, and waits for the others
        self._join_timeout = _JOIN_TIMEOUT_SECONDS
        self._stage = options.stage
        self._external_times = options.external_times
        self._profiler = profiler
        self._steps = StepQueue(self._start_step, StepMeters(world.rank), options.every)
        # After `pin_values`, the open step's values again in two parts: before that call, and after it.
        self._split: tuple[StepMeters, StepMeters] | None = None
        self._call_count = 0  # the sampler takes a rising count as a sign of progress
        self._request_ids = itertools.count()
        self._next_device_update = 0.0
        self._lock = threading.RLock()  # users may log from several threads, or from a signal handler
        self.channel = _open_channel(options, world, profiler.timeline)
        # A script that measures its own times needs the hooks only for hangs, so they record no CUDA events.
        self._waits = WaitHooks(Timeline() if options.external_times else profiler.timeline)
        self._waits.install()
        self._pauses = PauseHooks(profiler.timeline, profiler.hooks.evaluation.finish)
        if not options.external_times:
            self._pauses.install()
        self._media = MediaQueue(world)
        self._sampler = RankSampler(
            profiler.timeline,
            self._waits.collectives,
            lambda: self.step,
            lambda: self._call_count + self._media.wait_count,
        )
        self.reporter = Reporter(self._rank_info(), self._steps, self._media, self.channel, self._sampler)

    @property
    def dir(self) -> Path:
        return self.channel.dir

    @property
    def pipeline_stages(self) -> list[object]:
        return list(self._waits.pipelines.stages)

    @property
    def step(self) -> int:
        return self._steps.open.step

    @step.setter
    def step(self, step: int) -> None:
        self._steps.open.step = step

    def add(self, call: LogCall | HistogramCall) -> None:
        with self._lock:
            self._call_count += 1
            self._steps.open.meters.add(call)
            if self._split:
                self._split[1].add(call)
            # Otherwise a long step would delay the writing of the previous one.
            if self._steps.has_unreleased or self._media.copying:
                self._release_steps(fold=True)

    def add_media(self, name: str, kind: Kind, capture: Callable[[], Snapshot | None]) -> None:
        with self._lock:
            self._call_count += 1
            self._media.add(self.step, name, kind, capture)
            self._media.release()
            if self._steps.has_unreleased:
                self._release_steps(fold=True)

    def end_step(self, times: StepTimes) -> None:
        with self._lock:
            now = time.time()
            # This comes before the step can be sent, so that rank 0 knows whose peer this rank is.
            if self._waits.end_step():
                self.reporter.info = self._rank_info()
            slot, self._split = self._steps.open, None
            following = Slot(slot.step + 1, StepMeters(self.world.rank))
            self._steps.end(slot, slot.meters, times, self._sampler.gc_timer.take(), following)
            self._profiler.begin_step(following.step)
            self._call_count += 1
            self._sampler.probe.thread = caller.python_thread
            if now >= self._next_device_update:
                self._next_device_update = now + _DEVICE_INFO_INTERVAL_SECONDS
                self.update_device_info()
            self._release_steps(fold=True)
            self.reporter.wake_if_backlogged()

    def pin_values(self) -> None:
        """Keep the values logged so far in this step, even if the rank then sits the step out.

        Otherwise a rank with no batches would add one epoch's evaluation to that of the next epoch.
        """
        with self._lock:
            meters = self._steps.open.meters
            self._split = None if meters.is_empty else (meters.copy(), StepMeters(self.world.rank))

    def update_device_info(self) -> None:
        """Find this rank's GPU and read its memory use. Only the training thread may call CUDA."""
        self.reporter.info = self._rank_info()
        if (device := self._profiler.timeline.device) is not None:
            self._sampler.sample_gpu_memory(device)

    def warn(self, text: str) -> None:
        """Have rank 0 print `text`, once for all ranks."""
        self.reporter.add_warning(text)

    def all_reduce(self, timeout: float, location: str) -> dict[str, Number]:
        return dict(self._request(timeout, location).values)

    def exchange(self, timeout: float, location: str, payload: bytes) -> dict[int, bytes]:
        """Run one round of `gather`. Return each rank's payload."""
        return self._request(timeout, location, payload).payloads

    @contextlib.contextmanager
    def join(self, ranks: Sequence[int]) -> Iterator[None]:
        """Surround the wait at the end of a `Join` block, and then move to the highest step of `ranks`.

        Counting the iterations that torch shadows would not do, because a step may be any number of them.
        """
        with self._profiler.phase("wait"):
            # Only this thread can pass on the steps that are still on the GPU. Waiting for them costs no
            # time, because `Join` begins by waiting for the GPU too.
            with self._lock:
                poll_until(self._release_steps, Deadline(_JOIN_GPU_TIMEOUT_SECONDS))
            self.reporter.send_request(
                JoinRequest(next(self._request_ids), self.step, to_spans(ranks), bool(self._split))
            )
            try:
                with self._untimed():
                    yield
            except BaseException as error:
                if is_early_termination(error):
                    self._finish_join()
                else:
                    self.channel.wait_for_result(Deadline(0))  # stops the polling for the result
                raise
            self._finish_join()

    def flush(self, deadline: Deadline) -> bool:
        with self._lock:
            all_on_host = poll_until(self._release_all, deadline)
        return self.reporter.flush(deadline) and all_on_host

    def close(self, timeout: float, error: BaseException | None) -> None:
        """Deliver the remaining steps. `error` is the exception that is ending this rank, if there is one."""
        self._waits.remove()
        self._pauses.remove()
        if (error := exceptions.exit_cause(error)) is not None:
            timeout = min(timeout, _FAILING_TIMEOUT_SECONDS)
        try:
            all_on_host = self._release_last_steps(timeout)
        except RuntimeError:  # CUDA has failed, and the user's own traceback shows how
            all_on_host = False
        if not all_on_host:
            warn(f"rank {self.world.rank} closed before its GPU had finished, so its last steps are missing")
        description = None
        if error is not None and not isinstance(error, KeyboardInterrupt):
            description = exceptions.describe(error, self._profiler.timeline)
        self.reporter.close(timeout, description, failing=error is not None)
        self._media.close()
        # Unfinished copies hold CUDA events, which must not wait for the garbage collector.
        self._split = None
        self._steps.discard_unreleased(StepMeters(self.world.rank))

    @contextlib.contextmanager
    def _untimed(self) -> Iterator[None]:
        """Open no phase and end no step. ZeroRedundancyOptimizer keeps stepping on a rank that has joined."""
        timeline = self._profiler.timeline
        thread, timeline.thread, self.in_join = timeline.thread, None, True
        try:
            yield
        finally:
            timeline.thread, self.in_join = thread, False

    def _request(self, timeout: float, location: str, payload: bytes | None = None) -> AllReduceResult:
        """Wait until all ranks have made the same call: `gather` with a `payload`, or else `all_reduce`."""
        deadline, result_deadline = Deadline(timeout), Deadline(timeout + _RESULT_GRACE_SECONDS)
        call = "all_reduce" if payload is None else "gather"
        with self._lock:
            if not poll_until(lambda: self._release_steps() and self._steps.open.meters.arrived(), deadline):
                raise TimeoutError(f"{call}: this rank's GPU did not finish its work within {timeout:g} s")
            totals = self._steps.open.meters.totals() if payload is None else {}
            unpinned = self._split[1].totals() if self._split else None
            request = AllReduceRequest(
                next(self._request_ids), self.step, deadline.left, totals, location, unpinned, payload
            )
        self.reporter.send_request(request)
        with self._profiler.phase("wait"):
            reply = self.channel.wait_for_result(result_deadline)
            result: AllReduceResult = _decode_result(reply) if reply else AllReduceResult(missing=[0])
            self._skip_to(result.step)
        if result.missing:
            raise _missing_ranks_error(call, result.missing, request.step, timeout)
        self.pin_values()
        return result

    def _finish_join(self) -> None:
        if reply := self.channel.wait_for_result(Deadline(self._join_timeout)):
            self._skip_to(_decode_result(reply).step)
        elif self._join_timeout == _JOIN_TIMEOUT_SECONDS:
            warn(
                f"rank {self.world.rank} did not learn the other ranks' steps at the end of a join, so its "
                "step numbers may differ from theirs: does every rank call distlog.init before the join?"
            )
        self._join_timeout = _JOIN_TIMEOUT_SECONDS if reply else _JOIN_RETRY_TIMEOUT_SECONDS

    def _skip_to(self, step: int) -> None:
        """Renumber the open step, and drop the time just spent waiting, which belongs to skipped steps."""
        timeline = self._profiler.timeline
        with self._lock:
            if step <= self.step:
                return
            if timeline.on_training_thread():
                if self.step == self._start_step:
                    timeline.end_step()  # the script's set-up is only ignored in the run's first step
                timeline.skip_elapsed()
            if self._split:
                (pinned, unpinned), self._split = self._split, None
                self._steps.end(
                    self._steps.open, pinned, StepTimes(), self._sampler.gc_timer.take(), Slot(step, unpinned)
                )
                self._release_steps()
            self.step = step
            if timeline.on_training_thread():
                timeline.plan_step(step)

    def _release_last_steps(self, timeout: float) -> bool:
        """Give the reporter all remaining steps, including an unfinished one. Return True on success.

        Gives up if the GPU finishes no step for `timeout` seconds.
        """
        with self._lock:
            slot = self._steps.open
            if not slot.meters.arrived() or any(slot.meters.accumulate()[:2]):
                # A step that never ended has no times, and does not count in `current_step`.
                self._steps.end(
                    slot, slot.meters, StepTimes(), 0, Slot(slot.step, StepMeters(self.world.rank))
                )
            while True:
                released_bytes = self._steps.released_bytes
                if poll_until(self._release_all, Deadline(timeout)):
                    return True
                if self._steps.released_bytes == released_bytes:
                    return False

    def _release_steps(self, *, fold: bool = False) -> bool:
        """Give the reporter the ended steps whose values and times are on the host. True if none is left."""
        if self._profiler.timeline.device is not None:
            self._profiler.timeline.read_events()
        if self._media.copying:
            self._media.release()
        return self._steps.release(fold=fold)

    def _release_all(self) -> bool:
        return self._release_steps() and not self._media.copying

    def _rank_info(self) -> RankInfo:
        timeline = self._profiler.timeline
        if timeline.device is None and (gpu := gpu_in_use()) is not None:
            timeline.use_gpu(gpu)
        device, waits = str(timeline.device or "cpu"), self._waits
        stage = waits.pipelines.stage if self._stage is None else self._stage
        hidden_waits = self._external_times or (waits.hidden_waits and self.world.size > 1)
        shape = stage, hidden_waits, waits.labels.members, waits.pipelines.pipeline
        return RankInfo(self.world.rank, socket.gethostname(), os.getpid(), device, *shape)


def _open_channel(options: Options, world: World, timeline: Timeline) -> Channel:
    tree, stores = Tree(world.size, node_count()), None
    if world.size > 1:  # ranks cannot connect by `dir`, which may differ between them, as with a timestamp
        name = options.rendezvous_name or f"{options.series}-{next(_run_numbers[options.series])}"
        stores = StoreFinder(name)
    if stores and world.rank != 0:
        return RemoteChannel(world.rank, tree, stores)

    from distlog.worker.local_channel import LocalChannel  # only rank 0 pays for importing the writers

    return LocalChannel(options, tree, stores, lambda: timeline.bookmark().seconds)


def _missing_ranks_error(call: str, ranks: list[int], step: int, timeout: float) -> TimeoutError:
    error = TimeoutError(
        f"{format_ranks(ranks)} did not call {call} at step {step} (timeout={timeout:g}): "
        "every rank must call it, at the same step or from the same line"
    )
    # If this error ends the rank, `missing_ranks` shows that the rank was only waiting for others.
    error.missing_ranks = ranks  # type: ignore[attr-defined]
    return error
