"""The account of simulated jobs whose losses are known."""

import shutil
import time
from pathlib import Path

import numpy as np
import pytest

from distlog.collector import account
from distlog.collector.account import goodput_of
from distlog.diagnosis import goodput
from distlog.record.history import History
from distlog.report.analysis import analyze_run
from distlog.schema.entries import Finding, Line, Pipeline, RankInfo, RankStatus, Suspension
from distlog.schema.timings import Timings
from tests.record.synthetic import lower_record_limits, write_run
from tests.report.incomplete_runs import write_folded_run
from tests.report.planted_jobs import STEP, T0, every, together, torchrun_restart, write_attempt


def check(folder, productive, tolerance=0.01, **lost):
    """Compare the account with the truth, in seconds. Any other loss must be zero."""
    found = goodput_of(History(folder))
    expected = dict.fromkeys(goodput.CAUSES, 0) | lost | {"productive": productive}
    assert found.lost_seconds | {"productive": found.productive_seconds} == pytest.approx(
        expected, abs=tolerance
    )
    assert found.wall_seconds == found.productive_seconds + sum(found.lost_seconds.values())
    assert found.wall_seconds == pytest.approx(productive + sum(lost.values()), abs=0.001)
    return found


def hang(step, seconds, phase="data"):
    return Finding("hang", (1,), phase, step, 1.0, "rank 1 hangs.", {"seconds": seconds})


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize(
    ("addition", "lost"),
    [
        (every(50, "checkpoint", 2, rank=0), {"checkpoint": 8}),
        (every(50, "save_model", 2), {"checkpoint": 8}),
        (every(40, "eval", 1, rank=0), {"evaluation": 5}),
        (every(100, "compilation", 3), {"startup": 6}),
        (every(1, "data", 0.01), {"data": 1.99, "startup": 0.01}),
        (every(1, "data", 0.01, rank=1), {"straggler": 1.99, "startup": 0.01}),
        (every(50, "other", 1, rank=2), {"straggler": 4}),
        (every(50, "other", 1), {"other": 4}),
        (lambda step, rank: {"forward": 0.01 * (rank == step % 3)}, {"straggler": 1.99, "startup": 0.01}),
        (
            together(every(50, "checkpoint", 2, rank=0), every(50, "eval", 3, rank=1)),
            {"checkpoint": 8, "evaluation": 4},
        ),
    ],
)
def test_each_loss_counts_once_whether_the_others_wait_in_that_step_or_the_next(
    tmp_path, when, addition, lost
):
    write_attempt(tmp_path, range(200), ranks=3, **{when: addition})
    check(tmp_path, 200 * STEP, tolerance=0.06, **lost)


def test_loaders_that_stall_in_different_steps_count_as_data(tmp_path):
    write_attempt(tmp_path, range(201), before=lambda step, rank: {"data": 0.02 * (step % 2 == rank)})
    check(tmp_path, 201 * STEP, tolerance=0.05, data=4, startup=0.02)


def test_delays_that_overlap_across_steps_are_not_added_up(tmp_path):
    """Rank 1 is slow while rank 0 is still saving, so only the checkpoint costs time."""
    slow = lambda step, rank: {"other": 1.0} if (step, rank) == (50, 1) else {}  # noqa: E731
    write_attempt(tmp_path, range(99), after=every(50, "checkpoint", 2, rank=0), before=slow)
    check(tmp_path, 99 * STEP, checkpoint=2)


def test_a_resume_has_its_startup_downtime_and_redone_steps_apart(tmp_path):
    saves = every(50, "checkpoint", 1, rank=0)
    killed = write_attempt(tmp_path, range(95), startup=4, after=saves, ended=False)
    write_attempt(tmp_path, range(50, 120), at=killed + 30, startup=7, after=saves)
    found = check(tmp_path, 120 * STEP, 0.02, startup=11, downtime=30, redone=45 * STEP, checkpoint=2)
    assert (found.attempts, found.redone_steps, found.first_startup_seconds) == (
        2,
        45,
        pytest.approx(4, abs=0.01),
    )


def test_a_hang_counts_whether_it_ends_or_the_job_does(tmp_path):
    stuck = lambda step, rank: {"data": 70.0} if (step, rank) == (20, 1) else {}  # noqa: E731
    recovery = Finding("recovered", (), None, 20, 0.0, "the job runs again.", {"seconds": 70.5})
    entries = [hang(20, 60), recovery, hang(100, 60)]
    write_attempt(tmp_path, range(100), before=stuck, entries=entries, tail=90, ended=False)
    check(tmp_path, 100 * STEP, 0.02, hang=160)


def test_a_suspension_during_loading_is_not_a_wait_for_data(tmp_path):
    loading = lambda step, rank: {"data": 22.01 if step == 60 else 0.01}  # noqa: E731
    write_attempt(tmp_path, range(100), before=loading, entries=[Suspension(60, 60, 22.3)])
    check(tmp_path, 100 * STEP, 0.05, data=1, other=22)
    assert analyze_run(History(tmp_path)).timings.phase("data").mean() == pytest.approx(0.01)


def test_a_hang_of_a_frozen_rank_0_lasts_beyond_its_last_heartbeat(tmp_path):
    entries = [hang(100, 60), Line(T0 + 100 * STEP + 61, "ending the job")]
    write_attempt(tmp_path, range(100), entries=entries, ended=False)
    check(tmp_path, 100 * STEP, hang=61)


DIED = Finding("lost_rank", (1,), "data", 100, 1.0, "rank 1 died.", {"cause": "died"})


@pytest.mark.parametrize(
    ("ending", "lost"),
    [
        ({}, {"other": 9}),
        (
            {"heartbeat": {"open_step": {"checkpoint": 5, "validation": 3}}},
            {"checkpoint": 5, "evaluation": 3, "other": 1},
        ),
        (
            {"ended": False, "heartbeat": {"statuses": [RankStatus([0], "halted", 100, "checkpoint")]}},
            {"checkpoint": 9},
        ),
        ({"ended": False, "heartbeat": {"suspected_hang": hang(100, 8)}}, {"hang": 9}),
        ({"ended": False, "entries": [DIED]}, {"downtime": 9}),
    ],
)
def test_the_time_after_the_last_step_goes_to_what_the_job_was_doing(tmp_path, ending, lost):
    write_attempt(tmp_path, range(100), tail=9, **ending)
    check(tmp_path, 100 * STEP, **lost)


def test_a_running_job_is_not_charged_for_steps_that_are_yet_to_be_recorded(tmp_path):
    write_attempt(tmp_path, range(100), at=time.time(), tail=1, ended=False)
    check(tmp_path, 100 * STEP)


def test_attempts_without_a_step_are_startup_until_they_hang(tmp_path):
    end = write_attempt(tmp_path, range(0), startup=6, ended=False)
    write_attempt(tmp_path, range(0), at=end + 2, startup=6, tail=17, entries=[hang(0, 15)], ended=False)
    check(tmp_path, 0, startup=9, downtime=2, hang=20)


def test_another_hosts_clock_changes_nothing(tmp_path):
    write_attempt(tmp_path, range(100), startup=4, skew=30, tail=50, entries=[hang(100, 15)], ended=False)
    check(tmp_path, 100 * STEP, startup=4, hang=50)


def test_a_resume_on_a_host_whose_clock_is_behind_has_no_negative_downtime(tmp_path):
    write_attempt(tmp_path, range(100), ended=False)
    write_attempt(tmp_path, range(100, 200), at=T0 - 100)
    check(tmp_path, 200 * STEP)


def test_downsampling_changes_no_part_by_as_much_as_two_points(tmp_path, monkeypatch):
    rotating = lambda step, rank: {"forward": 0.01 * (rank == step % 8), "data": 0.004}  # noqa: E731
    stuck = lambda step, rank: {"other": 20.0} if (step, rank) == (333, 1) else {}  # noqa: E731
    recovery = Finding("recovered", (), None, 333, 0.0, "the job runs again.", {"seconds": 20.0})

    def write(folder):
        options = {
            "before": together(rotating, stuck),
            "after": every(100, "checkpoint", 1, rank=0),
            "startup": 20,
            "ranks": 8,
        }
        end = write_attempt(folder, range(1000), entries=[hang(333, 15), recovery], ended=False, **options)
        write_attempt(folder, range(700, 1500), at=end + 5, **options)
        return History(folder)

    exact = goodput_of(write(tmp_path / "full"))
    lower_record_limits(monkeypatch, journal=20_000, full=20_000)
    history = write(tmp_path / "downsampled")
    found = goodput_of(history)
    assert history.downsampled_before > 1000
    assert found.wall_seconds == pytest.approx(exact.wall_seconds)
    assert found.lost_seconds == pytest.approx(exact.lost_seconds, abs=exact.wall_seconds / 50)
    assert min(exact.lost_seconds[cause] for cause in ("straggler", "hang", "redone", "checkpoint")) > 10


@pytest.mark.parametrize("folding_ranks", [(0, 1), (1,)])
def test_folded_steps_count_as_the_timed_ones_do(tmp_path, folding_ranks):
    found = goodput_of(History(write_folded_run(tmp_path, folding_ranks)))
    assert found.wall_seconds == pytest.approx(3.6)
    assert found.productive_seconds == pytest.approx(3.6, abs=0.15)


def test_a_gpus_idle_time_is_not_counted_twice(tmp_path):
    found = goodput_of(History(write_run(tmp_path, straggler=(1, 100), gpu_ranks=range(4))))
    assert found.lost_seconds["straggler"] == pytest.approx(100 * 0.03, abs=0.2)
    assert found.lost_seconds["data"] == pytest.approx(200 * 0.004, abs=0.1)


@pytest.mark.parametrize(
    "sample", sorted(Path(__file__).parents[1].glob("record/samples/*")), ids=lambda p: p.name
)
def test_runs_of_earlier_formats_have_an_account(sample):
    found = goodput_of(History(sample))
    assert found.wall_seconds > 0
    assert min(found.productive_seconds, *found.lost_seconds.values()) >= 0


def pipeline_step(*forward_by_stage):
    """Split one step of a GPipe schedule with four micro-batches."""
    ranks, forward = tuple(range(len(forward_by_stage))), np.array(forward_by_stage)
    wall = forward.sum() / 4 + 3 * forward.max() / 4
    info = {
        rank: RankInfo(rank, "", 0, "", str(rank), pipeline=Pipeline(ranks, 4, "ScheduleGPipe"))
        for rank in ranks
    }
    seconds = np.array([[forward, 0 * forward, wall - forward]]).transpose(0, 2, 1)
    (parts,) = goodput.split_steps(Timings((1,), ranks, ("forward", "backward", "wait"), seconds, info))
    return {name: round(part, 6) for name, part in zip(goodput.PARTS, parts, strict=True) if part > 1e-9}


def test_a_pipelines_bubble_is_productive_and_its_uneven_stages_are_not():
    assert pipeline_step(0.4, 0.4) == {"productive": 0.5}
    assert pipeline_step(0.2, 0.6) == {"productive": 0.5, "straggler": 0.15}


def test_uneven_batches_cost_what_an_even_split_of_their_tokens_would_save():
    tokens = np.tile([[100.0, 300.0], [300.0, 100.0]], (10, 1))
    seconds = np.stack([tokens / 1000, 0.3 - tokens / 1000], axis=2)
    parts = goodput.split_steps(
        Timings(tuple(range(20)), (0, 1), ("forward", "wait"), seconds, {}, {"tokens": tokens})
    )
    assert parts.mean(axis=0)[[goodput.PRODUCTIVE, goodput.STRAGGLER]] == pytest.approx([0.2, 0.1])


def test_a_refresh_divides_no_step_again(tmp_path, monkeypatch):
    lower_record_limits(monkeypatch, journal=8000, full=10**6)
    write_attempt(tmp_path, range(1020), ended=False)
    history = History(tmp_path)
    first = goodput_of(history)
    history.refresh()
    monkeypatch.setattr(account.goodput, "split_steps", None)
    assert goodput_of(history) == first


def write_restarted_job(tmp_path, first=None, second=None, **options):
    """Hang after step 69, with a checkpoint in step 49, and restart without telling distlog the step."""
    first, second = (
        first or torchrun_restart(0, agent_started=T0 - 2),
        second or torchrun_restart(1, agent_started=T0 - 2),
    )
    saves, entries = every(50, "checkpoint", 1, rank=0), [hang(70, 10)]
    end = write_attempt(
        tmp_path / "run", range(70), startup=4, after=saves, entries=entries, tail=10, ended=False, **first
    )
    write_attempt(tmp_path / "run-2", range(30), at=end + 3, startup=4, **second, **options)


@pytest.mark.parametrize("name", ["run", "run-2"])
def test_any_folder_of_a_restarted_job_gives_the_whole_account(tmp_path, name):
    write_restarted_job(tmp_path)
    lost = {"startup": 10, "checkpoint": 1, "hang": 10, "downtime": 3, "redone": 21 * STEP}
    found = check(tmp_path / name, 79 * STEP, 0.02, **lost)
    assert [Path(folder).name for folder in found.folders] == ["run", "run-2"]
    assert found.missing_attempts == 0


def test_an_attempt_that_fails_in_its_startup_makes_no_step_redone(tmp_path):
    restarts = [torchrun_restart(count, agent_started=T0 - 2) for count in range(3)]
    end = write_attempt(tmp_path / "run", range(50), ended=False, **restarts[0])
    end = write_attempt(tmp_path / "run-2", range(0), at=end + 1, startup=2, **restarts[1])
    write_attempt(tmp_path / "run", range(40, 70), at=end + 1, **restarts[2])
    found = goodput_of(History(tmp_path / "run"))
    assert (found.attempts, found.redone_steps) == (3, 10)


def test_a_phase_counts_as_a_loss_by_its_whole_name():
    names = (
        "load_checkpoint",
        "checkpoint_write",
        "run_eval",
        "validation_step",
        "load",
        "gradient_checkpointing",
    )
    losses = [goodput.STARTUP, goodput.CHECKPOINT, goodput.EVALUATION, goodput.EVALUATION, None, None]
    assert [*map(goodput.named_loss, names)] == losses


def test_a_restart_that_runs_all_the_steps_has_redone_all_the_earlier_ones(tmp_path):
    write_restarted_job(tmp_path, total_steps=30)
    assert goodput_of(History(tmp_path / "run")).redone_steps == 70


def slurm(job, count):
    return {"launch": {"folder": "run"}, "environment": {"SLURM_JOB_ID": job, "SLURM_RESTART_COUNT": count}}


def on_two_nodes(agent, agent_started, run_id="job"):
    return torchrun_restart(0, agent, run_id, agent_started, GROUP_WORLD_SIZE="2")


@pytest.mark.parametrize(
    ("first", "second", "is_linked"),
    [
        pytest.param(slurm("7", "0"), slurm("7", "1"), True, id="requeue"),
        pytest.param(slurm("7", "0"), slurm("7", "0"), False, id="two jobs in one allocation"),
        pytest.param(slurm("7", "0"), slurm("8", "1"), False, id="another job's requeue"),
        pytest.param(
            torchrun_restart(0), torchrun_restart(1, "agent-2"), False, id="another launch's restart"
        ),
        pytest.param(torchrun_restart(0), torchrun_restart(0), False, id="two scripts in one launch"),
        pytest.param(on_two_nodes("a", T0), on_two_nodes("a", T0), True, id="another node failed"),
        pytest.param(on_two_nodes("a", T0), on_two_nodes("b", T0), True, id="rank 0 moved"),
        pytest.param(on_two_nodes("a", T0), on_two_nodes("b", T0 + 19), False, id="the id was reused"),
        pytest.param(on_two_nodes("a", T0, "none"), on_two_nodes("b", T0, "none"), False, id="no id"),
    ],
)
def test_only_a_launchers_restart_is_linked(tmp_path, first, second, is_linked):
    write_restarted_job(tmp_path, first, second)
    assert [goodput_of(History(tmp_path / name)).attempts for name in ("run", "run-2")] == [1 + is_linked] * 2


def test_folders_stay_linked_when_they_are_moved_or_renamed_together_or_copied(tmp_path):
    write_restarted_job(tmp_path)
    expected, moved = goodput_of(History(tmp_path / "run")).lost_seconds, tmp_path / "archive"
    moved.mkdir()
    for suffix in ("", "-2"):
        (tmp_path / f"run{suffix}").rename(moved / f"old{suffix}")
    shutil.copytree(moved / "old", moved / "old-3")
    assert [goodput_of(History(folder)).lost_seconds for folder in (moved / "old", moved / "old-2")] == [
        expected
    ] * 2


@pytest.mark.parametrize(
    "damage", [shutil.rmtree, lambda folder: (folder / "record/000001.bin").write_text("junk")]
)
def test_a_missing_attempt_is_reported_and_its_time_is_not_called_startup(tmp_path, damage):
    write_restarted_job(tmp_path)
    damage(tmp_path / "run")
    assert check(tmp_path / "run-2", 30 * STEP, startup=4).missing_attempts == 1


def test_damaged_data_in_a_linked_folder_does_not_hide_this_one(tmp_path):
    write_restarted_job(tmp_path)
    (tmp_path / "run-2/record/000001.values").unlink()
    check(tmp_path / "run", 70 * STEP, 0.02, startup=6, checkpoint=1, hang=10)
