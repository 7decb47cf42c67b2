"""Real jobs that have run long enough to be sampled less, and to report less often."""

import time

import pytest
import torch
import torch.distributed as dist

import distlog
from distlog.collector import collector
from distlog.profiling import sampler
from distlog.profiling.system import SystemSampler
from distlog.schema.entries import Sample
from distlog.worker import reporter
from distlog.worker.local_channel import LocalChannel
from tests.processes import override, run_ranks
from tests.runs import eventually, points, stored


def slow_call():
    time.sleep(0.07)


def slow_down_once_sparse(rank, folder):
    override(collector, "_RELAX_AFTER_SECONDS", 0)
    override(reporter, "RELAXED_TICK_SECONDS", reporter.TICK_SECONDS)
    with distlog.init(folder) as run:
        own_sampler = run._recorder()._sampler

        def step(*, is_slow=False):
            """Return whether rank 1 samples sparsely."""
            with run.phase("forward"):
                time.sleep(0.01)
                if is_slow:
                    slow_call()
            dist.broadcast(is_sparse := torch.tensor(int(own_sampler._is_sparse)), 1)
            dist.barrier()
            run.step()
            return is_sparse.item()

        while not step() or run.current_step < 24:
            pass
        onset = run.current_step
        while step(is_slow=rank == 1):
            pass
        for _ in range(8):
            step(is_slow=rank == 1)
        return onset


@pytest.mark.slow
@pytest.mark.alone
def test_a_late_fault_makes_its_rank_sample_densely_and_gets_its_phase_and_its_line(tmp_path):
    onset, _ = run_ranks(2, slow_down_once_sparse, tmp_path)

    (finding,) = [finding for finding in distlog.read(tmp_path).findings if finding.kind == "straggler"]
    line = f"test_steady_jobs.py:{slow_call.__code__.co_firstlineno + 1} in slow_call"
    assert (finding.ranks, finding.phase, finding.evidence["line"]) == ((1,), "forward", line)
    assert finding.step == pytest.approx(onset, abs=4)


def test_a_rank_that_is_no_suspect_reads_its_system_metrics_once_for_each_sample(tmp_path, monkeypatch):
    readings = []

    def sample(_self, *, find_workers):
        readings.append({"cpu_percent": 1.0})
        return readings[-1]

    monkeypatch.setattr(LocalChannel, "may_sample_sparsely", True)
    monkeypatch.setattr(sampler, "_READING_SECONDS", 0.05)
    monkeypatch.setattr(SystemSampler, "sample", sample)
    with distlog.init(tmp_path) as run:
        eventually(lambda: run._recorder()._sampler._is_sparse)
        began, earlier = time.time(), len(readings)
        eventually(lambda: len(readings) >= earlier + 2 and stored(tmp_path, Sample))
        assert len(readings) - earlier <= (time.time() - began) / 0.25 + 2


def test_a_new_suspect_reads_its_system_metrics_at_once(tmp_path, monkeypatch):
    readings = []
    monkeypatch.setattr(LocalChannel, "may_sample_sparsely", True)
    monkeypatch.setattr(sampler, "_READING_SECONDS", 1e9)
    monkeypatch.setattr(SystemSampler, "sample", lambda *_, **__: readings.append(1) or {"cpu_percent": 1.0})
    with distlog.init(tmp_path) as run:
        eventually(lambda: run._recorder()._sampler._is_sparse)
        assert not readings
        monkeypatch.setattr(LocalChannel, "may_sample_sparsely", False)
        eventually(lambda: readings)


def test_a_rank_that_may_skip_ticks_sends_all_its_steps_in_half_as_many_reports(tmp_path, monkeypatch):
    reports, post = [], LocalChannel.post
    monkeypatch.setattr(reporter, "TICK_SECONDS", 1 / 32)
    monkeypatch.setattr(reporter, "RELAXED_TICK_SECONDS", 1 / 16)
    monkeypatch.setattr(LocalChannel, "may_skip_tick", True)
    monkeypatch.setattr(
        LocalChannel, "post", lambda self, report: reports.append(report) or post(self, report)
    )
    began = time.time()
    with distlog.init(tmp_path) as run:
        eventually(lambda: run.log({"x": 1}) or run.step() or len(reports) >= 12)
        assert (
            len([report for report in reports if not report.status.stall]) <= (time.time() - began) * 16 + 3
        )
    assert len(points(tmp_path)["x"]) == run.current_step
