"""Pins the private parts of torch's parallelism that distlog relies on, so that an upgrade fails here first.

tests/profiling/test_waits.py and tests/parallelism check that torch's own calls pass through them.
"""

import inspect
import itertools
import re
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.nn.parallel import DistributedDataParallel

from distlog.utils import torch_parallel
from tests.processes import run_ranks


def test_every_method_through_which_torch_distributed_issues_an_operation_is_listed():
    calls = re.findall(r"(?:work =|return) (?:group|pg)\.(\w+)\(", inspect.getsource(dist.distributed_c10d))
    others = {"rank", "size", "monitored_barrier", "get_group_store"}
    issuing = {name for name in calls if hasattr(dist.ProcessGroup, name)} - others
    issuing = {name for name in issuing if "Work" in getattr(dist.ProcessGroup, name).__doc__}
    assert len(issuing) >= 15
    assert issuing - {"reconfigure"} <= set(torch_parallel.issuing_methods())


def test_every_functional_collective_is_listed_and_its_group_is_found():
    prefix, listed = (
        "_c10d_functional::",
        {*torch_parallel.FUNCTIONAL_COLLECTIVES, *torch_parallel.FUNCTIONAL_P2P},
    )
    names = {
        name.removeprefix(prefix) for name in torch._C._dispatch_get_all_op_names() if name.startswith(prefix)
    }
    assert (
        {name for name in names if not name.startswith("_")} - listed
        == names & {*torch_parallel.FUNCTIONAL_WAITS}
        != set()
    )
    for name in names & listed:
        for namespace in ("_c10d_functional", "_c10d_functional_autograd"):
            for overload in list(torch_parallel.operators(namespace, name))[1:]:
                assert overload._schema.arguments[torch_parallel.group_position(name)].name == "group_name"


def test_an_operator_runs_its_replaced_function_and_keeps_its_hash_and_name(monkeypatch):
    for operator in torch_parallel.operators("_c10d_functional", "wait_tensor"):
        before = hash(operator), operator.__qualname__
        function = torch_parallel.OperatorFunction(str, getattr(operator, torch_parallel.OPERATOR_FUNCTION))
        monkeypatch.setattr(operator, torch_parallel.OPERATOR_FUNCTION, function)
        assert (operator(1), hash(operator), operator.__qualname__) == ("1", *before)


def test_a_collectives_options_say_whether_it_is_synchronous():
    options = dist.AllreduceOptions()
    for options.asyncOp in False, True:
        assert torch_parallel.is_synchronous(([], options), {}) != options.asyncOp
        assert torch_parallel.is_synchronous((), {"opts": options}) != options.asyncOp
    assert not torch_parallel.is_synchronous(([], 1, 0), {})


def test_a_stream_records_and_waits_through_the_methods_of_an_event():
    calls = []
    event = SimpleNamespace(record=lambda _: calls.append("record"), wait=lambda _: calls.append("wait"))
    stream = SimpleNamespace(
        record_event=lambda: torch.cuda.Stream.record_event(stream, event),
        wait_event=lambda event: torch.cuda.Stream.wait_event(stream, event),
    )
    torch.cuda.Stream.wait_stream(stream, stream)
    assert calls == ["record", "wait"]
    assert (torch.cuda.streams.Event, torch.cuda.graphs.CUDAGraph) == (torch.cuda.Event, torch.cuda.CUDAGraph)


def find_groups(rank):
    from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

    groups = [dist.new_group() for _ in range(4)]
    mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("tp",))
    models = [
        DistributedDataParallel(nn.Linear(1, 1), process_group=groups[0]),
        FullyShardedDataParallel(nn.Linear(1, 1), groups[1], device_id=torch.device("cpu")),
        fully_shard(nn.Linear(1, 1), mesh=DeviceMesh.from_group(groups[3], "cpu")),
    ]
    roles = torch_parallel.group_roles()
    found = [roles.get(group.group_name) for group in (*groups, mesh.get_group())]
    assert found == ["dp", "dp", None, "dp", "tp"]
    assert torch_parallel.group_members(torch_parallel.registered_group(groups[2].group_name)) == [0, 1]

    dist.barrier(groups[2])
    assert torch_parallel.operation_counts()[groups[2].group_name] == 1

    callers = []
    torch_parallel.reducer_class().prepare_for_backward = lambda reducer, _: callers.append(
        torch_parallel.calling_ddp(reducer)
    )
    models[0](torch.ones(1))
    assert callers == models[:1]
    dist.barrier()


@pytest.mark.slow
def test_groups_their_roles_and_ddp_wrappers_are_found():
    run_ranks(2, find_groups)


def rebuild_buckets(rank):
    for static_graph, find_unused in itertools.product([False, True], repeat=2):
        ddp = DistributedDataParallel(
            nn.Linear(1, 1), static_graph=static_graph, find_unused_parameters=find_unused
        )
        expected = torch_parallel.will_rebuild_buckets(ddp)
        for _ in range(4):
            ddp(torch.ones(1)).backward()
        assert bool(ddp._get_ddp_logging_data().get("has_rebuilt_buckets")) == expected
        assert not torch_parallel.will_rebuild_buckets(ddp)
        assert getattr(ddp.reducer, torch_parallel.REBUILD_BUCKETS)() is False


def test_whether_ddp_will_rebuild_its_buckets_is_known_beforehand():
    run_ranks(1, rebuild_buckets)


def describe_pipeline(rank):
    assert (torch_parallel.pipeline_classes(), torch_parallel.running_micro_batch()) == (None, 0)
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    model, seen = nn.Linear(1, 1), []
    model.register_forward_pre_hook(lambda *_: seen.append(torch_parallel.running_micro_batch()))
    stage = PipelineStage(model, rank, 2, torch.device("cpu"))
    for loss in None, nn.functional.mse_loss:
        schedule = ScheduleGPipe(stage, 3, loss)
        schedule.step(target=torch.ones(3, 1)) if rank else schedule.step(torch.ones(3, 1))
        assert [torch_parallel.has_backward(item) for item in (stage, schedule)] == [bool(loss)] * 2
    assert seen[-3:] == [0, 1, 2]
    assert torch_parallel.describe_schedule(schedule) == (dist.group.WORLD, [rank], [0, 1], 3)
    stage_class, schedule_class = torch_parallel.pipeline_classes()
    for name in torch_parallel.STAGE_METHODS:
        assert getattr(PipelineStage, name) is getattr(stage_class, name)
    for name in torch_parallel.AFTER_FORWARD_METHOD, torch_parallel.LOSS_METHOD:
        assert getattr(ScheduleGPipe, name) is getattr(schedule_class, name)


@pytest.mark.slow
def test_a_schedule_describes_its_pipeline():
    run_ranks(2, describe_pipeline)
