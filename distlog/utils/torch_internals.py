"""Every private or undocumented torch call, apart from those in `torch_parallel` and `torch_autograd`.

tests/utils/test_torch_internals.py pins the behaviour of each, so that a torch upgrade fails there first.
tests/run/test_gradients.py does so for those that concern norms, clipping and loss scaling.
"""

import contextlib
import functools
import operator
import os
import sys
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from typing import TYPE_CHECKING, Any, TypeVar

import torch
import torch.distributed as dist
from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy
from torch.utils.hooks import RemovableHandle

if TYPE_CHECKING:  # a torch that was built without distributed support lacks this module
    from torch._C._distributed_c10d import Store

Function = TypeVar("Function", bound=Callable[..., Any])

# The class and the name of the method through which every DataLoader returns its batches.
NEXT_BATCH: tuple[Any, str] = (torch.utils.data.dataloader._BaseDataLoaderIter, "__next__")
# The code of the function in which a thread stands while autograd runs its backward pass.
RUN_BACKWARD = torch.autograd.graph._engine_run_backward.__code__
# Every function that clips gradients or takes their total norm first calls this, with a list of their list.
GROUP_GRADIENTS: tuple[Any, str] = (torch.nn.utils.clip_grad, "_group_tensors_by_device_and_dtype")

# Functions by their module, which may not be imported yet, and their name in it.
Call = tuple[str, str]
_DCP = "torch.distributed.checkpoint"
# `torch.save` writes inside the context manager that the first returns, or else it calls the second.
OPEN_ARCHIVE: Call = "torch.serialization", "_open_zipfile_writer"
LEGACY_SAVE: Call = "torch.serialization", "_legacy_save"
# The calls in which other ways of saving spend their time.
SAVES: list[Call] = [
    (f"{_DCP}.state_dict_saver", "_stateful_to_state_dict"),
    (f"{_DCP}.state_dict_saver", "_save_state_dict"),
    (f"{_DCP}.staging", "DefaultStager.stage"),
    (f"{_DCP}.staging", "BlockingAsyncStager.stage"),
    ("torch.jit._script", "RecursiveScriptModule.save"),
    ("safetensors.torch", "_flatten"),
    ("safetensors.torch", "_flatten_as_ptr"),
    ("safetensors.torch", "serialize_file"),
]
# These return the future of `async_save`.
ASYNC_SAVES: list[Call] = [
    (f"{_DCP}._async_thread_executor", "_ThreadBasedAsyncCheckpointExecutor.execute_save"),
    (f"{_DCP}._async_process_executor", "_ProcessBasedAsyncCheckpointExecutor.execute_save"),
]
# Every compilation runs in this context manager. `torch.compiler.reset` would drop registered callbacks.
COMPILE_CONTEXT: Call = "torch._dynamo.callback", "CompilationCallbackHandler.install_callbacks"

_STEP_WITH_HOOKS = torch.optim.Optimizer.profile_hook_step(print).__code__
_DISPATCH_KEYS: Any = torch._C.DispatchKey
_AUTOCAST_AND_AUTOGRAD = [
    torch._C.DispatchKeySet(getattr(_DISPATCH_KEYS, name))
    for name in _DISPATCH_KEYS.__members__
    if name.startswith("Autocast") or name in ("AutogradFunctionality", "ADInplaceOrView")
]


class _Guards(threading.local):
    """Dispatcher guards, created once per thread because creating one costs as much as using it."""

    def __init__(self) -> None:
        # `autocast(enabled=False)` and `no_grad` would cost several Python calls, and autograd would still
        # track tensor views.
        self.without_autocast_or_autograd: contextlib.AbstractContextManager[None] = (
            torch._C._ExcludeDispatchKeyGuard(functools.reduce(operator.or_, _AUTOCAST_AND_AUTOGRAD))
        )


guards = _Guards()


def always_eager(function: Function) -> Function:
    """Stop Dynamo from compiling `function` and its callees when eager code calls it.

    Compiled code that calls the function still traces it, so there is no graph break.
    """
    set_code_exec_strategy(function.__code__, _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP))
    return function


def eager_wrapper(function: Function) -> Function:
    """Act like `always_eager`, but let Dynamo compile what `function` calls."""
    set_code_exec_strategy(function.__code__, _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.DEFAULT))
    return function


def never_compiled(function: Function) -> Function:
    """Act like `torch.compiler.disable`, but without its wrapper, which slows a `log` of floats by 25%."""
    vars(function).update(_torchdynamo_disable=True, _torchdynamo_disable_msg=None)
    return always_eager(function)


def current_backward_pass() -> int | None:
    """Return the id of the autograd pass that this thread runs, or None. A reentrant pass has its own id."""
    task: int = torch._C._current_graph_task_id()
    return None if task == -1 else task


def after_backward_pass(callback: Callable[[], None]) -> None:
    """Call `callback` after the last node of the current autograd pass. Callbacks run in queue order."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def register_first_gradient_hook(tensor: torch.Tensor, hook: Callable[..., None]) -> None:
    """Put a gradient hook before the other hooks of a computed tensor, unless the tensor already has it."""
    with torch._C.DisableTorchFunction():  # a tensor subclass may reject these calls
        if (node := tensor.grad_fn) is None:
            return
        hooks: Any = tensor._backward_hooks
        if hooks is None:  # skip creating a handle, which takes most of `register_hook`'s time
            tensor._backward_hooks = hooks = OrderedDict()
            hooks[hook] = hook
            node._register_hook_dict(tensor)
            return
    if hook not in hooks:
        others = list(hooks)
        hooks[hook] = hook
        for key in others:  # autograd ignores the order that `move_to_end` sets
            hooks[key] = hooks.pop(key)


def remove_gradient_hook(parameter: torch.Tensor, handle: RemovableHandle) -> None:
    """Remove a hook completely. After `handle.remove()` alone, autograd still takes the GIL in each pass."""
    handle.remove()
    if not parameter._backward_hooks:
        parameter._backward_hooks = None


def iterator_dataset(batches: Any) -> object:
    """Return the dataset of a DataLoader's iterator."""
    return batches._dataset


def optimizer_steps_running() -> int:
    """Count the `Optimizer.step` calls on the stack. Wrappers and `super().step()` make it more than 1."""
    count, frame = 0, sys._getframe()
    while frame.f_back is not None:
        frame = frame.f_back
        count += frame.f_code is _STEP_WITH_HOOKS
    return count


def parameter_version(optimizer: torch.optim.Optimizer) -> int:
    """Return a count that rises whenever the optimizer's parameters change in place, compiled or not."""
    return tensor_version(parameter for group in optimizer.param_groups for parameter in group["params"])


def tensor_version(tensors: Iterable[torch.Tensor]) -> int:
    return sum(tensor._version for tensor in tensors)


def norms(tensors: list[torch.Tensor], dtype: torch.dtype) -> torch.Tensor:
    """Return the L2 norm of each tensor, computed in `dtype`. On CUDA, one kernel handles many tensors."""
    with guards.without_autocast_or_autograd:
        return torch.stack(torch._foreach_norm(tensors, 2, dtype=dtype))


def sparse_contents(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the indices and values of a sparse tensor, which need not be coalesced."""
    return tensor._indices(), tensor._values()


def loss_scale(scaler: Any) -> torch.Tensor | None:
    """Return a GradScaler's factor without waiting for the GPU, or None if the scaler is disabled."""
    return scaler._scale if scaler.is_enabled() else None


def fused_scaling(optimizer: object) -> list[torch.Tensor | None]:
    """Return the factor and the overflow flag that a GradScaler gives a fused optimizer during its step."""
    values = (getattr(optimizer, name, None) for name in ("grad_scale", "found_inf"))
    return [value if isinstance(value, torch.Tensor) else None for value in values]


def compiled_frames() -> dict[int, Any]:
    """Return Dynamo's own table of the code that it has compiled, without importing Dynamo."""
    manager = getattr(sys.modules.get("torch._dynamo.utils"), "CleanupManager", None)
    return getattr(getattr(manager, "instance", None), "values", {})


def compiled_graphs() -> list[tuple[dict[str, Any], str]]:
    """Return the globals and the name through which compiled code calls each of its graphs."""
    names = [(hook.scope, hook.name) for hooks in list(compiled_frames().values()) for hook in hooks]
    return [(scope, name) for scope, name in names if name.startswith("__compiled_fn") and name in scope]


def add_hidden_forward_hook(
    module: torch.nn.Module, hook: Callable[..., None], *, before: bool = False, **options: bool
) -> Callable[[], None]:
    """Register a forward hook that no copy, pickle or conversion of the module gets. Returns its remover.

    With `before`, it is a pre-hook that runs first. `options` are those of `register_forward_hook`.
    """
    # A TorchScript module runs its hooks but rejects these methods, so call them through `Module`.
    if before:
        handle = torch.nn.Module.register_forward_pre_hook(module, hook, prepend=True, **options)
    else:
        handle = torch.nn.Module.register_forward_hook(module, hook, **options)
    # A call of the module reads its tables with `items`. TorchScript and quantization read them with
    # `values`, to pass the hooks on to another module.
    return _hide_hook(handle, "__reduce_ex__", "values")


def runs_step_hooks(optimizer: Any) -> bool:
    """Whether the object is a torch optimizer whose `step` runs hooks, which `Optimizer.__init__` sets up."""
    return (
        isinstance(optimizer, torch.optim.Optimizer)
        and "_optimizer_step_pre_hooks" in vars(optimizer)
        and hasattr(type(optimizer).step, "hooked")
    )


def add_hidden_step_hooks(
    optimizer: torch.optim.Optimizer, before: Callable[..., None], after: Callable[..., None]
) -> list[Callable[[], None]]:
    """Register hooks that no copy or pickle of the optimizer gets. Returns their removers."""
    handles = optimizer.register_step_pre_hook(before), optimizer.register_step_post_hook(after)
    return [_hide_hook(handle, "__reduce_ex__") for handle in handles]


class _VisibleHooks:
    """Versions of a hook table's methods that leave out the `hidden` keys."""

    def __init__(self, table: Any) -> None:
        self.hidden: set[int] = set()
        self._table = weakref.proxy(table)  # a cycle would delay the freeing of the user's hooks

    def values(self) -> Iterable[Any]:
        return self._visible().values()

    def reduce_ex(self, protocol: int) -> Any:
        return self._visible().__reduce_ex__(protocol)

    def _visible(self) -> OrderedDict[int, Any]:
        return OrderedDict(item for item in self._table.items() if item[0] not in self.hidden)


def _hide_hook(handle: RemovableHandle, *methods: str) -> Callable[[], None]:
    """Hide a hook from the given methods of its tables. Returns a function that removes the hook.

    `copy` and `pickle` look for `__reduce_ex__` on the instance, so this works however the table's owner
    is copied. A table cannot be replaced with a subclass, because the user's handles refer to it.
    """

    def tables() -> list[Any]:
        references = handle.hooks_dict_ref, *handle.extra_dict_ref
        return [table for reference in references if (table := reference()) is not None]

    for table in tables():
        if handle.id in table:
            visible = vars(table).setdefault("visible_hooks", _VisibleHooks(table))
            visible.hidden.add(handle.id)
            vars(table).update({name: getattr(visible, name.strip("_")) for name in methods})

    def remove() -> None:
        handle.remove()
        for table in tables():
            if visible := vars(table).get("visible_hooks"):
                visible.hidden.discard(handle.id)
                for name in () if visible.hidden else ("visible_hooks", *methods):
                    delattr(table, name)

    return remove


def default_store() -> "Store":
    store: Store = dist.distributed_c10d._get_default_store()
    return store


def gloo_device(address: str | None) -> Any:
    """Create a gloo device on the interface that GLOO_SOCKET_IFNAME names, or else on `address`."""
    gloo: Any = dist.ProcessGroupGloo
    if interfaces := os.environ.get("GLOO_SOCKET_IFNAME"):
        return gloo.create_device(interface=interfaces.split(",")[0])
    return gloo.create_device(hostname=address) if address else gloo.create_default_device()


def gloo_pair(store: "Store", rank: int, device: Any, timeout: timedelta) -> Any:
    """Create a two-member gloo group that is not registered with torch.distributed.

    `dist.new_group` names groups by a counter, so a call that only two ranks make would shift the names
    of the user's own groups. An unregistered group also outlives `destroy_process_group()`.
    """
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._devices = [device]
    options._threads = 1
    options._timeout = timeout
    return gloo(store, rank, 2, options)


def interrupt_gloo_pair(group: Any) -> None:
    """Fail the group's pending operations and close its socket, even if the peer is frozen.

    `abort()` and `shutdown()` do neither. A receive that times out does both.
    """
    with contextlib.suppress(RuntimeError):
        group.recv([torch.empty(1, device="cpu")], 1 - group.rank(), 0xD157).wait(timedelta(milliseconds=1))


def collectives_issued() -> int:
    """Return how many collectives this rank has started on the default group. This only reads a counter."""
    world: Any = dist.group.WORLD if dist.is_available() else None
    with contextlib.suppress(RuntimeError):  # not every backend counts its collectives
        return int(world._get_sequence_number_for_group()) if world is not None else 0
    return 0


def flight_recorder_dump(backend: str, *, entries: bool) -> bytes | None:
    """Return the pickled Flight Recorder of gloo or NCCL, or None if this build of torch lacks it.

    Without `entries`, this only reads counters. With them, it holds the GIL for tens of milliseconds.
    """
    name = "_dump_nccl_trace" if backend == "nccl" else "_dump_fr_trace"
    dump = getattr(getattr(torch._C, "_distributed_c10d", None), name, None)
    return dump(includeCollectives=entries, includeStackTraces=False, onlyActive=True) if dump else None


def operations_by_group() -> dict[str, int]:
    """Return how many collectives this rank has issued on each group, by key. This only reads counters.

    On gloo, sends and receives count too.
    """
    counts = {}
    for group, keys in _group_keys():
        with contextlib.suppress(RuntimeError):  # not every backend counts its collectives
            counts[keys[0]] = int(group._get_sequence_number_for_group())
    return counts


def process_groups() -> Iterator[tuple[str, str, list[int]]]:
    """Yield the key, the description and the global ranks of each backend of this rank's groups."""
    for group, keys in _group_keys():
        ranks = list(dist.distributed_c10d._world.pg_group_ranks.get(group, ()))
        yield from ((key, group.group_desc, ranks) for key in keys)


def gloo_key(group: Any, tensors: Any) -> str | None:
    """Return the group's key if it is registered and gloo carries these tensors for it."""
    world = dist.distributed_c10d._world
    if "cpu:gloo" in world.pg_backend_config.get(group, "") and tensors and tensors[0].is_cpu:
        return f"gloo:{world.pg_names.get(group)}"
    return None


def gloo_peer_and_timeout(key: str, local_peer: int | None) -> tuple[int | None, float]:
    """Return the global rank of a gloo group's member, and the group's timeout in seconds."""
    group = next(group for group, keys in _group_keys() if key in keys)
    timeout = group._get_backend(torch.device("cpu")).options._timeout.total_seconds()
    return None if local_peer is None else dist.get_global_rank(group, local_peer), timeout


def _group_keys() -> Iterator[tuple[Any, list[str]]]:
    """Yield each registered group with a key for each of its backends, such as `nccl:0`.

    The first key is that of the group's default backend, which is gloo only if there is no other.
    """
    if dist.is_available():
        world = dist.distributed_c10d._world
        for group, name in list(world.pg_names.items()):
            # Such as "cpu:gloo,cuda:nccl".
            backends = {part.rpartition(":")[2] for part in world.pg_backend_config.get(group, "").split(",")}
            yield group, [f"{backend}:{name}" for backend in sorted(backends, key="gloo".__eq__)]


def join_ranks(join: Any) -> list[int]:
    """Return the global ranks that meet at the end of a `Join` block, or [] if the block is disabled."""
    return dist.get_process_group_ranks(join._process_group or dist.group.WORLD) if join._enable else []


def is_early_termination(error: BaseException) -> bool:
    """Whether this is the error that `Join(throw_on_early_termination=True)` raises on every rank."""
    messages = ("exhausted all inputs.", "exhausted inputs. Throwing across all ranks.")
    return type(error) is RuntimeError and str(error).endswith(messages)
