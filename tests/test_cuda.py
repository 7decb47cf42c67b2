"""What the simulated GPU cannot show."""

import contextlib

import pytest
import torch

from distlog.meters import histogram
from distlog.meters.calls import HistogramCall, capture
from distlog.meters.step_meters import StepMeters
from distlog.profiling.profiler import Profiler
from distlog.profiling.system import gpu_in_use, gpu_memory
from tests.profiling.parts import network

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


@contextlib.contextmanager
def no_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()


def test_logging_never_waits_for_the_gpu():
    meters, values = StepMeters(), torch.arange(4.0, device="cuda")
    with no_waiting():
        meters.add(capture({"loss": values[3]}, values[2], "mean"))
        meters.add(HistogramCall("values", histogram.count("values", values)))
        values.zero_()
        meters.add_up()
    meters.add_up()
    assert (meters.totals["loss"].result, meters.totals["loss"].weight) == (3, 2)
    assert (meters.histograms["values"].num, meters.histograms["values"].sum) == (4, 6)


def test_the_profiler_times_kernels_without_waiting_for_them():
    profiler, model, x = Profiler(), network().cuda(), torch.ones(3, 4, device="cuda")
    model(x).sum().backward()
    profiler.watch(model)
    with no_waiting():
        model(x).sum().backward()
        with profiler.phase("kernel"):
            torch.cuda._sleep(300_000_000)  # cycles: a tenth of a second at 3 GHz
        lap = profiler.timeline.end_lap()
        profiler.timeline.settle()
        assert lap.unsettled
    profiler.timeline.settle()
    assert not lap.unsettled
    assert lap.seconds["kernel"] > 0.05
    assert lap.seconds["backward"] > 0


def test_a_watched_model_can_be_captured_and_each_replay_logged():
    profiler, meters, model = Profiler(), StepMeters(), torch.nn.ReLU()
    x, graph = torch.zeros((), device="cuda"), torch.cuda.CUDAGraph()
    profiler.timeline.use_gpu(x.device)
    profiler.watch(model)
    with torch.cuda.graph(graph):
        y = model(x)
    for value in (1, 2, 6):
        x.fill_(value)
        graph.replay()
        meters.add(capture({"y": y}, 1, "mean"))
    torch.cuda.synchronize()
    meters.add_up()
    assert meters.totals["y"].result == 3


def test_gpu_memory_counts_a_tensor():
    tensor = torch.empty(1 << 20, device="cuda")
    assert gpu_in_use() == tensor.device
    assert gpu_memory(tensor.device)["gpu_allocated_bytes"] >= tensor.nbytes
