"""Makes the calls that the script would have made, from what it does with torch."""

import contextlib
import functools
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from torch.nn import Module
from torch.optim import Optimizer

from distlog import torch_internals
from distlog.automatic.models import ModelSearch
from distlog.automatic.recording import Recording, has_process_group
from distlog.automatic.settings import Settings
from distlog.automatic.steps import BatchSteps, CompiledSteps, OptimizerSteps
from distlog.collector.options import Options
from distlog.profiling.hooks import Hook
from distlog.profiling.profiler import Profiler
from distlog.record.text import one_line

Result = TypeVar("Result")


def _harmless(method: Callable[..., Result]) -> Callable[..., Result | None]:
    """The first error ends the profiling, and the script goes on."""

    @functools.wraps(method)
    def guarded(follower: "Follower", *arguments: Any) -> Result | None:
        try:
            return None if follower.stopped else method(follower, *arguments)
        except Exception as error:  # noqa: BLE001 - the script did not ask for any of this
            follower.give_up(error)
            return None

    return guarded


class Follower:
    """The run opens at the first sign of training, when most scripts have their ranks and their own run."""

    def __init__(self, settings: Settings) -> None:
        self.stopped = False
        self._recording = Recording(settings, self.give_up)
        self._search = ModelSearch(Hook(self._before_any_module))
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._optimizer_steps = OptimizerSteps()
        self._batch_steps: BatchSteps | None = BatchSteps()  # until there is an optimizer
        self._compiled_steps: CompiledSteps | None = None  # until the optimizer's hooks have run
        self._stepped_in_backward = False
        self._search.start()

    @_harmless
    def before_batch(self) -> contextlib.AbstractContextManager[None] | None:
        """The phase to fetch it in. One that the script has opened takes precedence."""
        if not self._at_top_of_loop():
            return None
        self._search.scan(self._watch)
        if self._batch_steps is None:
            self._catch_up()
        elif self._batch_steps.ends_before_batch():
            self._end_step()
        profiler = self._recording.profiler
        return profiler.phase("data") if profiler and profiler.timeline.phase == "other" else None

    @_harmless
    def on_new_optimizer(self, optimizer: Optimizer) -> None:
        self._compiled_steps = CompiledSteps(optimizer)
        if self._batch_steps is not None:
            self._batch_steps = None
            self._recording.withdraw()  # what looked like steps was a first evaluation, perhaps on one rank
            self._search.start()

    @_harmless
    def before_optimizer(self, optimizer: Optimizer, *_: object) -> None:
        if self._batch_steps is not None:  # it was unpickled
            self.on_new_optimizer(optimizer)
        self._compiled_steps = None
        if _in_backward():  # from a gradient hook, and on CUDA in autograd's thread
            self._stepped_in_backward = True
            return
        self._open()
        if optimizer not in self._optimizers:
            self._optimizers.add(optimizer)
            self._search.start()
        self._search.scan(self._watch)
        self._recording.watch_optimizer(optimizer)

    @_harmless
    def after_optimizer(self, optimizer: Optimizer, *_: object) -> None:
        outermost = not _in_backward() and torch_internals.optimizer_steps_running() == 1
        if outermost and self._optimizer_steps.ends_after(optimizer):
            self._end_step()

    @_harmless
    def before_compile(self) -> None:
        self._search.expect_compiled_code()

    @_harmless
    def before_own_run(self, options: Options, profiler: Profiler) -> None:
        self._recording.give_way(None if options.classic else profiler)
        if options.classic:  # a Logger has its own times
            self._stop()

    def after_fork(self) -> None:
        """Only the child of a process that is no rank can become one."""
        if self._recording.profiler is not None or has_process_group():
            self._stop()

    def give_up(self, error: Exception) -> None:
        if self.stopped:
            return
        self._stop()
        with contextlib.suppress(Exception):
            reason = one_line(f"{type(error).__name__}: {error}")
            print(f"distlog: profiling has stopped, and the script goes on: {reason}", file=sys.stderr)
            # Or the steps that no longer come would look like a hang.
            if _in_backward():  # closing removes hooks that autograd may be going through
                torch_internals.after_backward_pass(self._close)
            else:
                self._close()

    def _close(self) -> None:
        with contextlib.suppress(Exception):
            self._recording.close()

    @_harmless
    def _before_any_module(self, module: Module, _inputs: object) -> None:
        if self._at_top_of_loop() and self._search.is_new_model(module):
            self._watch(module)
            self._before_model(module)  # torch has already listed the hooks of this call

    @_harmless
    def _before_model(self, model: Module, *_: object) -> None:
        if not self._at_top_of_loop():
            return
        if self._batch_steps is None:
            self._catch_up()
        elif self._batch_steps.ends_before_call(model):
            self._end_step()

    def _watch(self, model: Module) -> None:
        self._recording.watch(model)
        Module.register_forward_pre_hook(model, Hook(self._before_model), prepend=True)

    def _at_top_of_loop(self) -> bool:
        """Not in a prefetcher's thread, a dataset's transform, or the recomputation of a checkpoint."""
        if _in_backward():
            return False
        if (profiler := self._recording.profiler) is None:
            return threading.current_thread() is threading.main_thread()
        return profiler.timeline.on_training_thread() and profiler.timeline.phase != "data"

    def _open(self) -> None:
        self._recording.open("by-optimizer" if self._batch_steps is None else "by-batch")

    def _catch_up(self) -> None:
        self._open()
        unhooked = self._compiled_steps if self._search.compiled else None
        if self._stepped_in_backward or (unhooked and unhooked.has_ended()):
            self._end_step()

    def _end_step(self) -> None:
        self._stepped_in_backward = False
        self._open()
        self._recording.step()
        self._search.count_step()

    def _stop(self) -> None:
        self.stopped = True
        self._search.remove_hook()


def _in_backward() -> bool:
    return torch_internals.current_backward_pass() is not None
