"""Which ranks rank 0 asks for dense samples."""

from dataclasses import replace

import numpy as np
import pytest

from distlog.diagnosis.suspects import MAX_SUSPECTS, SuspectFinder
from tests.diagnosis.simulation import BACKWARD, DATA, FORWARD, OTHER, incomplete_job, job, own_work, slowed


def suspects(timings, batch=10):
    """Return the suspects by the number of steps that have ended."""
    finder, by_step = SuspectFinder(), {}
    for start in range(0, len(timings.steps), batch):
        finder.add(timings[start : start + batch])
        by_step[start + batch] = set(finder.ranks)
    return by_step


@pytest.mark.parametrize("ranks", [1, 2, 8])
@pytest.mark.parametrize("noise", [{}, {"noise": 0.2}, {"uneven": 0.2}])
def test_a_healthy_job_seldom_has_suspects_even_if_its_hosts_change_speed(ranks, noise):
    work = own_work(ranks, 2000, **noise) / 5
    work *= np.repeat(np.random.default_rng(0).uniform(1, 2, 20), 100)[:, None, None]
    assert np.mean([bool(named) for named in suspects(job(work), 50).values()]) <= 0.1


@pytest.mark.parametrize("ranks", [2, 8, 1024])
@pytest.mark.parametrize(("seconds", "steps"), [(0.06, 10), (0.007, 60)])
def test_a_straggler_and_a_peer_are_named_before_the_finding(ranks, seconds, steps):
    by_step = suspects(job(slowed(ranks, 1, FORWARD, seconds, steps=200, spikes=0.03 * (ranks > 8))))
    for step in range(100 + steps, 201, 10):
        assert {1, ranks - 1 if ranks > 2 else 0} <= by_step[step]
        assert len(by_step[step]) <= MAX_SUSPECTS


def test_a_rank_is_no_suspect_once_its_fault_is_over():
    work = own_work(4, 400)
    work[100:200, 2, FORWARD] += 0.01
    by_step = suspects(job(work))
    assert (by_step[100], by_step[200], by_step[400]) == (set(), {0, 1, 2, 3}, set())


def test_intermittent_stalls_are_suspected_after_a_few():
    work = own_work(64)
    work[100::20, 9, DATA] += 0.06
    assert all(9 in named for step, named in suspects(job(work)).items() if step >= 200)


def test_steps_of_several_seconds_need_only_three():
    assert 5 in suspects(job(80 * slowed(128, 5, FORWARD, 0.02, steps=103)), 1)[103]


@pytest.mark.parametrize(("ranks", "pausing"), [(1, [0]), (256, [77]), (256, range(256))])
def test_a_pause_keeps_its_ranks_suspects_until_the_next_would_be_due(ranks, pausing):
    work = own_work(ranks)
    work[105, pausing, OTHER] += 0.3  # it costs 5% if it recurs after 60 steps
    by_step = suspects(job(work))
    assert by_step[110] & by_step[170] & set(pausing)
    assert len(by_step[110]) <= MAX_SUSPECTS
    assert not by_step[300]


def test_short_checkpoints_on_all_ranks_are_suspected():
    work = own_work(2)
    work[:, :, OTHER] = 0.15 * (np.arange(300) % 10 == 9)[:, None]
    timings = job(work)
    assert suspects(replace(timings, phases=(*timings.phases[:OTHER], "save")))[300] == {0, 1}


@pytest.mark.parametrize("ranks", [1, 256])
def test_a_few_ranks_of_an_input_bound_job_are_named(ranks):
    by_step = suspects(job(slowed(ranks, slice(None), DATA, 0.03)))
    assert not by_step[100]
    assert 0 < len(by_step[110]) <= 8


def test_hidden_waiting_does_not_hide_a_slow_loader():
    assert 20 in suspects(job(slowed(64, 20, DATA), waits_in=BACKWARD, hidden_waits=True))[110]


@pytest.mark.parametrize("phase", [DATA, FORWARD])
def test_a_straggler_is_named_if_its_peers_wait_in_a_collective_that_is_not_timed(phase):
    assert 20 in suspects(job(slowed(64, 20, phase), waits_in=BACKWARD))[110]


def test_ranks_are_compared_within_their_stage_or_with_their_own_past():
    work = slowed(5, [1, 4], FORWARD, 0.1)
    work[:, 2:, BACKWARD] *= 2
    by_step = suspects(job(work, stages="aabbc"))
    assert (by_step[100], by_step[110]) == (set(), {0, 1, 4})


@pytest.mark.filterwarnings("error")
def test_steps_ranks_and_phases_may_be_missing():
    for timings in map(incomplete_job, range(40)):
        assert all(named <= set(timings.ranks) for named in suspects(timings, 30).values())
