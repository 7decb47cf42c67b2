"""Every view gives the same account and the same verdict."""

import json
import re
import time

import pytest

from distlog.record.history import History
from distlog.report.analysis import analyze_run
from distlog.schema.entries import Finding, RankStatus
from tests.cli.records import command
from tests.report.html.test_page import report, titles
from tests.report.planted_jobs import STEP, every, torchrun_restart, write_attempt

RAISED = Finding("lost_rank", (1,), "data", 100, 1.0, "rank 1 raised.", {"cause": "raised"})


def words(*arguments):
    return " ".join(command(*arguments).stdout.split())


@pytest.mark.parametrize(
    ("options", "status", "title"),
    [
        ({}, "healthy", "The job is healthy"),
        ({"startup": 50}, "healthy", "The job is healthy"),
        ({"startup": 97.5}, "wasteful", "The job lost 98% of its time"),
        (
            {"tail": 2.5, "heartbeat": {"open_step": {"checkpoint": 2.5}}},
            "wasteful",
            "The job lost 50% of its time",
        ),
        ({"ended": False}, "stopped", "The job stopped without closing its run"),
        ({"heartbeat": {"interrupted": True}}, "failed", "The job was interrupted"),
        ({"entries": [RAISED]}, "failed", "The job ended after a failure"),
        (torchrun_restart(1), "unknown", "Part of the job is not known"),
    ],
)
def test_a_job_is_healthy_only_if_it_ended_well_and_lost_little(tmp_path, options, status, title):
    write_attempt(tmp_path, range(100), **options)
    assert analyze_run(History(tmp_path)).verdict[:2] == (status, title)
    assert words("analyze", tmp_path).startswith(title)
    assert ("is healthy" in words("top", tmp_path)) == (status == "healthy")


@pytest.mark.parametrize(("startup", "status"), [(1, "findings"), (97.5, "wasteful")])
def test_a_spike_costs_no_time_and_does_not_hide_lost_time(tmp_path, startup, status):
    spike = Finding("spike", (), None, 50, 0.0, "loss jumped.", {"key": "loss", "scope": "all"})
    write_attempt(tmp_path, range(100), startup=startup, entries=[spike])
    assert analyze_run(History(tmp_path)).verdict.status == status
    assert "spike: loss jumped." in words("analyze", tmp_path, "--max-cost", "0")
    assert "The loss or the gradient norm jumped" in titles(tmp_path)


def test_a_running_job_is_healthy_so_far_unless_it_has_stalled(tmp_path):
    for name, tail in ("running", 0), ("stalled", 30):
        write_attempt(tmp_path / name, range(100), at=time.time() + 60 - tail, tail=tail, ended=False)
    assert words("analyze", tmp_path / "running").startswith("The job is healthy so far")
    assert words("analyze", tmp_path / "stalled").startswith("No step has finished for 30 s")


@pytest.mark.parametrize(("tail", "is_stalled"), [(15, False), (60, True)])
def test_top_and_the_verdict_agree_on_a_stall_if_steps_are_long(tmp_path, tail, is_stalled):
    write_attempt(tmp_path, range(5), at=time.time(), before=every(1, "data", 20), tail=tail, ended=False)
    for view in "analyze", "top":
        assert ("No step has finished" in words(view, tmp_path)) == is_stalled


@pytest.mark.parametrize(("tail", "is_stalled"), [(30, False), (200, True)])
def test_a_resumed_job_is_not_stalled_during_its_first_long_step(tmp_path, tail, is_stalled):
    ended = write_attempt(tmp_path, range(20), at=time.time() - 1200, before=every(1, "forward", 60))
    write_attempt(tmp_path, range(20, 20), at=ended + 5, tail=tail, ended=False)
    assert analyze_run(History(tmp_path)).verdict.title.startswith("No step has finished") == is_stalled


def test_a_killed_job_says_so_before_its_findings_and_where_each_rank_was(tmp_path):
    statuses = [RankStatus([1], "halted", 100, "data", "data.py:41 in load")]
    slow = every(1, "data", 0.03, rank=2)
    write_attempt(tmp_path, range(100), ranks=3, before=slow, heartbeat={"statuses": statuses}, ended=False)
    text = words("analyze", tmp_path)
    assert "Rank 0 was killed" in text
    assert "Rank 1 was last seen at data.py:41 in load, in the data phase, in step 100." in text
    assert "Ranks 0, 2 last finished step 99." in text
    assert titles(tmp_path) == ["The job stopped without closing its run", "Rank 2 is slow in data"]


def test_every_view_charges_a_rank_0_checkpoint_once_and_in_full(tmp_path):
    write_attempt(tmp_path, range(300), after=every(50, "checkpoint", 2, rank=0))
    text, (markup, _) = words("analyze", tmp_path), report(tmp_path)
    assert "checkpoint 12 s (61.5%)" in text
    assert " 0% of the time was lost to uneven work" in text
    assert "stall: rank 0 pauses for 2 s in the checkpoint phase" in text
    assert "(lost: checkpoint 62%)" in words("top", tmp_path)
    assert titles(tmp_path) == ["Rank 0 is stalling the job in checkpoint"]
    assert "<dt>steps between pauses</dt><dd>50</dd>" in markup


def test_every_view_of_a_resumed_job_has_its_step_time_and_its_losses(tmp_path):
    killed = write_attempt(tmp_path, range(95), startup=7, ended=False)
    write_attempt(tmp_path, range(50, 200), at=killed + 10, startup=7)
    wall = 24 + 245 * STEP

    found = json.loads(command("analyze", tmp_path, "--json").stdout)
    assert found["findings"] == []
    assert list(found["goodput"]) == ["wall_seconds", "productive_seconds", "lost_seconds"]
    lost = {cause: seconds for cause, seconds in found["goodput"]["lost_seconds"].items() if seconds > 0.01}
    assert lost == pytest.approx({"startup": 14, "downtime": 10, "redone": 45 * STEP}, abs=0.01)
    assert (
        json.loads(command("compare", tmp_path, tmp_path, "--json").stdout)["a"]["goodput"]
        == found["goodput"]
    )

    text, screen, comparison = (
        words("analyze", tmp_path),
        words("top", tmp_path),
        words("compare", tmp_path, tmp_path),
    )
    assert text.startswith("The job lost 83% of its time")
    assert f"startup 14 s ({14 / wall:.1%})" in text
    assert "2 attempts, with 45 redone steps" in text
    assert re.search(r"rank step forward wait host 0 25 ", text)
    assert "25 ms/step" in screen
    assert "goodput 17% of 30.1 s (lost: startup 46%, downtime 33%, redone 4%)" in screen
    assert "25 ms per step" in comparison
    assert "lost: downtime 10 s 33.2% 10 s 33.2%" in comparison
    markup, data = report(tmp_path)
    assert "<strong>25 ms</strong> per step" in markup
    assert "<strong>17%</strong> goodput in 30.1 s" in markup
    assert max(data["timeline"]["longest"][1:]) < 2 * STEP
