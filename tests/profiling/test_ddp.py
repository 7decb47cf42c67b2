"""Tests that work and waiting are told apart under DDP, on two gloo ranks of which rank 1 is slow."""

import contextlib
import copy
import gc
import statistics
import time
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from tests.processes import run_ranks
from tests.profiling.parts import Sleep, timing_waits

pytestmark = pytest.mark.timeout(300)  # one job runs every case, and compiling is slow on a busy machine

DELAY = 0.12
CASES = [
    "data",
    "data static_graph",
    "data batch_norm",
    "data batch_norm watch_first",
    "data batch_norm compile_inside",
    "forward",
    "forward compile_outside",
    "forward compile_inside",
    "graph compile_outside",
    "backward",
    "backward watch_first",
    "backward accumulate",
    "backward reentrant",
    "backward find_unused",
    "backward static_graph",
    "backward static_graph reentrant",
    "backward compile_outside",
    "backward find_unused varying",
    "data batch_norm unwatched",
    "data find_unused unwatched",
    "data join",
    "graph compile_function",
]


class Model(nn.Module):
    def __init__(self, sleep, options):
        super().__init__()
        norm = nn.BatchNorm1d(4) if "batch_norm" in options else nn.Identity()
        self.body = nn.Sequential(nn.Linear(4, 4), sleep, norm, nn.Linear(4, 4))
        self.unused = nn.Linear(4, 4) if "find_unused" in options else None
        self.head = nn.Linear(4, 4)
        self.reentrant = "reentrant" in options

        self.uses_all = "varying" in options

    def forward(self, x):
        if self.uses_all:
            x = self.unused(x)
        return self.head(checkpoint(self.body, x, use_reentrant=True) if self.reentrant else self.body(x))


def train(rank, case, profiler, delay):
    phase, *options = case.split()
    torch.compiler.reset()
    torch.manual_seed(rank)
    sleep = Sleep(delay * (phase == "forward"), delay * (phase == "backward"))
    sleep.forward = torch.compiler.disable(sleep.forward)

    graphs = []

    def slow_graph(graph, _inputs):
        graphs.append([str(node.target) for node in graph.graph.nodes if node.op != "placeholder"])
        return lambda *inputs: time.sleep(delay) or graph(*inputs)

    # A Sleep breaks the graph, so a model that is to be one graph gets its delay from the backend.
    model = Model(nn.Identity() if phase == "graph" else sleep, options)
    inner = model
    if "compile_inside" in options:
        model = torch.compile(model, backend="aot_eager")
    if profiler and "watch_first" in options:
        profiler.watch(model)
    model = ddp = DistributedDataParallel(
        model, find_unused_parameters="find_unused" in options, static_graph="static_graph" in options
    )
    if "compile_outside" in options:
        model = torch.compile(model, backend=slow_graph if phase == "graph" else "aot_eager")
    if profiler and not {"watch_first", "unwatched"} & {*options}:
        profiler.watch(model)
    if "compile_function" in options:
        model = torch.compile(lambda x: ddp(x) * 2, backend=slow_graph)
    optimizer = torch.optim.SGD(ddp.parameters(), lr=0.1)
    times = []
    with ddp.join(divide_by_initial_world_size=False) if "join" in options else contextlib.nullcontext():
        for step in range(5):
            with profiler.phase("data") if profiler else contextlib.nullcontext():
                time.sleep(delay * (phase == "data"))
            if "accumulate" in options:
                with ddp.no_sync():
                    model(torch.randn(3, 4)).square().mean().backward()
            model(torch.randn(3, 4, requires_grad=True)).square().mean().backward()
            inner.uses_all = False  # so the last gradient of the first pass is missing from later ones
            optimizer.step()
            optimizer.zero_grad()
            if profiler:
                assert profiler.timeline.phase == "other"
                times.append(profiler.timeline.end_step().seconds)
                profiler.begin_step(step + 1)
    return times, ([parameter.tolist() for parameter in inner.parameters()], graphs)


def train_timed(rank, case):
    with timing_waits() as profiler:
        return train(rank, case, profiler, DELAY * rank)


def train_all(rank):
    return {case: (*train_timed(rank, case), train(rank, case, None, 0)[1]) for case in CASES}


@pytest.fixture(scope="module")
def trained():
    return run_ranks(2, train_all, timeout=280)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow
def test_a_delay_counts_as_work_on_the_slow_rank_and_as_wait_on_its_peer(trained, case):
    phase = case.split()[0].replace("graph", "forward")
    waiting, slow = (results[case][0][2:] for results in trained)
    assert min(step_times[phase] for step_times in slow) >= DELAY
    assert min(step_times["wait"] for step_times in slow) < DELAY / 2
    assert statistics.median(step_times["wait"] for step_times in waiting) > DELAY / 2
    assert min(sum(step_times.values()) - step_times["wait"] for step_times in waiting) < DELAY / 2


@pytest.mark.parametrize("case", ["data", "data static_graph", "data find_unused unwatched"])
@pytest.mark.slow
def test_the_wait_to_agree_on_buckets_is_not_counted_as_work(trained, case):
    """DDP rebuilds its buckets in the second step, or in the third under `static_graph`."""
    for step_times in trained[0][case][0][1:3]:
        assert step_times["wait"] > step_times["forward"] + step_times["other"]


@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow
def test_watching_changes_no_bit_of_the_weights_and_no_graph(trained, case):
    for results in trained:
        _, watched, plain = results[case]
        assert watched == plain


def copy_and_fail(rank):
    with timing_waits() as profiler:
        profiler.watch(ddp := DistributedDataParallel(Model(Sleep(), [])))
        copy.deepcopy(ddp)(torch.ones(3, 4)).sum().backward()
        phases = set(profiler.timeline.end_step().seconds)
        with pytest.raises(RuntimeError, match="shapes"):
            ddp(torch.ones(3, 5))
        dist.barrier()
        return phases, profiler.timeline.phase


def count_gradient_hooks(rank):
    ddp = DistributedDataParallel(Model(Sleep(), []))
    with timing_waits():
        for _ in range(2):
            ddp(torch.ones(3, 4)).sum().backward()
        watching = sum(parameter._backward_hooks is not None for parameter in ddp.parameters())
    return watching, sum(parameter._backward_hooks is not None for parameter in ddp.parameters())


def test_one_parameter_keeps_a_hook_after_the_first_pass_and_none_after_detach():
    assert run_ranks(1, count_gradient_hooks) == [(1, 0)]


def evaluate_the_inner_model(rank):
    ddp, phases = DistributedDataParallel(model := Model(Sleep(), [])), []
    with timing_waits() as profiler, torch.no_grad():
        profiler.watch(ddp)
        with pytest.raises(RuntimeError, match="shapes"):
            model(torch.ones(3, 5))
        phases.append(profiler.timeline.phase)
        model(torch.ones(3, 4))
        phases.append(profiler.timeline.phase)
        hooks = len(model._forward_hooks), len(copy.deepcopy(model)._forward_hooks)
    return phases, set(profiler.timeline.end_step().seconds), hooks, len(model._forward_hooks)


def test_the_first_call_of_the_inner_model_alone_ends_its_phase_and_adds_one_hidden_hook():
    assert run_ranks(1, evaluate_the_inner_model) == [(["other"] * 2, {"forward", "other"}, (1, 0), 0)]


def train_two_folds(rank):
    model, wrappers = Model(Sleep(), []), []
    with timing_waits() as profiler:
        for _ in range(2):
            profiler.watch(ddp := DistributedDataParallel(model))
            ddp(torch.ones(3, 4)).sum().backward()
            wrappers.append(weakref.ref(ddp))
        del ddp
        gc.collect()
        return [wrapper() for wrapper in wrappers], any(p._backward_hooks for p in model.parameters())


def test_a_dropped_ddp_wrapper_is_freed_and_its_gradient_hooks_are_removed():
    assert run_ranks(1, train_two_folds) == [([None, None], False)]


def test_a_copy_of_the_model_has_only_its_wait_timed_and_an_exception_leaves_no_phase_open():
    assert run_ranks(2, copy_and_fail) == [({"other", "wait"}, "other")] * 2
