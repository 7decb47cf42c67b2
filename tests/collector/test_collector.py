"""The collector with made-up reports, as they come from rank 0's reporter and from the links."""

from types import SimpleNamespace

import pytest
from msgspec import structs

from distlog.collector.collector import Collector
from distlog.schema.entries import Finding, Line, Points, Progress, Sample, Scalars, Start, Step
from distlog.schema.messages import ExceptionInfo, RankReport, TrainingStatus
from distlog.schema.totals import results_of
from distlog.schema.values import Total
from distlog.sinks.text import console_line
from distlog.transport.envelopes import Envelope, RankMessage, merge_envelopes
from distlog.transport.tree import Tree
from distlog.utils import codec, threads
from tests.runs import as_totals


class Job:
    def __init__(self, size, **start):
        self.entries = []
        self.collector = Collector(Start(0, "run", size, **start), Tree(size), self)

    def put(self, entries):
        for entry in entries:
            if isinstance(entry, Points):
                self.entries.append(Scalars(entry.step, entry.wall_time, *results_of([entry.totals])))
            else:
                self.entries.append(entry)

    def warn_once(self, text, cause):
        raise AssertionError(text)

    def serve(self, *envelopes):
        return self.collector.serve(1, merge_envelopes(list(envelopes)))

    def all(self, kind):
        self.collector.post(report(0, closing=True))
        self.collector.finish()
        return [entry for entry in self.entries if isinstance(entry, kind)]

    def curve(self, tag):
        scalars = (entry for entry in self.entries if isinstance(entry, Scalars))
        return [(entry.step, entry.values[tag]) for entry in scalars if tag in entry.values]


def report(rank, steps=(), times=lambda step: {}, host_times=None, **fields):
    """It logs 10**rank, so that a sum shows how often each rank was counted."""
    totals = as_totals({"x": Total("sum", 10 ** min(rank, 9), 1, rank)})
    parts = [Step(n, 0, [rank], totals, times=times(n), host_times=host_times or {}) for n in steps]
    next_step = max(steps, default=999) + 1
    return RankReport(next_step, TrainingStatus(next_step, "other", 0), steps=parts, **fields)


def envelope(rank, number, *arguments, **fields):
    own = report(rank, *arguments, **fields)
    encoded = codec.encode(structs.replace(own, steps=[]))
    return Envelope([RankMessage(rank, number, [encoded], own.next_step)], own.steps)


def test_an_envelope_with_a_duplicate_is_refused_and_every_rank_is_counted_once():
    job = Job(4)
    job.collector.post(report(0, [0]))
    first = {rank: envelope(rank, 0, [0], closing=True) for rank in (1, 2, 3)}

    assert job.serve(first[3]).must_resend == []  # a failover, after which its leader resumes
    assert job.serve(*first.values()).must_resend == [1, 2]
    assert job.serve(first[1], first[2]).must_resend == []
    assert job.serve(*first.values()).must_resend == []

    assert [step.ranks for step in job.all(Step)] == [[0, 1, 2, 3]]
    assert job.curve("x") == [(0, 1111)]


def test_speed_eta_and_hang_timeout_leave_out_the_first_step():
    def times(**phases):
        return lambda step: {"other": [600_000_000]} if step == 100 else {k: [v] for k, v in phases.items()}

    job = Job(2, start_step=100, total_steps=200)
    job.serve(envelope(1, 0, range(100, 110), times(data=500_000), closing=True))
    job.collector.post(report(0, range(100, 110), times(data=100_000, wait=400_000)))

    (progress,) = job.all(Progress)
    assert console_line(progress) == "step 110/200 | x 11 | 500 ms/step | data 300 wait 200 | ETA 45 s"
    assert job.collector._hangs._timeout() == 60


@pytest.mark.parametrize(
    ("every", "steps", "medians"), [(1, [0, 1, 2, 3, 4], [2, 3, 4, 5, 6]), (2, [1, 3, 4], [2.5, 5, 6])]
)
def test_phase_curves_cover_the_ranks_that_reported_and_name_the_slowest(every, steps, medians):
    def times(rank):
        return lambda step: {"data": [1000 * (step + 1 + rank)], "wait": [9000 * (2 - rank) + 1]}

    job = Job(3, every=every)
    job.serve(envelope(2, 0, range(5), times(2), closing=True))
    job.serve(envelope(1, 0, [0, 1, 3, 4], times(1), closing=True))
    job.collector.post(report(0, range(5), times(0)))
    job.all(Scalars)

    assert job.curve("time_ms/data/median") == list(zip(steps, medians, strict=True))
    assert job.curve("time_ms/data/max")[-1] == (4, 7)
    assert job.curve("time_ms/forward/max") == []
    assert job.curve("time_ms/slowest_rank") == [(step, 2) for step in steps]
    assert job.curve("host_time_ms/data/max") == []


@pytest.mark.parametrize(("every", "steps"), [(1, [0, 1, 2]), (2, [1, 2])])
def test_host_curves_cover_ranks_with_and_without_a_gpu(every, steps):
    def times(step):
        return {"forward": [9000]}

    job = Job(3, every=every)
    on_gpu = envelope(2, 0, range(3), times, {"forward": [2000], "other": [7000]}, closing=True)
    job.serve(envelope(1, 0, range(3), times, closing=True), on_gpu)
    job.collector.post(report(0, range(3), times, {"forward": [1000], "other": [8000]}))

    assert [step.host_times["forward"] for step in job.all(Step)] == [[1000, 0, 2000]] * 3
    for tag, value in {"forward/min": 1, "forward/median": 2, "forward/max": 9, "step/min": 9}.items():
        assert job.curve(f"host_time_ms/{tag}") == [(step, value) for step in steps]
    assert job.curve("time_ms/forward/min") == [(step, 9) for step in steps]
    assert job.curve("host_time_ms/slowest_rank") == []


def test_a_silent_rank_that_returns_just_before_the_end_is_reported_as_recovered():
    job = Job(2)
    job.serve(envelope(1, 0, [0]))
    job.collector._ranks.states[1].last_heard -= 16
    job.collector.post(report(0, [0], closing=True))
    job.serve(envelope(1, 1, closing=True))
    job.collector.finish()

    findings = [entry for entry in job.entries if isinstance(entry, Finding)]
    assert [found.kind for found in findings] == ["lost_rank", "recovered"]


def test_a_nan_is_traced_to_its_rank_after_a_leader_has_merged_it():
    job = Job(4)
    faults = {1: [], 2: [(0, "x", "nan")], 3: [(1, "x", "inf")]}
    job.serve(*(envelope(rank, 0, [0, 1], nonfinite=faults[rank], closing=True) for rank in faults))

    assert [(found.kind, found.ranks, found.step) for found in job.all(Finding)] == [("nonfinite", (2,), 0)]


def test_the_same_error_on_1000_ranks_is_rate_limited_and_a_different_one_keeps_its_traceback():
    def failure(rank):
        kind, line = ("KeyError", 7) if rank == 900 else ("ValueError", 3)
        return ExceptionInfo(
            f"{kind}: on {rank}", f"train.py:{line} in main", None, [kind], caused_by_peer=False
        )

    job = Job(1000)
    job.serve(*(envelope(rank, 0, closing=True, failure=failure(rank)) for rank in range(1, 1000)))

    *alone, odd, rest = job.all(Finding)
    assert [found.ranks for found in alone] == [(rank,) for rank in range(1, 9)]
    assert (odd.ranks, odd.evidence["traceback"]) == ((900,), ["KeyError"])
    assert rest.message == "ranks 9-899, 901-999 also raised ValueError at train.py:3 in main."
    assert len(rest.ranks) == 990
    assert job.all(Line) == []


def test_a_rank_that_dies_leaves_the_system_curves():
    def sample(rank, step):
        return {"samples": [Sample(rank, step, 0, {"cpu_percent": 10.0 + rank})]}

    job = Job(3)
    job.serve(envelope(1, 0, [0], **sample(1, 0)), envelope(2, 0, [0], **sample(2, 0)))
    job.collector.post(report(0, [0], **sample(0, 0)))
    job.collector.disconnected(2)
    job.collector.post(report(0, [1], **sample(0, 1)))
    assert job.curve("system/cpu_percent/max") == [(0, 12), (1, 11)]


def test_a_rank_that_is_far_behind_but_advancing_is_waited_for(monkeypatch):
    now = [0]
    monkeypatch.setattr("distlog.collector.steps.time", SimpleNamespace(monotonic=lambda: now[0]))
    job = Job(2)
    job.serve(envelope(1, 0, [0]))
    job.collector.post(report(0, range(100)))
    for step in range(1, 10):
        now[0] += 15
        job.serve(envelope(1, step, [step]))
        job.collector.post(RankReport(100, TrainingStatus(100, "other", 0)))
    assert job.curve("x") == [(step, 11) for step in range(10)]


@pytest.mark.parametrize("failure", ["died", "raised"])
def test_a_finding_that_waits_for_samples_is_written_when_a_rank_fails(monkeypatch, failure):
    """The launcher is about to end rank 0, which then never closes."""
    now = 0.0
    monkeypatch.setattr(threads, "time", SimpleNamespace(monotonic=lambda: now))
    monkeypatch.setattr(Collector, "is_relaxed", True)
    job, now = Job(2), 3.0
    job.serve(envelope(1, 0, range(24), lambda _: {"forward": [20_000], "data": [40_000]}))
    job.collector.post(report(0, range(24), lambda _: {"forward": [20_000], "wait": [40_000]}))
    assert not any(isinstance(entry, Finding) for entry in job.entries)

    if failure == "died":
        job.collector.disconnected(1)
    else:
        error = ExceptionInfo("ValueError", "train.py:1", "data", [], caused_by_peer=False)
        job.serve(envelope(1, 1, closing=True, failure=error))
    assert {entry.kind for entry in job.entries if isinstance(entry, Finding)} == {"straggler", "lost_rank"}
