"""Measures rank 0's CPU and memory in a job with many ranks: 10 steps a second, 20 keys, 8 ranks a node.

Rank 0 is a real process that calls `init`, `log` and `step`, with all default outputs. This process
simulates its children in the tree, over real gloo links. It sends each rank's heartbeat, stack samples and
system metrics, and each step's times, loss and merged totals. One rank becomes slow half-way through. Like
real ranks, the simulated ones obey rank 0's acknowledgements: once reports are relaxed, only the suspects
send 25 stack samples and a system reading each second, and the others a fifth as many. They have one clock,
and no gauges such as token counts.

CPU time is that of rank 0's whole process, in the last 21 s, when the diagnosis has a full window of steps.
Memory is the process's peak, minus what it held after importing torch.

In one more job, the training thread measures how long it is kept from the GIL, as benchmarks/gil_probe.py
describes. The simulation then runs only on an idle core, as real ranks would not share rank 0's. Start-up,
when rank 0 writes down every rank's host, is measured apart. A job of 16 ranks shows what remains of the
machine's own noise.
"""

import contextlib
import gc
import math
import multiprocessing
import os
import resource
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import psutil
import torch.distributed as dist

import distlog
from benchmarks import scale_ranks
from benchmarks.gil_probe import GilProbe, measure_planted_hold
from benchmarks.harness import Figure
from benchmarks.scale_ranks import KEYS, PHASES, STEP_SECONDS
from distlog.transport.rendezvous import StoreFinder
from distlog.transport.tree import Tree

SIZES = (1024, 4096, 10_240)
LIMITS = {1024: (25, 300), 10_240: (33.3, 1000)}  # per cent of a core, and MB
STARTUP_STEPS = 30
MEASURED_STEPS = 210  # from one pass of the diagnosis to the next, with 10,240 ranks


def measure(sizes=SIZES, steps=600):
    costs = {size: run_job(size, steps) for size in sizes}
    for size, (cpu, memory, peak) in costs.items():
        limits = LIMITS.get(size, (None, None))
        yield Figure(f"{size:,} ranks: rank 0's CPU, of one core", 100 * cpu, "%", at_most=limits[0])
        detail = f"{peak:,.0f} MB with torch"
        yield Figure(f"{size:,} ranks: rank 0's memory", memory, "MB", at_most=limits[1], detail=detail)
    for index, what in enumerate(("CPU", "memory")):
        growth = costs[sizes[-1]][index] / costs[sizes[0]][index]
        yield Figure(f"{what} at {sizes[-1]:,} ranks over {sizes[0]:,}", growth, at_most=sizes[-1] / sizes[0])
    seen = 1e3 * measure_planted_hold(0.01)  # up to a millisecond of it falls into the probe's own sleep
    yield Figure("the wait that the probe sees when the GIL is held for 10 ms", seen, "ms", at_least=8.5)
    yield from gil_waits(16, steps // 2, None)
    yield from gil_waits(4096, steps, 5)
    seconds = scale_ranks.leader_seconds(Tree(1024), 128)
    yield Figure("a leader of 128 ranks: CPU for adding up, of one core", 100 * seconds, "%")


def gil_waits(size, steps, limit):
    waits = run_job(size, steps, with_probe=True)
    for what, part, at_most in (
        ("", waits[STARTUP_STEPS:], limit),
        (" in start-up", waits[:STARTUP_STEPS], None),
    ):
        for_gil, late = (1e3 * np.concatenate(column) for column in zip(*part, strict=True))
        detail = f"{np.sum(for_gil > 5)} of {len(for_gil):,} over 5 ms, and 99.9% under "
        detail += f"{np.quantile(for_gil, 0.999):.1f}; {late.max():.1f} ms with the scheduler's delays"
        yield Figure(
            f"{size:,} ranks: longest wait for the GIL{what}", for_gil.max(), "ms", None, at_most, detail
        )


def run_job(size, steps, with_probe=False):
    """Return rank 0's CPU share, memory and peak, or `with_probe` the `GilProbe`'s results for each step."""
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(store.port))
    tree, spawn = Tree(size), multiprocessing.get_context("spawn")
    children, stop = tree.children(0), threading.Event()
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, spawn) as process,
        ThreadPoolExecutor(len(children), initializer=yield_to_rank_0 if with_probe else None) as threads,
    ):
        branches = [scale_ranks.Branch(tree, child, slow_from=steps // 2) for child in children]
        costs = process.submit(rank_0, size, steps, folder, with_probe)
        costs.add_done_callback(lambda _: stop.set())
        try:
            connection = StoreFinder("run-0").connect()
            list(threads.map(lambda branch: branch.connect(connection, stop), branches, timeout=120))
            store.set("start", str(start := math.ceil(time.time()) + 1))  # ranks report on whole seconds
            list(threads.map(lambda branch: branch.send_reports(start, steps, stop), branches))
        finally:
            stop.set()
        costs = costs.result()
        check(distlog.read(folder), size, steps)
    return costs


def yield_to_rank_0():
    """Run this thread, and the gloo threads that it starts, only on an idle core, as if on another host."""
    os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))


def rank_0(size, steps, folder, with_probe):
    import torch._dynamo  # noqa: F401 - any optimizer imports this, so it belongs in the baseline

    store = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]))
    os.environ.update(RANK="0", WORLD_SIZE=str(size))
    probe, waits = GilProbe(), []
    sleep = probe.sleep if with_probe else time.sleep
    before, steady = psutil.Process().memory_info().rss / 1e6, max(steps - MEASURED_STEPS, 0)
    with contextlib.redirect_stdout(None), distlog.init(folder) as run:
        gc.collect()  # or the imports, also those of `init`, leave a full collection due at a random moment
        start = float(store.get("start"))
        time.sleep(max(0, start - time.time()))
        for step in range(steps):
            if step == steady:
                cpu, clock = time.process_time(), time.time()
            for phase, seconds in PHASES.items():
                with run.phase(phase):
                    sleep(
                        max(0, start + (step + 1) * STEP_SECONDS - time.time())
                        if phase == "wait"
                        else seconds
                    )
            run.log(dict.fromkeys(KEYS, 0.0), n=32)
            run.step()
            waits.append(probe.take())
        share = (time.process_time() - cpu) / (time.time() - clock)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6
    return waits if with_probe else (share, peak - before, peak)


def check(run, size, steps):
    assert [value for _, value, _ in run.scalar(KEYS[-1])] == [(size - 1) / 2] * steps
    named = {finding.ranks for finding in run.findings if finding.ranks not in ((), (0,))}
    assert named == {(scale_ranks.slow_rank(size),)}, run.findings
