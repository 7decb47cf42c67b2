"""A run folder that a release wrote still reads whole, and works with every command.

In the first attempt rank 1 is slow, hangs at step 37, recovers, and raises after step 39. The second attempt
resumes at step 38 with losses that are higher by 100, and both ranks end without closing after step 43.
"""

import json
import math

import pytest

import distlog
from tests.compatibility.released import INTERFACE, SAMPLES, command, missing

STEPS = range(44)
FINDINGS = [
    ("nonfinite", (1,), 1),
    ("straggler", (1,), 1),
    ("hang", (1,), 37),
    ("recovered", (), 37),
    ("lost_rank", (1,), 40),
    ("lost_rank", (1,), 44),
]
# Where rank 1 stood during the hang, and the line that called it.
HANG_LINE, HANG_CALLER = "job.py:46", "job.py:59"


def points(run, tag):
    return [(step, value) for step, value, _ in run.scalar(tag)]


def test_values(sample_run):
    run = distlog.read(sample_run)
    assert run.config == {"lr": 0.1, "model.width": 2, "hf_token": "***"}
    assert points(run, "loss") == [(step, step + 3 + (100 if step >= 38 else 0)) for step in STEPS]
    assert points(run, "overflow") == [(1, math.inf)]
    for tag, value in {"tokens": 32, "flops": 2 * 10**21, "min": 0.5, "max": 1.5, "last": 0.5}.items():
        assert points(run, tag) == [(step, value) for step in STEPS]
    assert missing(["loss", "throughput/tokens_per_s", "throughput/mfu"], run.tags) == []
    assert run.ranks_at(5) == run.ranks_at(43) == [0, 1]


def test_timings_and_samples(sample_run):
    run = distlog.read(sample_run)
    timings = run.timings
    assert (list(timings.steps), list(timings.ranks)) == (list(STEPS), [0, 1])
    assert list(timings.phases) == ["data", "forward", "backward", "optimizer", "wait", "other", "augment"]
    assert timings.phase("data")[10].tolist() == pytest.approx([0, 0.1], abs=0.01)
    assert timings.phase("data")[37, 1] > 2.5
    assert {sample.rank for sample in run.samples} == {0, 1}
    assert all(sample.values["memory_bytes"] > 1e6 for sample in run.samples)


def test_findings(sample_run):
    findings = distlog.read(sample_run).findings
    assert [(one.kind, one.ranks, one.step) for one in findings] == FINDINGS
    *_, hang, _, raised, died = findings
    assert (hang.phase, raised.evidence["cause"], died.evidence["cause"]) == ("data", "raised", "died")
    assert raised.evidence["traceback"][-1] == "LookupError: sample 7 has no label"


def test_analyze(sample_run):
    result = json.loads(command("analyze", sample_run, "--json"))
    found = [(one["kind"], tuple(one["ranks"]), one["step"]) for one in result["findings"]]
    assert missing(FINDINGS, found) == []
    assert result["slowdown"] > 1.5
    evidence = {one["kind"]: one["evidence"] for one in result["findings"]}
    assert missing(INTERFACE["evidence"]["from_the_sample"]["straggler"], evidence["straggler"]) == []
    assert HANG_LINE in command("analyze", sample_run)


def test_the_report_shows_the_line_of_the_hang(sample_run):
    command("report", sample_run)
    page = (sample_run / "report.html").read_text(encoding="utf-8")
    shown = [HANG_LINE, HANG_CALLER, "sample 7 has no label", "llo from rank 1", "node-1"]
    assert [text for text in shown if text not in page] == []


def test_top(sample_run, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.setenv("LINES", "50")
    screen = command("top", sample_run, "--once")
    assert [text for text in ("node-0", "node-1", "lost_rank", "146") if text not in screen] == []


def test_the_run_can_be_resumed(sample_run):
    with distlog.init(sample_run, start_step=42) as run:
        run.log({"loss": 0.5})
        run.step()
    run = distlog.read(sample_run)
    assert points(run, "loss")[-3:] == [(40, 143), (41, 144), (42, 0.5)]
    assert [(one.kind, one.ranks, one.step) for one in run.findings] == FINDINGS


def test_a_thinned_run():
    """It has the `stretches` and excerpts that only a long job writes."""
    run = distlog.read(SAMPLES / "thinned-run")
    assert points(run, "loss") == [(1, 1.25), (3, 3.25), (5, 5.25), (7, 107.25)]
    assert points(run, "given") == [(1, 7), (7, 0.5)]
    assert list(run.timings.steps) == [1, 3, 4, 5, 6, 7]
    assert [one.values["cpu_percent"] for one in run.samples if one.rank == 1] == [11, 41, 71]
    assert json.loads(command("analyze", SAMPLES / "thinned-run", "--json"))["thinned_before"] == 4
