"""A job that is wide enough for its times to be packed, and for rank 0 to work in pieces."""

import gc

from distlog.record.system_samples import unpack_samples
from distlog.schema.collectives import CollectiveState
from distlog.schema.entries import Finding, Sample
from distlog.schema.messages import RankReport, TrainingStatus
from distlog.schema.sample_block import SampleBlock
from distlog.transport.envelopes import EnvelopeDecoder, EnvelopeEncoder, decode_report, merge_envelopes
from distlog.utils import codec
from tests.collector.test_collector import Job, envelope, report

SIZE, SLOW_RANK, STEPS = 200, 133, range(20)


def fields_of(rank):
    def times(step):
        return {"forward": [20_000 + rank], "data" if rank == SLOW_RANK else "wait": [40_000]}

    return {"times": times, "samples": [Sample(rank, 0, 0.0, {"cpu_percent": float(rank)})]}


def test_every_rank_reaches_the_curves_the_samples_and_the_diagnosis():
    job = Job(SIZE)
    for leader in (1, 2):  # their ranks alternate, so rank 0 has to reorder them
        parts = [envelope(rank, 0, STEPS, closing=True, **fields_of(rank)) for rank in range(leader, SIZE, 2)]
        job.serve(EnvelopeDecoder().decode(EnvelopeEncoder().encode(merge_envelopes(parts))))
    job.collector.post(report(0, STEPS, **fields_of(0)))

    assert [(found.kind, found.ranks, found.phase) for found in job.all(Finding)] == [
        ("straggler", (SLOW_RANK,), "data")
    ]
    for tag, value in {"forward/min": 20, "forward/max": 20.199, "slowest_rank": SLOW_RANK}.items():
        assert [(step, round(found, 6)) for step, found in job.curve(f"time_ms/{tag}")] == [
            (step, value) for step in STEPS
        ]
    samples = unpack_samples(entry for entry in job.entries if isinstance(entry, SampleBlock))
    assert sorted((one.rank, one.values["cpu_percent"]) for one in samples) == [(r, r) for r in range(SIZE)]


def test_a_backlog_is_published_whole_without_a_pass_for_each_piece(monkeypatch):
    monkeypatch.setattr("distlog.collector.steps._MAX_RELEASED_BYTES", 1)
    monkeypatch.setattr("distlog.collector.collector._BACKLOG_PASS_SECONDS", 1000)
    job = Job(2)
    job.serve(envelope(1, 0, range(15), nonfinite=[(12, "y", "nan")]))
    job.collector.post(report(0, STEPS))

    assert job.collector.advance_count == 1
    assert job.curve("x") == [(step, 11) for step in range(15)]  # rank 1 has yet to send the others
    assert [(one.kind, one.step) for one in job.entries if isinstance(one, Finding)] == [("nonfinite", 12)]


def test_a_long_backlog_does_not_stop_the_periodic_checks(monkeypatch):
    monkeypatch.setattr("distlog.collector.steps._MAX_RELEASED_BYTES", 1)
    monkeypatch.setattr("distlog.collector.collector._BACKLOG_PASS_SECONDS", 0)
    job = Job(1)
    job.collector.post(report(0, STEPS))
    assert job.collector.advance_count >= len(job.curve("x")) == len(STEPS)


def test_the_status_that_rank_0_keeps_of_a_rank_has_nothing_for_the_garbage_collector():
    sent = RankReport(5, TrainingStatus(5, "forward", 1, collectives=CollectiveState({"nccl:0": 50})))
    status = decode_report(codec.encode(sent)).status
    assert status == sent.status
    assert not any(map(gc.is_tracked, (status, status.collectives, status.collectives.finished)))


def test_a_window_in_single_precision_gives_the_same_finding(monkeypatch):
    def findings():
        job = Job(4)
        for rank in (1, 2, 3):
            times = fields_of(SLOW_RANK if rank == 2 else rank)["times"]
            job.serve(envelope(rank, 0, STEPS, times, closing=True))
        job.collector.post(report(0, STEPS, fields_of(0)["times"]))
        return codec.decoder(list[Finding])(codec.encode(job.all(Finding)))  # which refuses numpy's numbers

    (exact,) = findings()
    monkeypatch.setattr("distlog.diagnosis.detector._SINGLE_PRECISION_RANKS", 4)
    (rounded,) = findings()
    assert (rounded.ranks, rounded.message) == ((2,), exact.message)
    assert 0 < abs(rounded.cost - exact.cost) < 1e-6
