"""Hooks on models and optimizers that record the forward, backward and optimizer phases."""

import contextlib
import dataclasses
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch.compiler import is_compiling
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from distlog.profiling.compiled_graphs import CompiledGraphs
from distlog.profiling.evaluation import EvaluationDetector
from distlog.profiling.step_hooks import StepHooks
from distlog.profiling.timeline import Timeline
from distlog.utils import torch_internals
from distlog.utils.process import caller

OnError = Callable[[Exception], None]
_MAX_OUTPUT_ITEMS = 1024  # how many parts of a model's output are searched for tensors
_MAX_END_ITEMS = 128  # how many items are searched at each end of a list
_MAX_MIXED_ITEMS = 32  # a longer list is taken to hold one kind of item
_MAX_LIST_DEPTH = 4
_SCALARS = int, float, str


class Hook:
    """Calls `action` with the hook's arguments, and never changes inputs, outputs or gradients.

    The hook does nothing inside a compiled graph, because a graph break could change the kernels, and so the
    trained weights. A copied or unpickled hook does nothing either: pickles of version 0.1.0 hold some.
    Given a `timeline`, the hook acts only on the training thread. Given `on_error`, it passes exceptions to
    that function instead of raising them.
    """

    # Without this attribute, torch warns when it saves a tensor that has the hook.
    __torch_unserializable__ = True

    def __init__(
        self,
        action: Callable[..., None] | None = None,
        timeline: Timeline | None = None,
        on_error: OnError | None = None,
    ) -> None:
        self._on_error = on_error
        self._action = action
        self._timeline = timeline

    @torch_internals.always_eager
    def __call__(self, *arguments: Any) -> None:
        if is_compiling() or (action := self._action) is None:
            return
        if self._timeline is None or self._timeline.thread is caller.thread:
            try:
                action(*arguments)
            except Exception as error:
                if self._on_error is None:
                    raise
                self._on_error(error)

    def disable(self) -> None:
        """Do nothing from now on, and keep nothing alive."""
        self._action = self._timeline = self._on_error = None

    def __reduce__(self) -> tuple[type["Hook"], tuple[()]]:
        return Hook, ()


class ModelHooks:
    """Installs and removes the hooks that time the watched models and optimizers."""

    def __init__(self, timeline: Timeline) -> None:
        self.on_error: OnError | None = None  # if set, it receives the exceptions that the hooks would raise
        self.backward_passes = 0  # how many have reached a watched model
        self.evaluation = EvaluationDetector(timeline)
        self._timeline = timeline
        self._watched: weakref.WeakSet[Module] = weakref.WeakSet()
        self._models: weakref.WeakSet[Module] = weakref.WeakSet()
        self._evaluated: weakref.WeakSet[Module] = weakref.WeakSet()  # DDP's inner models, once called alone
        self._model_ids: set[int] = set()  # it may include models that have been freed
        self._called: set[int] = set()  # the ids of the modules whose hooks have run in this step
        self._graphs = CompiledGraphs(self._before_graph, self._after_graph, self._models)
        self._output_hook = self._hook(self._begin_backward, any_thread=True)
        self._steps = StepHooks(
            self._hook(self._before_optimizer, any_thread=True),
            self._hook(self._after_optimizer, any_thread=True),
        )
        self._removers: list[Callable[[], object]] = []  # each removes one hook

    def watch_model(self, model: Module) -> None:
        self._models.add(model)
        self._model_ids = set(map(id, self._models))
        for module in model.modules():
            if module is model or isinstance(module, DistributedDataParallel):
                self._watch_module(module)
        for parameter in model.parameters():
            if parameter.is_cuda:
                self._timeline.use_gpu(parameter.device)

    def watch_optimizer(self, optimizer: object) -> None:
        self._steps.add(optimizer)

    def end_step(self) -> None:
        if not (self._called and self._called >= self._model_ids):
            self._after_step_without_calls()
        self._called.clear()
        self.evaluation.end_step()

    def detach(self) -> None:
        self._graphs.unwrap_all()
        self._models.clear()
        while self._removers:
            self._removers.pop()()
        self._watched.clear()
        self._evaluated.clear()
        self._steps.remove_all()
        self._output_hook.disable()  # it stays on the outputs that are still alive
        self._output_hook = self._hook(self._begin_backward, any_thread=True)

    def _after_step_without_calls(self) -> None:
        """Time the compiled graphs if a model's hooks have not run, because it may be inside one of them."""
        if torch_internals.compiled_frames() and any(id(model) not in self._called for model in self._models):
            self._graphs.wrap_new()
        if not self._called and torch.is_grad_enabled() and not self._models:  # no hook can see the training
            self.evaluation.step_has_trained = True

    def _watch_module(self, module: Module) -> None:
        if module in self._watched:
            return
        self._watched.add(module)
        add_hook = partial(torch_internals.add_hidden_forward_hook, module)
        self._removers += [
            add_hook(self._hook(self._before_forward, any_thread=True), before=True),
            add_hook(self._hook(self._after_forward), always_call=True),
        ]
        if isinstance(module, DistributedDataParallel):  # a rank that evaluates alone calls the inner model
            self.evaluation.add_trained(id(module.module))
            hook = self._hook(self._before_inner_forward)
            self._removers.append(torch_internals.add_hidden_forward_hook(module.module, hook, before=True))

    def _hook(self, action: Callable[..., None], *, any_thread: bool = False) -> Hook:
        return Hook(action, None if any_thread else self._timeline, self._handle_error)

    def _handle_error(self, error: Exception) -> None:
        if self.on_error is None:
            raise error
        self.on_error(error)

    def _before_forward(self, module: Module, _inputs: object) -> None:
        if torch_internals.current_backward_pass() is not None:
            self._begin_backward()  # activation checkpointing recomputes, on CUDA in autograd's thread
        elif self._timeline.thread is caller.thread:
            self._called.add(id(module))
            self._enter_call(module, module.training)

    def _enter_call(self, model: object, training_mode: bool) -> None:
        outer = self._timeline.phase
        if phase := self.evaluation.before_call(id(model), torch.is_grad_enabled(), training_mode, outer):
            self._timeline.enter(phase, model)

    def _before_inner_forward(self, module: Module, inputs: object) -> None:
        if (module.training and torch.is_grad_enabled()) or self._timeline.phase != "other":
            return
        # Most jobs never need the second hook. It runs for this call too, as torch looks for it afterwards.
        if module not in self._evaluated:
            self._evaluated.add(module)
            hook = self._hook(self._after_inner_forward)
            self._removers.append(torch_internals.add_hidden_forward_hook(module, hook, always_call=True))
        self._before_forward(module, inputs)

    def _after_inner_forward(self, module: Module, inputs: object, outputs: object) -> None:
        if self._timeline.is_open(module):
            self._after_forward(module, inputs, outputs)

    def _after_forward(self, module: object, _inputs: object, outputs: object) -> None:
        self._timeline.leave(module)
        self.evaluation.after_call(id(module))
        for tensor in (outputs,) if type(outputs) is torch.Tensor else _find_tensors(outputs):
            torch_internals.register_first_gradient_hook(tensor, self._output_hook)

    def _before_graph(self, graph: object) -> bool:
        if not self._timeline.on_training_thread() or self._timeline.phase == "forward":
            return False
        # A graph may hold more than the model, so a phase that the user has put around it keeps the time.
        if self._timeline.phase == "other":
            self._enter_call(graph, training_mode=True)
        return True

    def _after_graph(self, graph: object, outputs: object) -> None:
        self._after_forward(graph, None, outputs)

    def _begin_backward(self, *_: object) -> None:
        """Start timing the current autograd pass, unless it is already being timed."""
        backward_pass = torch_internals.current_backward_pass()
        if backward_pass is not None and not self._timeline.is_open(backward_pass):
            self._timeline.enter("backward", backward_pass)
            self.backward_passes += 1
            self.evaluation.step_has_trained = True
            torch_internals.after_backward_pass(partial(self._end_backward, backward_pass))

    @torch_internals.never_compiled
    def _end_backward(self, backward_pass: int) -> None:
        try:
            self._timeline.leave(backward_pass)
        except Exception as error:  # noqa: BLE001 - as `Hook` does, but without its extra call
            self._handle_error(error)

    def _before_optimizer(self, *_: object) -> None:
        # A gradient hook may step the optimizer, which on CUDA happens in autograd's thread.
        if self._timeline.thread is caller.thread or self._timeline.on_autograd_thread():
            self._timeline.enter("optimizer", self._steps)

    def _after_optimizer(self, *_: object) -> None:
        if self._timeline.thread is caller.thread or self._timeline.on_autograd_thread():
            self._timeline.leave(self._steps)


def _find_tensors(outputs: object) -> Iterator[torch.Tensor]:
    """Search breadth first, and only so far, because an output may have cycles or link to its history."""
    items, seen = [outputs], set()
    for item in islice(items, _MAX_OUTPUT_ITEMS):  # `items` grows meanwhile
        if isinstance(item, torch.Tensor):
            yield item
        elif item is not None and not isinstance(item, _SCALARS) and id(item) not in seen:
            seen.add(id(item))
            with contextlib.suppress(Exception):  # the user's container may not allow this
                items += _parts(item)


def _parts(value: Any) -> Sequence[object]:
    if isinstance(value, list | tuple):
        if len(value) > _MAX_MIXED_ITEMS and _holds_scalars(value[0]) and _holds_scalars(value[-1]):
            return ()  # such as token ids
        if len(value) > 2 * _MAX_END_ITEMS:
            return [*value[:_MAX_END_ITEMS], *value[-_MAX_END_ITEMS:]]
        return value
    if isinstance(value, Mapping):
        return list(islice(value.values(), 2 * _MAX_END_ITEMS))
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    return ()


def _holds_scalars(value: object) -> bool:
    """Whether `value` is a number or text, or nested lists that begin with one."""
    for _ in range(_MAX_LIST_DEPTH):
        if not (isinstance(value, list) and value):
            break
        value = value[0]
    return isinstance(value, _SCALARS)
