"""What distlog costs a real job: two gloo ranks, a DDP model of 300 parameter tensors, steps of 20 ms.

The batch is scaled until a step computes for that long, so each call of distlog finds the CPU's caches cold.
"Everything on" is `watch`, `iterate`, a `log` of 20 tensors and `step`, with all default outputs and
samplers. Its cost is CPU time a step, as a share of 20 ms, in two parts (this needs Linux):

- The training thread's. Steps with and without the tool alternate, on two equal models that swap roles
  half-way, and the figure is the median difference between neighbours. That cancels the step's own noise.
  Both tools also patch torch for the whole process. So the plain model first runs without those patches and
  then with them, and the difference between the two figures is what the patches cost.
- That of every thread that training alone does not have, native ones too, while every step uses the tool.
  The first 13 s are left out, because distlog samples more densely at the start of a run.

TraceML gets the same job under `traceml run --mode=summary`, and its aggregator process counts towards
rank 0. It logs no values. Its patches of `backward` and the optimizer stay in the plain steps, uncounted.
The floor is the least that a tool of this kind could do: hooks that only note the time of each change of
phase, reading the 20 tensors, and a gloo device on which nothing is sent.

`log` and `step` are timed by the clock, in the same loop. They alternate with the usual recipe: stack the
20 tensors, one `all_reduce`, and on rank 0 a tensorboardX `add_scalar` for each.
"""

import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import Figure

ROOT = Path(__file__).parent.parent
STEP_SECONDS = 0.02
GLOBAL_PATCHES = "training thread, in global patches"


def measure(steps=500):
    yield from log_and_step(steps)
    cpu = {tool: launch(tool, steps) for tool in ("distlog", "traceml", "floor")}
    for rank in range(2):
        for tool, ranks in cpu.items():
            yield share(f"{tool}, everything on: CPU of rank {rank}", sum(ranks[rank].values()))
            parts = sorted(ranks[rank].items(), key=lambda part: -part[1])
            yield from (share(f"    {thread}", seconds) for thread, seconds in parts if abs(seconds) >= 5e-7)
        ours, theirs = (sum(cpu[tool][rank].values()) for tool in ("distlog", "traceml"))
        yield Figure(f"CPU of rank {rank}: distlog over TraceML", ours / theirs, at_most=0.75)
        own_patches, their_patches = (cpu[tool][rank][GLOBAL_PATCHES] for tool in ("distlog", "traceml"))
        yield Figure("    leaving out the global patches", (ours - own_patches) / (theirs - their_patches))


def log_and_step(steps):
    for rank, seconds in enumerate(launch("recipe", steps)):
        usual, ours = (1e6 * statistics.median(seconds[side]) for side in ("recipe", "distlog"))
        what = f"log + step on rank {rank}: the usual recipe over distlog"
        detail = f"{usual:,.0f} us against {ours:,.0f}"
        yield Figure(what, usual / ours, at_least=None if rank else 20, detail=detail)


def share(what, seconds):
    return Figure(what, 100 * seconds / STEP_SECONDS, "%", detail=f"{1e6 * seconds:,.0f} us a step")


def launch(side, steps):
    """What each rank of benchmarks/job_rank.py measured."""
    with tempfile.TemporaryDirectory() as folder:
        place = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
        script = ROOT / "benchmarks/job_rank.py"
        if side == "traceml":
            aggregator = ["--aggregator-bind-host=127.0.0.1", f"--aggregator-port={free_port()}"]
            traceml = Path(sys.executable).with_name("traceml")
            command = [traceml, "run", "--mode=summary", *place, *aggregator, script, "--args"]
        else:
            command = [sys.executable, "-m", "torch.distributed.run", *place, script]
        env = {**os.environ, "PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        job = subprocess.run(
            [*command, side, str(steps), folder], cwd=folder, env=env, capture_output=True, text=True
        )
        if job.returncode:
            sys.exit(job.stdout + job.stderr)
        return [json.loads(Path(folder, f"{rank}.json").read_text()) for rank in range(2)]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
