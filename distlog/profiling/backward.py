"""Times backward passes, and tells a rank's own work in them from its wait for the others."""

import dataclasses
import weakref
from collections.abc import Callable, Iterator, Mapping
from functools import partial

import torch

from distlog import torch_internals
from distlog.profiling.hooks import Hook, OnError
from distlog.profiling.timeline import Timeline


class _GradientHooks:
    """They go with their DDP wrapper, which a script may build anew for each fold."""

    def __init__(self, ddp: torch.nn.Module, on_gradient: Callable[[], None], on_error: OnError) -> None:
        self._on_gradient = on_gradient
        self._last: int | None = None
        self._hooks = {
            index: (parameter, parameter.register_hook(Hook(partial(self._note, index), None, on_error)))
            for index, parameter in enumerate(ddp.parameters())
            if parameter.requires_grad
        }
        self.remove_all = weakref.finalize(ddp, self._remove_but, None)

    def keep_last(self) -> None:
        """Hooks cost microseconds each, and one pass has shown which is needed."""
        if len(self._hooks) > 1 and self._last is not None:
            self._remove_but(self._last)

    def _note(self, index: int, _gradient: object) -> None:
        self._last = index
        self._on_gradient()

    def _remove_but(self, kept: int | None) -> None:
        for index in self._hooks.keys() - {kept}:
            torch_internals.remove_gradient_hook(*self._hooks.pop(index))


class BackwardTimer:
    """DDP waits for the other ranks' gradients in a callback that it queues at the end of the pass.

    A callback queued before it marks the end of own work, and one queued after it the end of the wait.
    Under reentrant checkpointing DDP's callback runs in the nested pass that makes the last gradient,
    which only a hook on that parameter sees.
    """

    def __init__(self, timeline: Timeline, on_error: OnError) -> None:
        self._timeline = timeline
        self._on_error = on_error
        self._under_ddp = False
        self._output_hook = Hook(self.begin, None, on_error)
        self._gradient_hooks = weakref.WeakKeyDictionary[torch.nn.Module, _GradientHooks]()

    def watch_outputs(self, outputs: object) -> None:
        for tensor in (outputs,) if type(outputs) is torch.Tensor else _tensors_in(outputs):
            if tensor.grad_fn is not None:
                torch_internals.register_first_gradient_hook(tensor, self._output_hook)

    def watch_gradients(self, ddp: torch.nn.Module) -> None:
        self._under_ddp = True
        self._gradient_hooks[ddp] = _GradientHooks(ddp, self.begin, self._on_error)

    def keep_last_gradient_hook(self, ddp: torch.nn.Module) -> None:
        self._gradient_hooks[ddp].keep_last()

    def begin(self, *_: object) -> None:
        """Time the autograd pass that is running, unless that has begun."""
        backward_pass = torch_internals.current_backward_pass()
        if backward_pass is not None and not self._timeline.is_open(backward_pass):
            self._timeline.enter("backward", backward_pass)
            torch_internals.after_backward_pass(partial(self._end_phase, backward_pass, self._under_ddp))

    def detach(self) -> None:
        while self._gradient_hooks:
            self._gradient_hooks.popitem()[1].remove_all()

    @torch_internals.never_compiled
    def _end_phase(self, backward_pass: int, then_wait: bool) -> None:
        try:
            self._timeline.leave(backward_pass)
            if then_wait:
                self._timeline.enter("wait", backward_pass, at_once=True)
                torch_internals.after_backward_pass(partial(self._end_phase, backward_pass, False))
        except Exception as error:  # noqa: BLE001 - as in a Hook, which would cost one more call
            self._on_error(error)


def _tensors_in(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors_in(item)
    elif dataclasses.is_dataclass(value):
        yield from _tensors_in([getattr(value, field.name, None) for field in dataclasses.fields(value)])
