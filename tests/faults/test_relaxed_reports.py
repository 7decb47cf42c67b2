"""Jobs that have run long enough for their ranks to report only once a second."""

import math
import os
import signal
import time
from itertools import pairwise

import pytest
import torch
import torch.distributed as dist

import distlog
from distlog.collector import collector
from distlog.collector.failures import _sort_ranks
from distlog.collector.steps import UnrecordedSteps
from distlog.schema.entries import Step
from distlog.schema.messages import EXTRA_REPORT_SECONDS, RankReport, TrainingStatus
from distlog.schema.totals import Totals
from distlog.worker.reporter import Reporter
from tests.collector.test_failures import TICK, Job
from tests.processes import override, run_ranks
from tests.runs import event_points, points


def test_a_step_that_lacks_ranks_is_recorded_by_its_age_if_its_report_was_held_back(monkeypatch):
    monkeypatch.setattr("distlog.collector.steps.RECORD_WAIT_SECONDS", math.inf)
    steps = UnrecordedSteps(2)
    for step, wall_time in enumerate([100.0, 101.0]):
        steps.add(Step(step, wall_time, [1], Totals.from_dict({})))
    assert [step.step for step in steps.release(0, ended_by=100.5)] == [0]
    assert steps.oldest_wall_time == 101
    assert [step.step for step in steps.release(2)] == [1]
    assert steps.oldest_wall_time == math.inf


def test_a_steps_age_counts_from_its_arrival_on_and_allows_for_a_clock_that_is_ahead(monkeypatch):
    monkeypatch.setattr("distlog.collector.steps.RECORD_WAIT_SECONDS", math.inf)
    steps = UnrecordedSteps(2)
    steps.add(Step(0, 101.5, [1], Totals.from_dict({})), clock_lead=1.5)
    assert steps.oldest_wall_time == 100
    assert [step.step for step in steps.release(0, ended_by=100.5)] == [0]


def relaxed_job(monkeypatch):
    job = Job(monkeypatch)
    job.train(1, 1)
    job.rank_table.extra_report_seconds = EXTRA_REPORT_SECONDS
    return job


def test_a_rank_is_silent_only_once_its_next_report_is_overdue_by_the_timeout(monkeypatch):
    usual = Job(monkeypatch)
    usual.train(1, 1)
    seconds = usual.seconds_until("lost_rank", ranks=[0])
    assert relaxed_job(monkeypatch).seconds_until("lost_rank", ranks=[0]) == seconds + EXTRA_REPORT_SECONDS


@pytest.mark.parametrize(("age", "is_current"), [(1.5, True), (2, False)])
def test_a_running_ranks_status_stays_current_for_longer_than_a_report_takes(monkeypatch, age, is_current):
    job = relaxed_job(monkeypatch)
    job.rank_table.record_report(1, RankReport(job.step, TrainingStatus(job.step, "forward", 9)))
    for _ in range(round(age / TICK)):
        job.tick(ranks=[0])
    assert (1 in _sort_ranks(job.rank_table).reporting) == is_current


def train_until_relaxed(run):
    """Return the time at which each step ended, once both ranks have skipped a tick."""
    reports, post, ended = [], Reporter._post, []
    override(Reporter, "_post", lambda *arguments: (reports.append(time.time()), post(*arguments)))
    while True:
        time.sleep(0.01)
        has_skipped = any(later - earlier > 0.9 for earlier, later in pairwise(reports))
        dist.all_reduce(relaxed_ranks := torch.tensor(int(has_skipped)))
        run.log({"x": 1}, reduce="sum")
        run.step()
        ended.append(time.time())
        if relaxed_ranks == 2:
            return ended


def run_ahead_of_a_rank_and_die(rank, folder):
    override(collector, "_RELAX_AFTER_SECONDS", 0)
    run = distlog.init(folder)
    ended = train_until_relaxed(run)
    # From here on, no step is complete. The kill comes just before a report of rank 0's.
    dist.broadcast_object_list(shared := [math.floor(time.time()) + 3.2])
    (killed_at,) = shared
    while time.time() < killed_at:
        time.sleep(0.01)
        if rank == 1:
            run.log({"x": 1}, reduce="sum")
            run.step()
            ended.append(time.time())
        else:
            run.log({"other": 1})
    if rank == 0:
        os.kill(os.getpid(), signal.SIGKILL)
    return sum(moment < killed_at - 2 for moment in ended)


@pytest.mark.slow
@pytest.mark.alone
def test_a_kill_loses_no_step_that_is_2_seconds_old_even_if_a_rank_has_not_reached_it(tmp_path):
    _, promised = run_ranks(2, run_ahead_of_a_rank_and_die, tmp_path)
    assert [step for step, _ in points(tmp_path)["x"][:promised]] == list(range(promised))
    assert event_points(tmp_path)["x"][0] == (0, 2)


def hang_on_rank_1(rank, folder):
    override(collector, "_RELAX_AFTER_SECONDS", 0)
    with distlog.init(folder, hang_after=2.5) as run:
        train_until_relaxed(run)
        if rank == 1:
            time.sleep(2.5 + 2)
        dist.barrier()


@pytest.mark.slow
@pytest.mark.alone
def test_a_hang_is_reported_within_2_seconds_of_its_timeout(tmp_path):
    run_ranks(2, hang_on_rank_1, tmp_path)
    assert [finding.ranks for finding in distlog.read(tmp_path).findings if finding.kind == "hang"] == [(1,)]


def close_early_on_rank_0(rank, folder):
    override(collector, "_RELAX_AFTER_SECONDS", 0)
    run = distlog.init(folder)
    train_until_relaxed(run)
    for _ in range(150 * rank):
        time.sleep(0.02)
        run.log({"late": 1})
        run.step()
    run.close(timeout=5 if rank else 0.9)


@pytest.mark.slow
@pytest.mark.alone
def test_a_close_with_a_short_timeout_waits_for_a_rank_that_is_still_training(tmp_path):
    run_ranks(2, close_early_on_rank_0, tmp_path)
    assert len(points(tmp_path)["late"]) == 150
