"""The private parts of torch's collectives, DDP, FSDP, device meshes and pipelines that distlog relies on.

tests/utils/test_torch_parallel.py pins each of them, or tests/parallelism/test_gradient_norms.py if they
concern shards. Nothing here imports a part of torch that the script has not imported, because some of those
imports take seconds.
"""

import contextlib
import functools
import gc
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

P2P_METHODS = ("send", "recv", "recv_anysource")
ALL_TO_ALL_METHODS = ("alltoall", "alltoall_base", "all_to_all_single")
_COLLECTIVE_METHODS = (
    *("allreduce", "allreduce_coalesced", "reduce", "broadcast", "barrier", "_end_coalescing"),
    *("allgather", "allgather_coalesced", "gather", "gather_single", "scatter", "reduce_scatter", "alltoall"),
)
_RENAMED_METHODS = {
    "_allgather_base": "all_gather_single",
    "allgather_into_tensor_coalesced": "all_gather_single_coalesced",
    "_reduce_scatter_base": "reduce_scatter_single",
    "reduce_scatter_tensor_coalesced": "reduce_scatter_single_coalesced",
    "alltoall_base": "all_to_all_single",
}
# The operators of functional collectives.
FUNCTIONAL_P2P = ("isend", "irecv", "batch_p2p_ops")
FUNCTIONAL_COLLECTIVES = (
    *("all_reduce", "all_reduce_", "all_reduce_coalesced", "all_reduce_coalesced_"),
    *("all_gather_into_tensor", "all_gather_into_tensor_out", "all_gather_into_tensor_coalesced"),
    *("reduce_scatter_tensor", "reduce_scatter_tensor_out", "reduce_scatter_tensor_coalesced"),
    *("all_to_all_single", "broadcast", "broadcast_", "gather", "reduce", "scatter"),
)
FUNCTIONAL_WAITS = ("wait_tensor", "wait_tensors")
# The methods of a pipeline stage that work on one micro-batch, with their phases.
STAGE_METHODS = {
    "forward_one_chunk": "forward",
    "backward_one_chunk": "backward",
    "backward_weight_one_chunk": "backward",
}
# The methods that a schedule calls after each forward pass: the first on every stage, the second on the last.
AFTER_FORWARD_METHOD, LOSS_METHOD = "_maybe_compute_loss", "_compute_loss"
REBUILD_BUCKETS = "_rebuild_buckets"  # a method of DDP's reducer
# The attribute of an operator that holds the function which calling the operator runs.
OPERATOR_FUNCTION = "_op"
# The names under which torch.compile, FSDP1 and activation checkpointing hold the module that they wrap.
_WRAPPED_CHILDREN = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")


def issuing_methods() -> list[str]:
    """Return this torch's methods of a ProcessGroup that issue an operation, each under its newest name.

    For a Python subclass, C++ looks for an override under both names, so two wrappers would call each other.
    """
    renamed = [new if hasattr(dist.ProcessGroup, new) else old for old, new in _RENAMED_METHODS.items()]
    return [
        name for name in (*P2P_METHODS, *_COLLECTIVE_METHODS, *renamed) if hasattr(dist.ProcessGroup, name)
    ]


def blocking_calls() -> list[tuple[Any, str]]:
    """Return the owner and name of each call that waits in C++. Their first argument is the group."""
    return [(dist.ProcessGroup, "monitored_barrier"), (dist, "_broadcast_coalesced")]


def operators(namespace: str, *names: str) -> Iterator[Any]:
    """Yield the operators that this torch has, both as eager code calls them and as compiled graphs do."""
    for name in names:
        if (packet := getattr(getattr(torch.ops, namespace), name, None)) is not None:
            yield from (packet, packet.default)


def group_position(name: str) -> int:
    """Return where a functional collective's arguments have `group_name`, which is the group or its name."""
    arguments = getattr(torch.ops._c10d_functional, name.removesuffix(".default")).default._schema.arguments
    return [argument.name for argument in arguments].index("group_name")


class OperatorFunction(functools.partial[Any]):
    """Stands in for an operator's function. An operator takes its hash from that, and is a key in tables."""

    def __new__(cls, wrapper: Callable[..., Any], original: Any) -> "OperatorFunction":
        self = super().__new__(cls, wrapper)
        vars(self)["_original"] = original
        return self

    def __hash__(self) -> int:
        return hash(self._original)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_original"], name)


def is_synchronous(arguments: tuple[Any, ...], options: dict[str, Any]) -> bool:
    """Whether a ProcessGroup's method, given these arguments, may make the current CUDA stream wait."""
    return not getattr(options.get("opts", arguments[-1] if arguments else None), "asyncOp", True)


def unevenly_split_outputs(arguments: tuple[Any, ...]) -> list[torch.Tensor]:
    """Return the outputs of one of the `ALL_TO_ALL_METHODS`, unless it was given no sizes to split by."""
    if isinstance(arguments[0], list):
        return arguments[0]
    return [arguments[0]] if len(arguments) > 2 and arguments[2] else []


def registered_groups() -> list[Any]:
    return list(dist.distributed_c10d._world.pg_names)


def registered_group(name: str) -> Any:
    """Return the process group that has this name, or None."""
    names = dist.distributed_c10d._world.pg_names
    return next((group for group, other in list(names.items()) if other == name), None)


def operation_counts() -> dict[str, int]:
    """Return the backend's count of each group's operations, by name. Not every backend counts them."""
    counts = {}
    for group in registered_groups():
        with contextlib.suppress(RuntimeError):
            counts[group.group_name] = int(group._get_sequence_number_for_group())
    return counts


def group_members(group: Any) -> list[int]:
    """Return a group's global ranks, or [] if it was not made by torch.distributed's own functions."""
    return list(dist.distributed_c10d._world.pg_group_ranks.get(group, ()))


def group_roles() -> dict[str, str]:
    """Return the mesh dimension of each group that has one, and `dp` for DDP's and FSDP's, by group name.

    Nothing lists the meshes and models, and most exist before the run does, so this searches the memory. That
    takes about as long as a full garbage collection.
    """
    mesh = _loaded("torch.distributed.device_mesh", "DeviceMesh")
    fsdp1 = _loaded("torch.distributed.fsdp", "FullyShardedDataParallel")
    fsdp2 = _loaded("torch.distributed.fsdp._fully_shard._fsdp_param_group", "FSDPParamGroup")
    classes = tuple(filter(None, (mesh, fsdp1, fsdp2, DistributedDataParallel)))
    subclasses = [subclass for base in classes for subclass in base.__subclasses__()]
    dimensions: list[tuple[str, str]] = []
    data_parallel: list[tuple[str, str]] = []
    for item in gc.get_referrers(*classes, *subclasses):
        if not issubclass(type(item), classes):
            continue
        if mesh and isinstance(item, mesh):
            names = getattr(item, "mesh_dim_names", None) or ()
            dimensions += zip(getattr(item, "_dim_group_names", ()), names, strict=False)
            continue
        if info := vars(item).get("mesh_info"):
            groups = [getattr(info, f"{kind}_process_group", None) for kind in ("shard", "replicate")]
        else:
            groups = [vars(item).get(name) for name in ("process_group", "_inter_node_pg")]
        labels = ("dp_shard", "dp_replicate") if all(groups) else ("dp", "dp")
        data_parallel += [(g.group_name, label) for g, label in zip(groups, labels, strict=True) if g]
    # Sorting gives all ranks the same answer for a group that is in several meshes.
    return dict(sorted(data_parallel, reverse=True) + sorted(dimensions, reverse=True))


def reducer_class() -> Any:
    """Return the class of the object through which a DDP wrapper reduces its gradients."""
    return dist.Reducer


def will_rebuild_buckets(ddp: DistributedDataParallel) -> bool:
    """Whether a later call of the reducer's `REBUILD_BUCKETS` will communicate, and return True."""
    return not ddp._has_rebuilt_buckets and (ddp.static_graph or not ddp.find_unused_parameters)


def calling_ddp(reducer: object) -> DistributedDataParallel | None:
    """Return the wrapper that owns `reducer`. That wrapper, or its pipeline stage, must be on the stack."""
    frame: Any = sys._getframe(1)
    while frame := frame.f_back:
        if frame.f_globals.get("__name__", "").startswith("torch."):
            owner = frame.f_locals.get("self")
            ddp = getattr(owner, "submod", owner)
            if isinstance(ddp, DistributedDataParallel) and ddp.reducer is reducer:
                return ddp
    return None


def pipeline_classes() -> tuple[Any, Any] | None:
    """Return the base classes of pipeline stages and of schedules, or None if they are not imported."""
    if not _loaded("torch.distributed.pipelining", "PipelineStage"):
        return None
    stages, schedules = (
        sys.modules[f"torch.distributed.pipelining.{name}"] for name in ("stage", "schedules")
    )
    return stages._PipelineStageBase, schedules._PipelineSchedule


def describe_schedule(schedule: Any) -> tuple[Any, list[int], list[int], int]:
    """Return the group, this rank's stages, each stage's global rank, and the number of micro-batches."""
    stages = schedule_stages(schedule)
    group: Any = stages[0].group or dist.group.WORLD
    members = sorted(stages[0].stage_index_to_group_rank.items())
    ranks = [dist.get_global_rank(group, member) for _, member in members]
    indices = sorted(stage.stage_index for stage in stages)
    return group, indices, ranks, schedule._n_microbatches


def schedule_stages(schedule: Any) -> list[Any]:
    return getattr(schedule, "_stages", None) or [schedule._stage]


def describe_stage(stage: Any) -> tuple[torch.nn.Module, str, int]:
    """Return a pipeline stage's module, its index as text, and the number of stages."""
    return stage.submod, str(stage.stage_index), stage.num_stages


def has_backward(stage_or_schedule: object) -> bool:
    """Whether a stage or a schedule trains in its current step, as opposed to evaluating."""
    return bool(getattr(stage_or_schedule, "_has_backward", True))


def running_micro_batch() -> int:
    """Return the index of the micro-batch whose forward pass the caller is in, or 0 outside a pipeline."""
    frame: Any = sys._getframe() if pipeline_classes() else None
    while frame and "fwd_chunk_id" not in frame.f_code.co_varnames:
        frame = frame.f_back
    return int(frame.f_locals["fwd_chunk_id"]) if frame else 0


def is_wrapped_child(module: torch.nn.Module, name: str) -> bool:
    """Whether `module` only wraps its child of that name, so that the unwrapped model lacks the name."""
    is_data_parallel = isinstance(module, DistributedDataParallel | torch.nn.DataParallel)
    return name in _WRAPPED_CHILDREN or (is_data_parallel and name == "module")


def class_name(module: torch.nn.Module) -> str:
    """Return the name of the class of the model inside any wrappers."""
    for name, child in module.named_children():
        if is_wrapped_child(module, name):
            return class_name(child)
    is_fsdp2 = isinstance(module, _loaded("torch.distributed.fsdp", "FSDPModule") or ())
    return type(module).__name__.removeprefix("FSDP" * is_fsdp2)


def local_shard(tensor: Any) -> tuple[torch.Tensor, int | None]:
    """Return this rank's tensor of a DTensor, and its `shard_count`. Any other tensor is its only shard."""
    if isinstance(tensor, _loaded("torch.distributed.tensor", "DTensor") or ()):
        return tensor._local_tensor, shard_count(tensor._spec)
    return tensor, 1


def shard_count(spec: Any) -> int | None:
    """Return into how many shards a DTensor's spec splits it, or None if the ranks hold partial sums."""
    split = [(one, size) for one, size in zip(spec.placements, spec.mesh.shape, strict=True) if size > 1]
    if any(placement.is_partial() for placement, _ in split):
        return None
    return int(math.prod(size for placement, size in split if not placement.is_replicate()))


def implicit_redistribution() -> tuple[Any, str]:
    """Return the owner and name of the function that reduces a partial DTensor when an operator needs that.

    Its arguments are the local tensor, its spec and the wanted spec.
    """
    return sys.modules["torch.distributed.tensor._dispatch"], "redistribute_local_tensor"


def fsdp1_clipping() -> list[tuple[Any, str]]:
    """Return the owner and name of FSDP1's method for clipping, if FSDP1 is imported."""
    wrapper = _loaded("torch.distributed.fsdp", "FullyShardedDataParallel")
    return [(wrapper, "clip_grad_norm_")] if wrapper else []


def is_flattened(parameter: torch.Tensor) -> bool:
    """Whether FSDP1 manages the parameter."""
    return bool(getattr(parameter, "_fsdp_flattened", False))


def flattened_parameters(
    module: torch.nn.Module,
) -> Iterator[tuple[torch.nn.Module, str, torch.Tensor, slice | None, int]]:
    """If the module is an FSDP1 wrapper, describe each original parameter in its own flat parameter.

    Yields the parameter's module and name, the tensor that has this rank's elements, their place in that
    tensor unless they fill it, and the number of shards.
    """
    if not _is_fsdp1(module) or (handle := vars(module)["_handle"]) is None:
        return
    flat, ranks = handle.flat_param, handle.world_size if handle.uses_sharded_strategy else 1
    described = zip(flat._param_infos, flat._shard_param_infos, flat._param_extensions, strict=True)
    for index, (info, shard, spec) in enumerate(described):
        shards = ranks * ((spec and shard_count(spec)) or 1)  # tensor parallelism may have split it before
        if handle._use_orig_params:
            yield info.module, info.param_name, flat._params[index], None, shards
        else:
            start = shard.offset_in_shard or 0
            yield (
                info.module,
                info.param_name,
                flat,
                slice(start, start + (shard.numel_in_shard or 0)),
                shards,
            )


def ranks_spanned(model: torch.nn.Module) -> int:
    """Return over how many ranks the model's wrappers and device meshes replicate or shard it."""
    meshes = {getattr(parameter, "device_mesh", None) for parameter in model.parameters()}
    sizes = [mesh.size() for mesh in meshes if mesh is not None]
    for module in model.modules():
        if isinstance(module, DistributedDataParallel) or _is_fsdp1(module):
            groups = (vars(module).get(name) for name in ("process_group", "_inter_node_pg"))
            sizes.append(math.prod(group.size() for group in groups if group))
    return int(max(sizes, default=1))


def _is_fsdp1(module: torch.nn.Module) -> bool:
    return isinstance(module, _loaded("torch.distributed.fsdp", "FullyShardedDataParallel") or ())


def _loaded(module: str, name: str) -> Any:
    return getattr(sys.modules.get(module), name, None)
