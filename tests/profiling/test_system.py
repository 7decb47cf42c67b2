import sys
import threading
import time

import psutil

from distlog.profiling.system import SystemSampler
from tests.processes import started

BUSY_WORKER = "import time\nwhile time.process_time() < 0.1: pass\nprint(flush=True)\ninput()"


def test_a_sample_sees_this_process_and_its_workers():
    sampler = SystemSampler()
    before, start = sampler.sample(), time.monotonic()
    with started(sys.executable, "-c", BUSY_WORKER, stdin=-1) as worker:
        worker.stdout.readline()
        sample, elapsed = sampler.sample(), time.monotonic() - start
    assert sample["workers"] == before["workers"] + 1
    assert sample["workers_cpu_percent"] / 100 * elapsed > 0.03
    assert sample["workers_memory_bytes"] > 1e6
    assert sample["memory_bytes"] > 1e7
    assert sample["cpu_percent"] > 0


def test_workers_are_found_under_any_thread_and_at_any_depth():
    sampler, found = SystemSampler(), []
    before = sampler.sample()["workers"]

    def start_a_parent():
        parent = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {BUSY_WORKER!r}])"
        with started(sys.executable, "-c", parent, stdin=-1) as worker:
            worker.stdout.readline()
            found.append(sampler.sample()["workers"])

    thread = threading.Thread(target=start_a_parent)
    thread.start()
    thread.join(60)
    assert found == [before + 2]


def test_what_the_system_hides_is_left_out(monkeypatch):
    def denied():
        raise PermissionError

    sampler = SystemSampler()
    for name in ("disk_io_counters", "net_io_counters", "virtual_memory", "cpu_times", "swap_memory"):
        monkeypatch.setattr(psutil, name, denied)
    assert sampler.sample().keys() - {"cpu_wait_percent"} == {"cpu_percent", "memory_bytes"}
