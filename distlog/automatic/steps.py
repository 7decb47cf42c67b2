"""Decides where a step ends. All ranks must count alike, even if only one of them evaluates."""

import weakref

from torch.optim import Optimizer

from distlog import torch_internals


class OptimizerSteps:
    """One optimizer sets the pace: the first, until another steps twice within one of its steps."""

    def __init__(self) -> None:
        self._leader: weakref.WeakSet[object] = weakref.WeakSet()
        self._others: weakref.WeakSet[object] = weakref.WeakSet()

    def ends_after(self, optimizer: object) -> bool:
        if not self._leader or optimizer in self._others:
            self._leader = weakref.WeakSet([optimizer])
        if optimizer not in self._leader:
            self._others.add(optimizer)
            return False
        self._others.clear()
        return True


class CompiledSteps:
    """An optimizer's step that is compiled runs no hooks, and shows only in the weights."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = weakref.ref(optimizer)
        self._updates: int | None = None

    def has_ended(self) -> bool:
        if (optimizer := self._optimizer()) is None:
            return False
        earlier, self._updates = self._updates, torch_internals.updates_so_far(optimizer)
        return earlier not in (None, self._updates)


class BatchSteps:
    """With no optimizer, a step is a batch that a model has run on, or with no loader, a model's call."""

    def __init__(self) -> None:
        self._has_loader = False
        self._called: set[int] = set()

    def ends_before_batch(self) -> bool:
        self._has_loader = True
        called, self._called = self._called, set()
        return bool(called)

    def ends_before_call(self, model: object) -> bool:
        if again := id(model) in self._called and not self._has_loader:
            self._called.clear()
        self._called.add(id(model))
        return again
