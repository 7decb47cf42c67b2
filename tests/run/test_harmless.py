"""Logging does not change or block the program that uses it."""

import contextlib
import io
import logging
import math
import random
import signal
import sys
import threading
import time

import numpy as np
import pytest
import torch
import torch.distributed as dist

import distlog
from distlog.collector import steps
from tests.processes import override, python, run_ranks
from tests.run.test_ranks import TORCHRUN, log_own_rank
from tests.runs import event_points, eventually, points
from tests.simulated_gpu import SimulatedGpu

UNTOUCHED = """
import multiprocessing, pickle, random, numpy, torch, tqdm, distlog.run
def states():
    return pickle.dumps((random.getstate(), numpy.random.get_state(), torch.get_rng_state().tolist()))
before = states()
with distlog.init("run", config={"lr": 1}) as run:
    run.log({"x": float("nan")})
    run.histogram("h", [1.0])
    run.step()
assert states() == before
multiprocessing.set_start_method("spawn")
"""


def test_a_run_does_not_change_the_random_state_or_set_the_start_method(tmp_path):
    assert "nonfinite:" in python("-c", UNTOUCHED, cwd=tmp_path).stdout


RANK_1 = """
import os, sys, distlog
os.environ.update(RANK="1", WORLD_SIZE="2")
distlog.init("run").step()
for_rank_0 = ["tensorboardX", "distlog.record.writer", "distlog.collector.collector"]
print([name for name in for_rank_0 if name in sys.modules], flush=True)
os._exit(0)  # closing would wait for rank 0
"""


def test_only_rank_0_imports_the_writers_and_the_collector(tmp_path):
    assert python("-c", RANK_1, cwd=tmp_path).stdout == "[]\n"


def test_printed_lines_ignore_a_later_redirect_of_stdout(tmp_path, capsys):
    with distlog.init(tmp_path) as run, contextlib.redirect_stdout(captured := io.StringIO()):
        run.print("hello")
        run.flush()
    assert captured.getvalue() == ""
    assert "hello" in capsys.readouterr().out


def test_a_blocked_warning_does_not_block_training_or_the_record(tmp_path, monkeypatch):
    entered, release = threading.Event(), threading.Event()
    monkeypatch.setattr(
        logging.getLogger("distlog"), "warning", lambda *_: entered.set() or release.wait(100)
    )
    with distlog.init(tmp_path) as run:
        run.log({"x": 1.0}, n=2)
        run._opened.reporter.add_warning("something")  # as a bad `n` on a GPU would
        run.step()
        assert entered.wait(30)
        for _ in range(3000):
            run.log({"x": 1})
            run.step()
        eventually(lambda: len(points(tmp_path).get("x", ())) == 3001)
        release.set()


def close_on_alarm(rank, folder):
    def close_and_leave(*_):
        run.close()
        raise TimeoutError

    signal.signal(signal.SIGALRM, close_and_leave)
    rng = random.Random(0)
    runs = []  # kept, since Python swallows an exception that comes while it collects their threads
    for trial in range(40):
        runs.append(run := distlog.init(folder / str(trial)))
        with contextlib.suppress(TimeoutError):
            signal.setitimer(signal.ITIMER_REAL, rng.uniform(0.001, 0.003))
            while True:
                run.log({"x": 1}, reduce="sum")
                run.step()
        series = points(run.dir).get("x", [])
        assert series == [(step, 1) for step in range(len(series))]
        assert len(series) >= run.current_step


@pytest.mark.slow
def test_a_signal_handler_may_close_the_run_at_any_moment(tmp_path):
    run_ranks(1, close_on_alarm, tmp_path, process_group=False)


def spawned_by_a_slurm_task(rank, folder):
    run = distlog.init(folder)
    dist.init_process_group("gloo", rank=rank, world_size=2)
    return log_own_rank(run)


def test_children_of_one_slurm_task_do_not_take_its_rank(tmp_path):
    inherited = {**dict.fromkeys(TORCHRUN[:-1]), "SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "2"}
    results = run_ranks(2, spawned_by_a_slurm_task, tmp_path, process_group=False, env=lambda _: inherited)
    assert results == [(0, 2, tmp_path), (1, 2, tmp_path)]


def logger_on_rank_0_only(rank, folder):
    logger = distlog.Logger(folder, "classic") if rank == 0 else None
    result = log_own_rank(distlog.init(folder / "run"))
    if logger:
        with contextlib.suppress(KeyboardInterrupt), contextlib.closing(logger):
            raise KeyboardInterrupt  # or it would wait for the other rank's Logger
    return result


def test_a_logger_on_rank_0_alone_does_not_mispair_later_runs(tmp_path):
    assert run_ranks(2, logger_on_rank_0_only, tmp_path)[1] == (1, 2, tmp_path / "run")


def use_the_run_in_a_worker(rank, folder):
    class Data(torch.utils.data.Dataset):
        def __getitem__(self, index):
            changes = run.profiler.timeline.changes
            with run.phase("decode"), pytest.raises(RuntimeError, match="forked process"):
                run.log({"x": 1})
            return run.profiler.timeline.changes - changes

    with distlog.init(folder) as run:
        options = {"sampler": [0], "batch_size": None, "num_workers": 1, "multiprocessing_context": "fork"}
        return list(torch.utils.data.DataLoader(Data(), **options))


def test_in_a_forked_worker_phase_does_nothing_and_log_raises(tmp_path):
    assert run_ranks(1, use_the_run_in_a_worker, tmp_path, process_group=False) == [[0]]


def test_a_wrapped_optimizer_is_timed(tmp_path):
    class Wrapper(torch.optim.Optimizer):
        def __init__(self, optimizer):  # like Accelerate's, it does not call the base class
            self.optimizer, self.step = optimizer, optimizer.step

    model = torch.nn.Linear(1, 1)
    with distlog.init(tmp_path) as run:
        run.watch(model, optimizer := Wrapper(torch.optim.SGD(model.parameters())))
        optimizer.step()
        run.step()
    assert distlog.read(tmp_path).timings.phase("optimizer")[0, 0] > 0


def test_a_fully_masked_mean_is_logged_as_nan(tmp_path):
    with distlog.init(tmp_path) as run:
        run.log({"x": np.ma.masked_all(3).mean()})
    assert math.isnan(points(tmp_path)["x"][0][1])


def run_ahead_of_the_gpu(run, monkeypatch, steps):
    def no_statistics(device):
        raise RuntimeError("this allocator does not support getDeviceStats")

    gpu = SimulatedGpu(monkeypatch)
    monkeypatch.setattr(torch.cuda, "memory_stats", no_statistics)
    monkeypatch.setitem(sys.modules, "pynvml", None)
    run.profiler.timeline.use_gpu(torch.device("cuda", 0))
    for _ in range(steps):
        gpu.launch(0.01)
        run.log({"tokens": 1000}, reduce="sum")
        run.step()
    return gpu


def test_close_waits_for_as_long_as_the_gpu_finishes_steps(tmp_path, monkeypatch):
    run = distlog.init(tmp_path)
    gpu = run_ahead_of_the_gpu(run, monkeypatch, 30)
    worker = threading.Thread(target=lambda: [time.sleep(0.04) or gpu.run(1) for _ in range(61)])
    worker.start()
    run.close(timeout=1)
    worker.join()
    assert points(tmp_path)["tokens"] == [(step, 1000) for step in range(30)]


def save_a_checkpoint_with_steps_in_flight(rank, folder):
    override(steps, "STEP_TIMEOUT_SECONDS", 0.2)
    with distlog.init(folder) as run:
        run.all_reduce()
        gpu = run_ahead_of_the_gpu(run, pytest.MonkeyPatch(), 5)
        dist.barrier()
        if rank == 0:
            time.sleep(2)
        gpu.run()
        run.flush()


def test_a_step_does_not_time_out_while_its_values_only_wait_for_a_gpu(tmp_path):
    run_ranks(2, save_a_checkpoint_with_steps_in_flight, tmp_path)
    assert event_points(tmp_path)["tokens"] == [(step, 2000) for step in range(5)]


def test_an_error_in_the_diagnosis_gives_one_warning_and_loses_no_point(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("distlog.diagnosis.detector.SlidingWindowDiagnosis.new_findings", lambda *_: 1 / 0)
    log_own_rank(distlog.init(tmp_path))
    assert points(tmp_path) == {"rank": [(0, 0), (1, 0), (2, 0)]}
    assert caplog.messages == [
        "distlog: the diagnosis failed, but logging continues: ZeroDivisionError('division by zero')"
    ]
