"""Books the time that FSDP2 spends on gathering parameters and reducing gradients as `wait`."""

import weakref
from collections.abc import Callable
from typing import Any

from torch.nn import Module

from distlog import torch_internals
from distlog.profiling.timeline import Timeline

# These wait for other ranks inside forward and backward, where nothing marks the end of the wait.
_WAIT_INSIDE = {"SyncBatchNorm", "FullyShardedDataParallel"}


class ShardTimer:
    """FSDP2 has no hooks around its collectives, so the methods of this model's own groups are wrapped.

    On gloo they block. On CUDA they make the current stream wait, between two of the clock's events.
    """

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._groups: weakref.WeakSet[object] = weakref.WeakSet()

    def watch(self, model: Module) -> bool:
        """Returns whether some waiting is still hidden in the model's forward and backward."""
        hidden = False
        timed: set[int] = set()
        for module in model.modules():
            kinds = {kind.__name__ for kind in type(module).__mro__}
            groups = torch_internals.fsdp_groups(module) if "FSDPModule" in kinds else []
            hidden |= groups is None or bool(kinds & _WAIT_INSIDE)
            for group, parameters in groups or []:
                timed.update(map(id, parameters))
                self._watch_group(group)
        # Any other DTensor, as under tensor parallelism, communicates inside its operations.
        return hidden or any(type(p).__name__ == "DTensor" and id(p) not in timed for p in model.parameters())

    def detach(self) -> None:
        while self._groups:
            attributes = vars(self._groups.pop())
            for name in torch_internals.FSDP_WAITS:
                attributes.pop(name, None)

    def _watch_group(self, group: object) -> None:
        if group not in self._groups:
            self._groups.add(group)
            for name in torch_internals.FSDP_WAITS:
                setattr(group, name, self._as_wait(getattr(group, name)))

    def _as_wait(self, method: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*arguments: Any, **options: Any) -> Any:
            # On CUDA, backward runs on autograd's thread while the training thread stands still.
            if self._timeline.on_training_thread() or torch_internals.current_backward_pass() is not None:
                self._timeline.enter("wait", timed)
            try:
                return method(*arguments, **options)
            finally:
                self._timeline.leave(timed)

        return timed
