"""Times DDP's waits in C++: for gradients at the end of each backward pass, and once to agree on buckets."""

import contextlib
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel as DDP

from distlog.profiling.group_labels import GroupLabels
from distlog.profiling.model_hooks import Hook, OnError
from distlog.profiling.timeline import Timeline
from distlog.utils import torch_internals, torch_parallel
from distlog.utils.patching import Patches, hide_frame
from distlog.utils.threads import waits_for_other_ranks


class DdpWaits:
    """Finds each DDP wrapper when it prepares its first backward pass, whether or not it is watched.

    DDP waits in an autograd callback, which it queues after the last gradient. A callback that is queued
    before DDP's begins the wait, and queues another that ends it.
    """

    def __init__(self, timeline: Timeline, labels: GroupLabels, patches: Patches, on_error: OnError) -> None:
        self._timeline = timeline
        self._labels = labels
        self._patches = patches
        self._on_error = on_error
        self._hooks = weakref.WeakKeyDictionary[Any, _GradientHooks]()  # by reducer
        self._latest_pass: int | None = None
        self._join_work: Any = None

    def install(self) -> None:
        reducer = torch_parallel.reducer_class()
        self._patches.call_before(reducer, "prepare_for_backward", self._prepare, self._on_error)
        self._patches.call_before(reducer, "_set_forward_pass_work_handle", self._note_join, self._on_error)
        name = torch_parallel.REBUILD_BUCKETS
        self._patches.add(reducer, name, self._wrap_rebuild(getattr(reducer, name)))

    def remove_hooks(self) -> None:
        for hooks in list(self._hooks.values()):
            hooks.remove_all()
        self._hooks.clear()
        self._join_work = None

    def _prepare(self, reducer: Any, outputs: list[torch.Tensor]) -> None:
        self._timeline.wait_count += 1  # so that a graph capture is known to include a wait
        if (hooks := self._hooks.get(reducer)) is None:
            if (ddp := torch_parallel.calling_ddp(reducer)) is None:
                raise RuntimeError("a DDP reducer has no wrapper")
            self._labels.assign(ddp.process_group, "dp")
            on_gradient = partial(self._on_gradient, ddp.process_group.group_name)
            hooks = self._hooks[reducer] = _GradientHooks(ddp, on_gradient, self._on_error)
        hooks.remove_all_but_last()
        # DDP passes its outputs if it looks for unused parameters. The hooked one may then get no gradient.
        for output in outputs:
            if output.grad_fn is not None:
                output.grad_fn.register_prehook(hooks.output_hook)  # this leaves the tensor as it is

    def _wrap_rebuild(self, original: Callable[[Any], bool]) -> Callable[[Any], bool]:
        """DDP makes this call in every forward pass, but only one call broadcasts the order of gradients."""

        @torch_internals.never_compiled
        @waits_for_other_ranks
        def rebuild(reducer: Any) -> bool:
            hooks = self._hooks.get(reducer)
            timed = hooks and hooks.will_rebuild and self._timeline.begin_wait(None, sampled=False)
            try:
                if (rebuilt := original(reducer)) and hooks:
                    hooks.will_rebuild = False
                return rebuilt
            except BaseException as error:
                hide_frame(error)
                raise
            finally:
                if timed:
                    self._timeline.end_wait(None)

        return rebuild

    def _note_join(self, _reducer: object, work: Any, divides_by_world_size: bool) -> None:
        """Under `join`, DDP may also wait at its first gradient, to learn how many ranks still train."""
        self._join_work = None if divides_by_world_size else work
        for hooks in list(self._hooks.values()) if self._join_work else ():
            hooks.keeps_first = True

    def _on_gradient(self, group_name: str) -> None:
        if (work := self._join_work) is not None:
            self._join_work = None
            with contextlib.suppress(RuntimeError):  # DDP's own wait raises it again
                work.wait()
        if (backward_pass := torch_internals.current_backward_pass()) != self._latest_pass:
            self._latest_pass = backward_pass
            torch_internals.after_backward_pass(partial(self._begin_wait, self._labels.gauge(group_name)))

    @torch_internals.never_compiled
    def _begin_wait(self, gauge: str | None) -> None:
        try:
            if self._timeline.begin_wait(gauge, sampled=False):
                torch_internals.after_backward_pass(partial(self._end_wait, gauge))
        except Exception as error:  # noqa: BLE001 - the backward pass must go on
            self._on_error(error)

    @torch_internals.never_compiled
    def _end_wait(self, gauge: str | None) -> None:
        try:
            self._timeline.end_wait(gauge)
        except Exception as error:  # noqa: BLE001 - the backward pass must go on
            self._on_error(error)


class _GradientHooks:
    """Gradient hooks on a DDP model's parameters, to find the backward pass in which DDP waits.

    Under reentrant checkpointing, DDP's callback runs in the nested pass that computes the last gradient,
    and only a hook on that parameter sees that pass. The hooks are removed when the DDP wrapper is freed,
    because a script may wrap the same parameters again, for example once per cross-validation fold.
    """

    def __init__(self, ddp: DDP, on_gradient: Callable[[], None], on_error: OnError) -> None:
        self.output_hook = Hook(lambda _: on_gradient(), None, on_error)
        self.keeps_first = False
        self.will_rebuild = torch_parallel.will_rebuild_buckets(ddp)
        self._on_gradient = on_gradient
        self._first: int | None = None
        self._last: int | None = None
        self._hooks = {
            index: (parameter, parameter.register_hook(Hook(partial(self._record, index), None, on_error)))
            for index, parameter in enumerate(ddp.parameters())
            if parameter.requires_grad
        }
        self.remove_all = weakref.finalize(ddp, self._remove_except)

    def remove_all_but_last(self) -> None:
        """Keep only the hook that ran last in the first pass, because each hook costs microseconds."""
        if len(self._hooks) > 1 and self._last is not None:
            self._remove_except(self._last, self._first if self.keeps_first else None)

    def _record(self, index: int, _gradient: object) -> None:
        self._first, self._last = index if self._first is None else self._first, index
        self._on_gradient()

    def _remove_except(self, *kept: int | None) -> None:
        for index in self._hooks.keys() - {*kept}:
            torch_internals.remove_gradient_hook(*self._hooks.pop(index))
