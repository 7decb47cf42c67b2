"""How much later a straggler is reported because ranks report and sample less often while all is well.

In real jobs of two gloo ranks, whose 20 ms steps sleep, rank 1 becomes slower at one line. The delay is the
time from its first slow step until a sink gets the finding. Jobs at the reduced rates run beside jobs that
keep the rates of a run's first 10 s. The faults begin at evenly spaced moments between two diagnosis passes.
"""

import itertools
import math
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist

import distlog
from benchmarks.harness import Figure
from distlog.collector import collector
from distlog.sinks import Finding
from tests.processes import override, run_ranks

STEP_SECONDS, FAULT_SECONDS = 0.02, (0.003, 0.016)
PASS_SECONDS, MAX_DELAY_SECONDS = 3, 20


class FindingSink:
    def __init__(self):
        self.findings = []  # each with the time of its arrival

    def write(self, entries):
        self.findings += [(time.time(), entry) for entry in entries if isinstance(entry, Finding)]

    def close(self):
        pass


def measure(faults=12):
    onsets = [PASS_SECONDS * (1 + index / faults) for index in range(faults)]
    cases = list(itertools.product(FAULT_SECONDS, (True, False)))
    with ThreadPoolExecutor(len(cases)) as threads:
        results = dict(zip(cases, threads.map(lambda case: run_faults(*case, onsets), cases), strict=True))
    for extra in FAULT_SECONDS:
        what, sides = f"a fault of {1e3 * extra:g} ms", [results[extra, True], results[extra, False]]
        reduced, full = (statistics.mean(delay for delay, _ in side) for side in sides)
        detail = f"{reduced:.1f} s against {full:.1f}"
        yield Figure(f"{what}: added to the mean delay", reduced - full, "s", at_most=1, detail=detail)
        reduced, full = (sum(is_right for _, is_right in side) for side in sides)
        detail = f"of {faults}, against {full} at the full rates"
        yield Figure(f"{what}: found with its rank, phase and line", reduced, "", detail=detail)


def run_faults(extra, is_relaxed, onsets):
    """Return each fault's delay, which is infinite if it was missed, and whether its finding was right."""
    timeout = len(onsets) * (2 * PASS_SECONDS + MAX_DELAY_SECONDS + 10)
    with tempfile.TemporaryDirectory() as folder:
        job = run_rank, folder, extra, is_relaxed, onsets
        return run_ranks(2, *job, env=lambda _: {"DISTLOG_VERBOSITY": "silent"}, timeout=timeout)[0]


def run_rank(rank, folder, extra, is_relaxed, onsets):
    override(collector, "_RELAX_AFTER_SECONDS", 0 if is_relaxed else math.inf)
    return [train_until_found(f"{folder}/{onset}", extra * rank, onset) for onset in onsets]


def train_until_found(folder, extra, onset):
    sink, began, is_done = FindingSink(), math.inf, torch.zeros(1)
    with distlog.init(folder, sinks=[sink]) as run:
        while not is_done:
            with run.phase("forward"):
                time.sleep(STEP_SECONDS)
                if run.current_step >= onset / STEP_SECONDS:
                    began = min(began, time.time())
                    fault(extra)
            is_done[0] = bool(sink.findings) or time.time() > began + MAX_DELAY_SECONDS
            dist.all_reduce(is_done)
            run.step()
    if not sink.findings:
        return math.inf, False
    arrived, finding = sink.findings[0]
    is_right = (finding.kind, finding.ranks, finding.phase) == ("straggler", (1,), "forward")
    return arrived - began, is_right and finding.evidence.get("line", "").endswith(" in fault")


def fault(seconds):
    time.sleep(seconds)
