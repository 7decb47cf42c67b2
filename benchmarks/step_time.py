"""How much longer a step of benchmarks/job.py takes with everything on: its median and its 99th percentile.

A shared host's speed changes from second to second by far more than distlog costs. So two copies of the job,
of two ranks each, take turns of one step. The copy that waits is stopped with SIGSTOP, so that its background
threads cannot disturb the other. One copy uses distlog, and then the two swap roles, which cancels any
lasting difference between the processes. The same method measures the floor that benchmarks/job.py describes,
and with no tool in either copy it shows the noise. The figure for the median is the median ratio of a step to
the other copy's step in the same turn.

Timers keep running while a copy is stopped. A resumed copy pauses before its step, so that the short wake-ups
that have become due do not count on top of those that fall into the step. Reports take longer than that
pause. They delay twice as many steps as in a real job, and each carries half as many steps.
"""

import contextlib
import multiprocessing
import os
import signal
import tempfile
import time

import numpy as np
import torch
import torch.distributed as dist

from benchmarks import job_rank
from benchmarks.harness import Figure

LIMITS = {50: 1, 99: 3}  # per cent, by percentile
RESUME_SECONDS = 0.002
# By what the figures show: the tool, and its steps of warm-up. distlog samples densely at the start of a run.
# The noise comes first, because a copy that had just used a tool was measured to be slower.
TOOLS = {
    "noise, the bare job against itself": (lambda trainer: contextlib.nullcontext(trainer.step), 10),
    "added by the floor": (job_rank.with_the_floor, 10),
    "added by distlog": (job_rank.with_distlog, 400),
}
STAGES = [(what, copy) for what in TOOLS for copy in range(2)]  # with the copy that uses the tool


def measure(steps=900):
    seconds = run_in_turns(steps)
    for what in TOOLS:
        compared = np.array([seconds[copy][what, copy] for copy in range(2)])
        bare = np.array([seconds[1 - copy][what, copy] for copy in range(2)])
        # A ratio of two medians would be twice as noisy, because the host has a fast and a slow state.
        ratios = {
            50: np.median(compared / bare, axis=1).mean(),
            99: np.divide(*percentiles(99, compared, bare)),
        }
        for percentile, limit in LIMITS.items():
            limits = -limit if "noise" in what else None, None if "floor" in what else limit
            detail = "{:.2f} ms against {:.2f}".format(*1e3 * percentiles(percentile, compared, bare))
            yield Figure(
                f"{percentile}th percentile: {what}", 100 * (ratios[percentile] - 1), "%", *limits, detail
            )


def percentiles(percentile, *sides):
    return np.percentile(sides, percentile, axis=(1, 2))


def run_in_turns(steps):
    """Return rank 0's step times, by copy and stage."""
    spawn = multiprocessing.get_context("spawn")
    rows, results = spawn.Value("i", 0, lock=False), [spawn.SimpleQueue(), spawn.SimpleQueue()]
    os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        copies = [[], []]
        for copy, ranks in enumerate(copies):
            for rank in range(2):
                arguments = copy, rank, folder, steps, rows, results[copy]
                ranks.append(process := spawn.Process(target=run_rank, args=arguments))
                process.start()
                stack.callback(process.kill)
            wait_until_stopped(ranks)
        for _ in range(sum(TOOLS[what][1] + steps for what, _ in STAGES)):
            for ranks in copies:
                resume(ranks)
                wait_until_stopped(ranks)
        resume([*copies[0], *copies[1]])
        return [queue.get() for queue in results]


def resume(processes):
    for process in processes:
        os.kill(process.pid, signal.SIGCONT)


def wait_until_stopped(processes):
    for process in processes:
        if os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WEXITED).si_code != os.CLD_STOPPED:
            raise RuntimeError("a rank has failed")


def run_rank(copy, rank, folder, steps, rows, results):
    os.chdir(tempfile.mkdtemp(dir=folder))
    dist.init_process_group("gloo", f"file://{folder}/store-{copy}", rank=rank, world_size=2)
    trainer, seconds = job_rank.Trainer(), {}
    if copy == 0:
        job_rank.fit_the_batch([trainer, trainer])
        rows.value = len(trainer.batch)
    trainer.batch = torch.randn(rows.value, job_rank.WIDTH)
    wait_for_turn()
    for what, user in STAGES:
        tool, warm_up = TOOLS[what]
        steps_of_this_copy = tool(trainer) if user == copy else contextlib.nullcontext(trainer.step)
        with contextlib.redirect_stdout(None), steps_of_this_copy as step:
            seconds[what, user] = [timed_turn(step) for _ in range(warm_up + steps)][warm_up:]
    if rank == 0:
        results.put(seconds)


def timed_turn(step):
    time.sleep(RESUME_SECONDS)
    dist.barrier()  # the ranks are not resumed at quite the same moment
    began = time.perf_counter()
    step()
    seconds = time.perf_counter() - began
    wait_for_turn()
    return seconds


def wait_for_turn():
    dist.barrier()  # a stopped rank could not finish its part of the other's last collective
    os.kill(os.getpid(), signal.SIGSTOP)
