from random import Random
from statistics import mean
from types import SimpleNamespace

import pytest

from distlog.collector.diagnosis import LiveDiagnosis
from distlog.profiling.stacks import draw_interval
from distlog.schema.entries import Sample, Step
from distlog.schema.messages import RankReport, StackSample, TrainingStatus
from distlog.schema.timings import timings_from_steps
from distlog.utils import codec, threads


def feed(diagnosis, steps, ranks, slow=None, phase="data", gauges=None, final=True, is_sparse=False):
    """Forward takes 20 ms. The slow rank takes 40 ms more, for which the others wait."""
    times = {"forward": [20_000] * len(ranks), "wait": [40_000 * (slow not in (None, r)) for r in ranks]}
    if slow is not None:
        times[phase] = [40_000 * (rank == slow) for rank in ranks]
    for step in steps:
        diagnosis.add(timings_from_steps([Step(step, 0.0, ranks, times=times, gauges=gauges or {})], {}))
    findings = diagnosis.check(final=final, is_sparse=is_sparse)
    return [(found.kind, found.ranks, found.phase, found.step) for found in findings]


def test_a_straggler_and_its_recovery_are_each_reported_once():
    diagnosis = LiveDiagnosis(2)
    assert feed(diagnosis, range(10), [0, 1]) == []
    assert feed(diagnosis, range(10, 26), [0, 1], slow=1) == [("straggler", (1,), "data", 10)]
    assert feed(diagnosis, range(26, 1000), [0, 1], slow=1) == []
    assert feed(diagnosis, range(1000, 1040), [0, 1]) == [("recovered", (), None, 1000)]
    assert feed(diagnosis, range(1040, 1400), [0, 1]) == []


def line_and_delay(monkeypatch, extra, onset, *, is_sparse):
    """Simulate two ranks whose 18 ms steps take `extra` seconds more on rank 1 from the time `onset` on.

    As in a real job, a rank learns at each report whom rank 0 suspected before it.
    """
    now = 0.0
    monkeypatch.setattr(threads, "time", SimpleNamespace(monotonic=lambda: now))
    diagnosis, suspects, step, step_began, sample_at = LiveDiagnosis(2), (), 0, 0.0, [0.0, 0.01]
    generator = Random(onset)
    for now in range(1, 30):
        steps, samples = [], ([], [])
        while step_began < now:
            late = extra * (step_began >= onset)
            for rank in 0, 1:
                while (offset := sample_at[rank] - step_began) < 0.018 + late:
                    sparse = is_sparse and rank not in suspects
                    line = "heavy" if offset < 0.018 else ("waiting", "fault")[rank]
                    phase = "wait" if line == "waiting" else "forward"
                    seconds = draw_interval(generator, is_sparse=sparse)
                    samples[rank].append(StackSample(step, phase, line, seconds, is_sparse=sparse))
                    sample_at[rank] += seconds
            times = {"forward": [18_000, 18_000 + round(late * 1e6)], "wait": [round(late * 1e6), 0]}
            steps.append(Step(step, 0.0, [0, 1], times=times))
            step, step_began = step + 1, step_began + 0.018 + late
        for rank, own in enumerate(samples):
            status = TrainingStatus(step, "other", 0)
            diagnosis.add_report(rank, RankReport(step, status, stack_samples=codec.encode(own)))
        suspects = diagnosis.suspects
        assert not suspects or now > onset
        diagnosis.add(timings_from_steps(steps, {}))
        for finding in diagnosis.check(final=False, is_sparse=is_sparse):
            return finding.evidence.get("line"), now - onset
    return None, None


@pytest.mark.parametrize("extra", [0.003, 0.016, 0.1])
def test_a_late_fault_gets_its_line_and_is_reported_about_as_soon_as_with_dense_samples(monkeypatch, extra):
    onsets = [3.1, 3.6, 4.1, 4.6, 5.1, 5.6]  # all moments between two passes
    lines, delays = zip(
        *(line_and_delay(monkeypatch, extra, at, is_sparse=True) for at in onsets), strict=True
    )
    _, dense = zip(*(line_and_delay(monkeypatch, extra, at, is_sparse=False) for at in onsets), strict=True)
    assert set(lines) == {"fault"}
    assert max(delays) <= max(dense)
    assert mean(delays) <= mean(dense) + 1


def test_a_finding_that_waits_for_samples_is_not_lost_at_the_end_of_the_run(monkeypatch):
    now = 0.0
    monkeypatch.setattr(threads, "time", SimpleNamespace(monotonic=lambda: now))
    diagnosis, now = LiveDiagnosis(2), 3.0
    assert feed(diagnosis, range(20), [0, 1], slow=1, final=False, is_sparse=True) == []
    assert feed(diagnosis, [], [0, 1], is_sparse=True) == [("straggler", (1,), "data", 0)]


def test_a_fault_that_ends_while_its_finding_waits_keeps_its_token_counts(monkeypatch):
    now = 0.0
    monkeypatch.setattr(threads, "time", SimpleNamespace(monotonic=lambda: now))
    diagnosis, now = LiveDiagnosis(2), 3.0
    for steps, slow, tokens in (range(40), 1, [100, 110]), (range(40, 300), None, [100, 100]):
        assert not feed(
            diagnosis, steps, [0, 1], slow, gauges={"tokens": tokens}, final=False, is_sparse=True
        )
    now += 2
    (finding,) = diagnosis.check(final=False, is_sparse=True)
    assert (finding.evidence["tokens"], finding.evidence["peer_tokens"]) == (110, 100)


def test_ranks_phases_and_token_counts_may_change_between_steps():
    diagnosis = LiveDiagnosis(4)
    assert feed(diagnosis, range(20), [0, 1, 3]) == []
    late = feed(diagnosis, range(20, 40), [0, 2, 3], slow=2, phase="augment", gauges={"tokens": [5, 5, 5]})
    assert late == [("straggler", (2,), "augment", 20)]
    for start in range(40, 800, 200):
        assert feed(diagnosis, range(start, start + 200), [0]) == []


def test_steps_without_times_give_no_finding():
    diagnosis = LiveDiagnosis(2)
    for step in range(40):
        diagnosis.add(
            timings_from_steps([Step(step, 0.0, [0, 1], times={"forward": [0, 0]} if step > 20 else {})], {})
        )
        assert list(diagnosis.check(final=True)) == []


def test_a_memory_leak_is_reported_once_without_waiting_for_a_step():
    diagnosis = LiveDiagnosis(1)
    for index in range(200):
        sample = Sample(0, 10 * index, 5.0 * index, {"memory_bytes": 1e9 + 2e7 * index})
        diagnosis.add_report(0, RankReport(0, TrainingStatus(0, "other", 0), samples=[sample]))
    assert [(found.kind, found.ranks) for found in diagnosis.check(final=False)] == [("memory", (0,))]
    assert list(diagnosis.check(final=True)) == []
