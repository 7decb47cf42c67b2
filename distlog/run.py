"""What a training loop calls: `init`, the `Run` that it returns, and the handler for Python's `logging`."""

import contextlib
import functools
import logging
import math
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TextIO

import torch
from torch.compiler import is_dynamo_compiling

from distlog.classic.profiler import Profiler
from distlog.meters import histogram, media, step_meters
from distlog.meters.inputs import Keys
from distlog.meters.mistaken_weights import WeightCheck
from distlog.profiling.exceptions import exit_cause
from distlog.profiling.phase_clocks import StepTimes
from distlog.profiling.phase_profiler import Item, TimedIterable
from distlog.schema.media import Kind
from distlog.schema.values import Number, Reduce
from distlog.sinks import Sink
from distlog.sinks.manager import SinkManager
from distlog.utils.join import add_join_listener, remove_join_listener
from distlog.utils.patching import Context
from distlog.utils.process import (
    World,
    call_at_exit,
    caller,
    current_error,
    find_world,
    has_process_group,
    is_importing_script,
    rank_is_pending,
)
from distlog.utils.text import LineBuffer, one_line
from distlog.utils.threads import Deadline
from distlog.utils.torch_internals import never_compiled
from distlog.utils.validation import seconds
from distlog.utils.worker_folder import WorkerFolder
from distlog.worker.gather import gather_rows
from distlog.worker.gradients import GradientWatcher, check_interval
from distlog.worker.log_forwarding import MAX_LINE_LENGTH, ForwardingHandler
from distlog.worker.null_recorder import NullRecorder
from distlog.worker.open_run import OpenRun
from distlog.worker.options import Options
from distlog.worker.recorder import Recorder
from distlog.worker.run_info import flatten_config
from distlog.worker.startup import watch as startup

_open_hooks: list[Callable[[Options, Profiler], None]] = []


def init(
    dir: str | os.PathLike[str],
    *,
    config: object = None,
    every: int = 1,
    start_step: int | None = None,
    total_steps: int | None = None,
    stage: int | str | None = None,
    hang_after: float | None = None,
    sinks: Iterable[Sink] = (),
    peak_flops: float | None = None,
    on_hang: Literal["report", "exit"] = "report",
) -> "Run":
    """Open a run. Call it on every rank, before or after `init_process_group`, or with no process group.

    Args:
        dir: The run folder, which only rank 0 writes. If it already holds a run, `dir-2` is used.
        config: A mapping, namespace or dataclass of hyperparameters.
        every: The number of steps that are merged into one point of a logged curve.
        start_step: Continue the run in `dir` from this step, replacing its points from that step on.
        total_steps: The step count at which training ends, for the ETA.
        stage: A label for ranks that do different work by design, such as a pipeline stage. A rank's
            times are compared only with those of ranks that have the same label.
        hang_after: The seconds without progress after which a hang is reported.
        sinks: More outputs, in addition to TensorBoard, the text files and the console.
        peak_flops: One device's peak FLOP/s. If you log `flops`, it gives model FLOPs utilization.
        on_hang: With "exit", a hang is reported and then ends every rank with an error, so that the
            launcher can restart the job.
    """
    options = Options(
        dir, config, every, start_step, total_steps, stage, hang_after, sinks, peak_flops, on_hang
    )
    return Run(options.from_environment())


class Run:
    """One rank's handle on a run, returned by `init`. A call blocks only if its docstring says so."""

    def __init__(self, options: Options) -> None:
        self.profiler = Profiler()
        self._options = options
        self._keys, self._weights = Keys(), WeightCheck()
        self._pid = caller.pid
        self._lines = LineBuffer(MAX_LINE_LENGTH + 1)
        self._closed = self._is_delivered = self._is_abandoned = False
        self._opened: Recorder | NullRecorder | None = None
        self._open_run: OpenRun | None = None
        self._gradients: GradientWatcher | None = None
        # In a spawned process, the top level of the script only repeats what the parent has done.
        self._is_repeat = is_importing_script() and not isinstance(self, ManagedRun)
        self._worker_folder = WorkerFolder()
        if not isinstance(self, ManagedRun):
            self._worker_folder.use_environment(inherit=self._is_repeat)
        if not self._is_repeat and not rank_is_pending():  # otherwise the run opens on first use
            self._recorder()
        self._cancel_exit = call_at_exit(self.close)
        if not options.disabled and not options.external_times:  # a classic Logger is given its step numbers
            add_join_listener(self._leave_join, self._enter_join)

    @property
    def dir(self) -> Path:
        """The run folder, the same on every rank. Rank 0 chooses it, so the first use elsewhere blocks."""
        if self._options.disabled:
            return self._recorder().dir
        if self._in_worker():
            return self._worker_folder.get()
        self._worker_folder.set(folder := self._recorder().dir)
        return folder

    @property
    def rank(self) -> int:
        return self._world().rank

    @property
    def world_size(self) -> int:
        return self._world().size

    @property
    def current_step(self) -> int:
        return self._opened.step if self._opened else self._options.start_step or 0

    @never_compiled
    def log(self, values: Mapping[str, Any], n: Any = 1, reduce: Reduce = "mean") -> None:
        """Add numbers or one-element tensors to this step's points. `n` is their weight in a mean."""
        recorder = self._recorder_for("log")
        call = step_meters.capture(values, n, reduce)
        self._keys.register(call.keys, reduce)
        recorder.add(call)
        if self._weights.calls_left and (warning := self._weights.check(call.keys, n)):
            recorder.warn(warning)

    @never_compiled
    def histogram(self, name: str, tensor: Any) -> None:
        """Add a tensor's values to this step's histogram of that name."""
        recorder = self._recorder_for("histogram")
        call = step_meters.HistogramCall(name, histogram.count(name, tensor))
        self._keys.register([name], "histogram")
        recorder.add(call)

    @never_compiled
    def image(self, name: str, x: Any) -> None:
        """Log a tensor, array, PIL image or matplotlib figure. A batch or a list becomes one grid."""
        self._add_media("image", name, x)

    @never_compiled
    def text(self, name: str, text: str) -> None:
        """Log a text, such as a model's sample. It is shown as it is, and never as Markdown or HTML."""
        self._add_media("text", name, text)

    @never_compiled
    def table(self, name: str, rows: Any) -> None:
        """Add a list of dicts, a dict of columns or a DataFrame to this step's table. Ranks' rows join."""
        self._add_media("table", name, rows)

    @never_compiled
    def audio(self, name: str, samples: Any, rate: int) -> None:
        """Log one clip of one or two channels, with `rate` samples a second. Floats range from -1 to 1."""
        self._add_media("audio", name, samples, rate)

    @never_compiled
    def step(self) -> None:
        """End the step. Everything that the ranks logged under one key during the step becomes one point."""
        if not (recorder := self._recorder_for("step")).in_join:
            if self._gradients:
                self._gradients.end_step()
            recorder.end_step(self.profiler.timeline.end_step())

    @never_compiled
    def all_reduce(self, timeout: float = 600) -> dict[str, Number]:
        """Reduce the values logged so far in this step across ranks, and return the result on every rank.

        Blocks until every rank has called it, or raises a TimeoutError that names the ranks that did not.
        Ranks that call it from the same line may be at different steps, and all continue at the highest.
        """
        return self._recorder_for("all_reduce").all_reduce(seconds("timeout", timeout), _calling_line())

    @never_compiled
    def gather(self, tensor: Any, timeout: float = 600) -> torch.Tensor:
        """Return all ranks' rows of `tensor`, joined in rank order. A rank may have any number of rows.

        Blocks, raises and lines up the steps as `all_reduce` does.
        """
        recorder, timeout = self._recorder_for("gather"), seconds("timeout", timeout)
        exchange = functools.partial(recorder.exchange, timeout, _calling_line())
        with self.profiler.phase("wait"):
            return gather_rows(tensor, recorder.world.size, timeout, exchange)

    @never_compiled
    def print(
        self,
        *args: object,
        sep: str | None = " ",
        end: str | None = "\n",
        file: TextIO | None = None,
        flush: bool = False,
    ) -> None:
        """Print to rank 0's console and log. A line that several ranks print in one step appears once."""
        if file not in (None, sys.stdout, sys.stderr) or (recorder := self._running_recorder()) is None:
            print(*args, sep=sep, end=end, file=file, flush=flush)
            return
        for line in self._lines.print(*args, sep=sep, end=end):
            cut = " [cut]" if len(line) > MAX_LINE_LENGTH else ""
            recorder.reporter.add_line(self.current_step, one_line(line[:MAX_LINE_LENGTH].rstrip("\r")) + cut)

    @never_compiled
    def update_config(self, values: object) -> None:
        """Add to the run's config, or change it. `values` is as `config` of `init`. Any rank may call it.

        The values are read at once, so a tensor on a GPU makes the call wait for that GPU.
        """
        recorder, config = self._recorder_for("update_config"), flatten_config(values)
        if isinstance(recorder, Recorder):
            recorder.reporter.add_config(recorder.step, config)

    def watch(
        self, model: torch.nn.Module, optimizer: object = None, *, gradients: int | None = None
    ) -> None:
        """Time the model's forward and backward passes, the optimizer's step, and waits for other ranks.

        With `gradients=N`, also log the norms of the gradients and weights every N steps.
        """
        every = check_interval(gradients, model, optimizer)
        if not self._options.disabled and not self._closed:  # after `close`, nothing would remove the hooks
            self.profiler.watch(model, optimizer)
            if every and not self._in_worker():
                if not rank_is_pending():  # only an open run learns the stages of a pipeline
                    self._recorder()
                self._gradients = self._gradients or GradientWatcher(
                    self.profiler.hooks, self._running_recorder
                )
                self._gradients.watch(model, optimizer, every, self.current_step)
        if recorder := self._running_recorder():
            recorder.update_device_info()

    def iterate(self, iterable: Iterable[Item]) -> TimedIterable[Item]:
        """Wrap an iterable, and count the time spent fetching its items as the phase `data`."""
        return self.profiler.iterate(iterable)

    def phase(self, name: str) -> contextlib.AbstractContextManager[None]:
        """Count the time inside a `with` block as the phase `name`."""
        if not is_dynamo_compiling() and (known := self.profiler.known_phases.get(name)):  # saves a call
            return known
        return self.profiler.phase(name)

    def flush(self, timeout: float = 30) -> bool:
        """Wait until this rank's finished steps have reached rank 0. On rank 0, wait until they are on disk.

        Returns False on a timeout.
        """
        deadline = Deadline(seconds("timeout", timeout))
        if self._closed or self._in_worker():
            return True
        return isinstance(recorder := self._recorder(), NullRecorder) or recorder.flush(deadline)

    def close(self, timeout: float = 5) -> None:
        """Wait until all data is delivered. Gives up on a rank or sink that stalls for `timeout` seconds."""
        self._close(seconds("timeout", timeout), current_error())

    def __enter__(self) -> "Run":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _close(self, timeout: float, error: BaseException | None) -> None:
        """If an interrupt cuts this short, the next call, which may be the one at exit, finishes the work."""
        if self._is_delivered or caller.pid != self._pid:  # a forked child shares the parent's sockets
            return
        if self._lines.unfinished and not self._closed:
            self.print()
        if self._gradients:
            self._gradients.close()
        self._closed = True
        remove_join_listener(self._leave_join)
        self.profiler.hooks.detach()
        if not self._in_worker() and isinstance(recorder := self._recorder(), Recorder):
            if self._open_run is not None:
                self._open_run.unguard(failing=exit_cause(error) is not None and not self._is_abandoned)
                if not self._is_abandoned:
                    startup.end(error, self._open_run)
            recorder.close(timeout, error)
            self._worker_folder.close()
        self._is_delivered = True
        self._cancel_exit()
        self.profiler.release_gpu()

    def _add_media(self, kind: Kind, name: str, *arguments: object) -> None:
        recorder, name = self._recorder_for(kind), media.checked_name(kind, name)
        recorder.add_media(name, kind, lambda: media.CAPTURES[kind](name, *arguments))

    def _enter_join(self) -> None:
        if recorder := self._running_recorder():
            recorder.pin_values()

    def _leave_join(self, ranks: Sequence[int]) -> Context | None:
        recorder = None if self._in_worker() else self._recorder()
        # A run that opened before `init_process_group`, with no launcher, knows of no other ranks.
        if isinstance(recorder, Recorder) and 1 < len(ranks) <= recorder.world.size:
            return recorder.join(ranks)
        return None

    def _recorder(self) -> Recorder | NullRecorder:
        """Return the recorder, and open the run if this is its first use."""
        if self._opened is None:
            options, world = self._options, find_world() or World()
            if options.disabled:
                self._opened = NullRecorder(options, world)
            else:
                for hook in _open_hooks:
                    hook(options, self.profiler)
                startup.before_open(options)
                try:
                    self._opened = recorder = Recorder(options, world, self.profiler)
                    self._open_run = OpenRun(options, recorder)
                    self._open_run.guard()
                finally:
                    startup.after_open(self._open_run)
                if world.rank == 0:
                    self._worker_folder.set(recorder.dir)
                else:
                    self._worker_folder.expect(lambda: recorder.dir)
            if self._is_repeat:  # multiprocessing may have dropped the call, after it imported the script
                self._cancel_exit()
                self._cancel_exit = call_at_exit(self.close)
        return self._opened

    def _in_worker(self) -> bool:
        """Whether this is a copy of the parent's run. A spawned process may yet become a rank, or log."""
        if self._is_repeat and self._opened is None and (is_importing_script() or not has_process_group()):
            return True
        return caller.pid != self._pid

    def _world(self) -> World:
        return (
            (find_world() or World())
            if self._opened is None and self._in_worker()
            else self._recorder().world
        )

    def _running_recorder(self) -> Recorder | None:
        """Return the recorder, or None if the run is unopened, disabled, closed or in a forked child."""
        running = not self._closed and caller.pid == self._pid
        return self._opened if running and isinstance(self._opened, Recorder) else None

    def _recorder_for(self, call: str) -> Recorder | NullRecorder:
        if caller.pid != self._pid or (self._is_repeat and torch.utils.data.get_worker_info()):
            process = "a forked process, such as " if caller.pid != self._pid else ""
            raise RuntimeError(
                f"{call} was called in {process}a DataLoader's worker, where nothing would be recorded: "
                "return the value with the batch, and log it in the training loop"
            )
        if self._closed:
            raise RuntimeError(f"{call} was called after close: open another run with distlog.init")
        if self._is_repeat and is_importing_script():  # the parent has recorded this call
            return NullRecorder(self._options, self._world())
        return self._opened or self._recorder()


class ManagedRun(Run):
    """A run that `distlog run` or the classic Logger opens on behalf of the script. It is not public."""

    def __init__(self, options: Options, *, close_at_exit: bool = True) -> None:
        super().__init__(options)
        if not close_at_exit:
            self._cancel_exit()

    @property
    def sink_manager(self) -> SinkManager | None:
        """The manager through which the classic Logger adds and writes to sinks. None except on rank 0."""
        recorder = self._recorder()
        return getattr(recorder.channel, "sinks", None) if isinstance(recorder, Recorder) else None

    @property
    def check_folder(self) -> Callable[[], None] | None:
        """A function that raises OSError unless the run folder is still this job's. None except on rank 0."""
        recorder = self._recorder()
        return getattr(recorder.channel, "check_folder", None) if isinstance(recorder, Recorder) else None

    def step_with_times(self, step: int, seconds: Mapping[str, float]) -> None:
        """End the current step as number `step`, with the `seconds` per phase that the script measured."""
        recorder, step_times = self._recorder(), StepTimes()
        step_times.seconds.update(seconds)
        recorder.step = step
        recorder.end_step(step_times)

    def abandon(self) -> None:
        """Close as after Ctrl-C: do not wait for the other ranks, which may never have opened this run."""
        self._is_abandoned = True
        self._close(math.inf, KeyboardInterrupt())


def _calling_line() -> str:
    """Return the line that called the method that calls this function."""
    frame = sys._getframe(2)
    return ascii(f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}")


def register_open_hook(hook: Callable[[Options, Profiler], None]) -> None:
    """Make every run that opens from now on call `hook(options, profiler)` before it opens its folder."""
    _open_hooks.append(hook)


class LogHandler(ForwardingHandler):
    """Writes each distinct message once to rank 0's log and console, with the ranks that logged it."""

    def __init__(self, run: Run, level: int | str = logging.WARNING) -> None:
        if not isinstance(run, Run):
            raise TypeError(f"LogHandler takes the Run that distlog.init returns, not {type(run).__name__}")
        super().__init__(run._running_recorder, level)
