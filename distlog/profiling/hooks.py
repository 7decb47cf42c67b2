"""A hook that a model can be compiled, copied and pickled with."""

from collections.abc import Callable
from typing import Any

import torch

from distlog import torch_internals


class Hook:
    """Calls `action` with the hook's arguments, and never changes what passes through.

    Inside a compiled graph it does nothing, since a graph break could change the kernels, and so the
    weights. A copy of it does nothing either: an EMA copy of a model is not the model that is watched.
    """

    # Without this mark, saving a tensor that has the hook warns.
    __torch_unserializable__ = True

    def __init__(self, action: Callable[..., None] | None = None) -> None:
        self._action = action

    @torch_internals.never_compiled_alone
    def __call__(self, *arguments: Any) -> None:
        if not torch.compiler.is_compiling():
            self._act(arguments)

    @torch_internals.never_compiled
    def _act(self, arguments: tuple[Any, ...]) -> None:
        if self._action is not None:
            self._action(*arguments)

    def __reduce__(self) -> tuple[type["Hook"], tuple[()]]:
        return Hook, ()
