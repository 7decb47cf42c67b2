"""Hooks that move the timeline along as models and optimizers run."""

import weakref
from collections.abc import Callable
from functools import partial

import torch
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from distlog import torch_internals
from distlog.profiling.backward import BackwardTimer
from distlog.profiling.fsdp import ShardTimer
from distlog.profiling.hooks import Hook, OnError
from distlog.profiling.timeline import Timeline

_BROADCAST = object()


class Watcher:
    def __init__(self, timeline: Timeline) -> None:
        self.hidden_waits = False
        self.on_error: OnError | None = None  # takes what the hooks would raise
        self._timeline = timeline
        self._backward = BackwardTimer(timeline, self._fail)
        self._shards = ShardTimer(timeline)
        self._not_yet_called: set[int] = set()  # ids of models
        self._watched: weakref.WeakSet[object] = weakref.WeakSet()
        self._handles: list[RemovableHandle] = []

    def watch_model(self, model: Module) -> None:
        for module in model.modules():
            if module is model or isinstance(module, DistributedDataParallel):
                self._watch_module(module)
        self.hidden_waits |= self._shards.watch(model)
        self._not_yet_called.add(id(model))
        for parameter in model.parameters():
            if parameter.is_cuda:
                self._timeline.use_gpu(parameter.device)

    def watch_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        if optimizer not in self._watched:
            self._watched.add(optimizer)
            self._handles += [
                optimizer.register_step_pre_hook(self._hook(self._before_optimizer)),
                optimizer.register_step_post_hook(self._hook(self._after_optimizer)),
            ]

    def detach(self) -> None:
        while self._handles:
            self._handles.pop().remove()
        self._backward.detach()
        self._shards.detach()
        self._watched.clear()

    def _watch_module(self, module: Module) -> None:
        if module in self._watched:
            return
        self._watched.add(module)
        # Through the class, because a TorchScript module refuses these methods and yet runs its hooks.
        before = partial(Module.register_forward_pre_hook, prepend=True)
        self._handles += [
            before(module, self._hook(self._before_forward, any_thread=True)),
            Module.register_forward_hook(module, self._hook(self._after_forward), always_call=True),
        ]
        if isinstance(module, DistributedDataParallel):
            # DDP broadcasts buffers, and so waits, before it calls the module that it wraps.
            self._handles.append(before(module.module, self._hook(self._after_broadcast)))
            self._backward.watch_gradients(module)

    def _hook(self, action: Callable[..., None], *, any_thread: bool = False) -> Hook:
        return Hook(action, None if any_thread else self._timeline, self._fail)

    def _fail(self, error: Exception) -> None:
        if self.on_error is None:
            raise error
        self.on_error(error)

    def _before_forward(self, module: Module, _inputs: object) -> None:
        if torch_internals.current_backward_pass() is not None:
            self._backward.begin()  # a checkpoint is being recomputed, on CUDA in autograd's own thread
            return
        if not self._timeline.on_training_thread():
            return
        if id(module) in self._not_yet_called:  # it may have been sharded since it was watched
            self._not_yet_called.remove(id(module))
            self.hidden_waits |= self._shards.watch(module)
        # An evaluation pass belongs to the phase that the user has put around it.
        if timed := torch.is_grad_enabled() or self._timeline.phase == "other":
            self._timeline.enter("forward", module)
        if isinstance(module, DistributedDataParallel):
            self._backward.keep_last_gradient_hook(module)
            self._timeline.enter("wait", _BROADCAST, at_once=timed)
        elif (ddp := torch_internals.enclosing_ddp()) is not None:
            self._watch_module(ddp)  # the user has watched `ddp.module`, or the model before wrapping it

    def _after_broadcast(self, *_: object) -> None:
        self._timeline.leave(_BROADCAST)

    def _after_forward(self, module: Module, _inputs: object, outputs: object) -> None:
        if isinstance(module, DistributedDataParallel):  # in case it raised before it got that far
            self._after_broadcast()
        self._timeline.leave(module)
        self._backward.watch_outputs(outputs)

    def _before_optimizer(self, optimizer: object, *_: object) -> None:
        self._timeline.enter("optimizer", optimizer)

    def _after_optimizer(self, optimizer: object, *_: object) -> None:
        self._timeline.leave(optimizer)
