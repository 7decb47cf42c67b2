"""Connects a follower to torch: by global hooks, and by wrapping the few calls that have none."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import Module, RNNBase
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.data import DataLoader

from distlog import torch_internals
from distlog.automatic.follower import Follower
from distlog.automatic.settings import Settings
from distlog.profiling.hooks import Hook
from distlog.recorder import Recorder


@functools.cache
def install() -> None:
    follower = Follower(Settings.inherited())
    Recorder.before_opening = follower.before_own_run
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=follower.after_fork)
    register_optimizer_step_pre_hook(Hook(follower.before_optimizer))
    register_optimizer_step_post_hook(Hook(follower.after_optimizer))
    _wrap(Optimizer, "__init__", follower.on_new_optimizer)
    _wrap(DataLoader, "__iter__", lambda _: follower.before_batch())
    _wrap(*torch_internals.NEXT_BATCH, lambda _: follower.before_batch())
    _before_first_compile(follower.before_compile)
    # TorchScript cannot compile the hooks, and a model that is pickled with them needs distlog to load.
    if torch_internals.SCRIPT_MODULE:
        _wrap(*torch_internals.SCRIPT_MODULE, functools.partial(torch_internals.hooks_hidden, Hook))
    for kind in (Module, RNNBase, DistributedDataParallel):
        _leave_hooks_out_of_copies(kind)


def _wrap(
    owner: Any, name: str, context: Callable[[Any], contextlib.AbstractContextManager[None] | None]
) -> None:
    """Run a function inside what `context` gives for its first argument."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(first: Any, /, *arguments: Any, **options: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return original(first, *arguments, **options)
        with context(first) or contextlib.nullcontext():
            try:
                return original(first, *arguments, **options)
            except BaseException as error:
                error.with_traceback(error.__traceback__ and error.__traceback__.tb_next)  # hides this frame
                raise

    setattr(owner, name, torch_internals.never_compiled_alone(wrapped))


def _before_first_compile(call: Callable[[], None]) -> None:
    original = torch.compile

    @functools.wraps(original)
    def first_compile(*arguments: Any, **options: Any) -> Any:
        if torch.compile is first_compile:
            torch.compile = original  # the compiler knows its own functions by identity
        call()
        return original(*arguments, **options)

    torch.compile = first_compile


def _leave_hooks_out_of_copies(kind: Any) -> None:
    get_state = kind.__getstate__

    @functools.wraps(get_state)
    def clean_state(module: Module) -> dict[str, Any]:
        state: dict[str, Any] = get_state(module)
        return state | torch_internals.without_hooks(Hook, state)

    kind.__getstate__ = clean_state
