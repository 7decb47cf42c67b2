"""Seeded data-parallel jobs whose ranks meet at the end of backward."""

import numpy as np

from distlog.diagnosis.live import LiveDiagnosis
from distlog.record.entries import STANDARD_PHASES, RankInfo
from distlog.record.timings import Timings

DATA, FORWARD, BACKWARD, OPTIMIZER, WAIT, OTHER = range(6)
STEP = 0.1  # seconds, without noise or faults


def own_work(ranks, steps=300, *, seed=0, noise=0.03, spikes=0.0, uneven=0.0):
    """By step, rank and phase. `spikes` is the share of steps with a Pareto-tailed pause."""
    random = np.random.default_rng(seed)
    work = np.array([0.004, 0.03, 0.055, 0.008, 0, 0.001]) * random.lognormal(0, noise, (steps, ranks, 6))
    work[:, :, FORWARD : BACKWARD + 1] *= random.lognormal(0, uneven, (steps, ranks, 1))
    pauses = 0.02 * random.pareto(1.3, work.shape) * (random.random(work.shape) < spikes / 5)
    return work + pauses * (np.arange(6) != WAIT)


def job(work, *, waits_in=WAIT, meets_before_forward=None, stages=None, hidden_waits=False, first_step=0):
    """The timings that `work` gives. The two options about meeting name the phases that get the waiting."""
    seconds = work.copy()
    # A step's optimizer delays the meeting in the next one.
    arrival = np.roll(work[:, :, OPTIMIZER] + work[:, :, OTHER], 1, axis=0) + work[:, :, DATA]
    if meets_before_forward is not None:
        seconds[:, :, meets_before_forward] += arrival.max(axis=1, keepdims=True) - arrival
        arrival = 0
    arrival = arrival + work[:, :, FORWARD] + work[:, :, BACKWARD]
    seconds[:, :, waits_in] += arrival.max(axis=1, keepdims=True) - arrival + 0.002
    steps, ranks = tuple(range(first_step, first_step + len(work))), tuple(range(work.shape[1]))
    info = {r: RankInfo(r, f"node-{r // 4}", 1, "cpu", stages and stages[r], hidden_waits) for r in ranks}
    return Timings(steps, ranks, STANDARD_PHASES, seconds, info)


def live(timings, look_every=16):
    """What rank 0 would say while the job runs."""
    diagnosis, starts = LiveDiagnosis(), range(1, len(timings.steps), look_every)
    return [found for start in starts for found in diagnosis.add(timings[start : start + look_every])]
