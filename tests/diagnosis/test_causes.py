"""Which likely causes are added to a finding while the job runs."""

import numpy as np
import pytest

from distlog.diagnosis.causes import add_causes
from distlog.schema.entries import Finding
from distlog.schema.messages import StackSample
from distlog.schema.timings import Timings
from tests.diagnosis.checks import assert_matches_its_kind


def causes(
    phase="forward", *, kind="straggler", stack_samples=None, metrics=None, peer_metrics=None, **gauges
):
    """Return the causes added to a finding about 20 steps of 150 ms on rank 1 and 50 ms on rank 0."""
    seconds = np.tile([[0.05, 0.1], [0.15, 0]], (20, 1, 1))
    by_step = {name: np.resize(values, (20, 2)) for name, values in gauges.items()}
    timings = Timings(tuple(range(20)), (0, 1), (phase, "wait"), seconds, gauges=by_step)
    ranks = (1,) if kind == "straggler" else ()
    finding = Finding(kind, ranks, phase, 0, 2 / 3, "Slow.", {"seconds": 0.15, "rate": 1.0})
    explained = add_causes(finding, timings, stack_samples or {}, {0: peer_metrics or {}, 1: metrics or {}})
    assert explained.message == f"Slow. {explained.evidence.get('why', '')}".strip()
    assert_matches_its_kind(explained)
    return explained.evidence.get("why", "")


def stack_samples(**seconds_by_line):
    return [
        StackSample(step, "wait" if line == "waiting" else "forward", line, seconds)
        for step in range(20)
        for line, seconds in seconds_by_line.items()
    ]


def test_the_named_line_is_the_one_that_differs_from_the_peers_and_not_the_slowest():
    by_rank = {0: stack_samples(heavy=0.05, waiting=0.1), 1: stack_samples(heavy=0.08, rescale=0.07)}
    assert causes(stack_samples=by_rank) == "70% of the extra time is at rescale."


def test_no_line_is_named_if_the_extra_time_is_spread_over_several():
    fast, slow = stack_samples(a=0.02, b=0.02, c=0.01, waiting=0.1), stack_samples(a=0.06, b=0.05, c=0.04)
    assert causes(stack_samples={0: fast, 1: slow}) == ""


def test_a_sparse_sample_from_the_start_of_a_fault_does_not_outweigh_several_dense_ones():
    slow = [StackSample(0, "forward", "a", 0.24, is_sparse=True), *stack_samples(rescale=0.04)[1:6]]
    why = causes(stack_samples={0: stack_samples(a=0.05, waiting=0.1), 1: slow})
    assert why == "100% of the extra time is at rescale."


def test_a_sparse_sample_from_just_before_a_pause_does_not_outweigh_those_in_it():
    timings = Timings((0, 1), (0,), ("forward", "checkpoint"), np.array([[[0.02, 0]], [[0.02, 0.25]]]))
    evidence = {"last_step": 1, "seconds": 0.25, "period_steps": 50}
    finding = Finding("stall", (0,), "checkpoint", 0, 0.2, "Slow.", evidence)
    before = StackSample(1, "forward", "model", 0.24, is_sparse=True)
    during = StackSample(1, "checkpoint", "save", 0.16, is_sparse=True)
    assert add_causes(finding, timings, {0: [before, during]}, {}).evidence["line"] == "save"


def test_a_long_line_that_differs_by_chance_does_not_outrank_one_that_only_the_slow_rank_has():
    seconds = np.tile([[0.018, 0.003], [0.021, 0]], (100, 1, 1))
    timings = Timings(tuple(range(100)), (0, 1), ("forward", "wait"), seconds)
    finding = Finding("straggler", (1,), "forward", 0, 0.14, "Slow.", {"seconds": 0.021})

    def named_line(**counts):
        by_rank = {0: {"heavy": 20, "rest": 30}, 1: counts}
        samples = {
            rank: [StackSample(0, "forward", line, 0.04 * count) for line, count in own.items()]
            for rank, own in by_rank.items()
        }
        return add_causes(finding, timings, samples, {}).evidence.get("line")

    assert named_line(heavy=27, rest=17, fault=6) == "fault"
    assert named_line(heavy=26, rest=24) is None


def test_no_line_is_named_from_only_two_samples():
    assert causes(stack_samples={0: stack_samples(a=0.05, waiting=0.1), 1: stack_samples(b=0.05)[:2]}) == ""


@pytest.mark.parametrize(
    ("kind", "pauses", "named"),
    [
        ("straggler", [0, 0.09], True),
        ("straggler", [0.04, 0.05], False),
        ("straggler", [0.09, 0], False),
        ("rotating", [0, 0.09, 0.09, 0], True),
    ],
)
def test_garbage_collection_is_named_if_it_accounts_for_the_extra_time(kind, pauses, named):
    assert causes(kind=kind, gc=pauses).startswith("Python's garbage collector takes 90 ms per step") == named


@pytest.mark.parametrize(
    ("tokens", "conclusion"), [(3000, "it has more work"), (1010, "extra work is not the cause")]
)
def test_token_counts_distinguish_more_work_from_a_slower_rank(tokens, conclusion):
    expected = f"The slow rank gets {tokens:,} tokens per step and its peers get 1,000, so {conclusion}."
    assert causes(tokens=[1000, tokens]) == expected


HOT_GPU = {"gpu_clock_mhz": 1100, "gpu_celsius": 88, "gpu_throttled_by_heat": 1, "gpu_throttled_by_power": 1}


@pytest.mark.parametrize(
    ("phase", "metrics", "peer_metrics", "expected"),
    [
        ("forward", {"cpu_wait_percent": 60}, {"cpu_wait_percent": 5}, "The slow rank is starved of CPU"),
        ("forward", {"cpu_wait_percent": 60}, {"cpu_wait_percent": 50}, ""),
        ("forward", {"swap_in_bytes_per_s": 4e7}, {}, "The slow rank's host is swapping, at 40 MB/s"),
        (
            "data",
            {"host_iowait_percent": 90},
            {"host_iowait_percent": 90},
            "The slow rank's host waits for I/O",
        ),
        ("forward", {"host_iowait_percent": 90}, {"host_iowait_percent": 90}, ""),
        ("data", {"busiest_worker_percent": 99}, {}, "The slow rank's busiest worker process uses 99%"),
        ("forward", {"busiest_worker_percent": 99}, {}, ""),
        (
            "forward",
            HOT_GPU,
            {"gpu_clock_mhz": 1980},
            "The slow rank's GPU is at 1100 MHz, 88 C, throttled by heat. Its peers' are at 1980 MHz",
        ),
        ("forward", HOT_GPU, HOT_GPU, ""),
    ],
)
def test_a_system_metric_is_mentioned_only_if_it_can_explain_the_finding(
    phase, metrics, peer_metrics, expected
):
    text = causes(phase, metrics=metrics, peer_metrics=peer_metrics)
    assert text.startswith(expected)
    assert bool(text) == bool(expected)
