"""The private parts of torch that only `distlog run` needs. tests/automatic/test_internals.py pins each."""

import contextlib
import sys
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import Module

from distlog.profiling.hooks import Hook

# The class and the name of the method that every DataLoader's batches come through.
NEXT_BATCH: tuple[Any, str] = (torch.utils.data.dataloader._BaseDataLoaderIter, "__next__")
# Likewise for `torch.jit.script` of a module, which cannot itself be wrapped: it reads its caller's frame.
# Newer torch has no such call.
SCRIPT_MODULE = (torch.jit._recursive, "create_script_module") if hasattr(torch.jit, "script") else None

_STEP_WITH_HOOKS = torch.optim.Optimizer.profile_hook_step(print).__code__


def optimizer_steps_running() -> int:
    """More than one where an optimizer wraps another, or calls `super().step()`."""
    count, frame = 0, sys._getframe()
    while frame.f_back is not None:
        frame = frame.f_back
        count += frame.f_code is _STEP_WITH_HOOKS
    return count


def updates_so_far(optimizer: torch.optim.Optimizer) -> int:
    """A count that rises whenever its parameters are changed in place, also by compiled code."""
    return sum(parameter._version for group in optimizer.param_groups for parameter in group["params"])


def without_our_hooks(attributes: dict[str, Any]) -> dict[str, Any]:
    """New values for those of a module's attributes that list one of distlog's hooks."""
    tables = ("_forward_pre_hooks", "_forward_hooks", "_forward_hooks_always_called")
    ours = {
        key for name in tables for key, hook in attributes.get(name, {}).items() if isinstance(hook, Hook)
    }
    return {
        name: OrderedDict(item for item in attributes[name].items() if item[0] not in ours)
        for name in (tables if ours else ())
    }


@contextlib.contextmanager
def our_hooks_hidden(model: Module) -> Iterator[None]:
    originals = []
    for attributes in map(vars, model.modules()):
        clean = without_our_hooks(attributes)
        originals.append((attributes, {name: attributes[name] for name in clean}))
        attributes.update(clean)
    try:
        yield
    finally:
        for attributes, tables in originals:
            attributes.update(tables)
