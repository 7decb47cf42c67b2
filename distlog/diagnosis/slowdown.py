"""Finds what slows all ranks alike: waiting for data, and steps that take longer than they used to."""

from functools import partial
from typing import NamedTuple

import numpy as np

from distlog.diagnosis.own_work import MIN_LOST_SECONDS, MIN_PAUSE_SECONDS, Detection, Work
from distlog.diagnosis.stats import (
    fastest,
    level_onset,
    lower_median,
    mean,
    onset,
    quantile,
    slowest,
    subset_of_ranks,
)
from distlog.diagnosis.wording import SIDE_SENTENCES, in_phase, phase_advice
from distlog.schema.entries import Finding
from distlog.schema.findings import InputBoundEvidence, Side, SlowdownEvidence
from distlog.schema.rows import Floats
from distlog.utils.text import duration

_INPUT_WINDOWS = (32, 128)
_MIN_INPUT_SHARE = 0.2
# A loader with k workers stalls in every k-th step. Longer waits that are rarer than this are not its pace.
MAX_LOADER_PERIOD = 40
_BASELINE_STEPS, _RECENT_STEPS = 64, 128
_MIN_GROWTH = 0.06
_BUSY_LEAD_SECONDS = 0.01  # a GPU that is always this far behind its host does not wait for it


def find_input_bound(work: Work, slow_ranks: set[int], *, rotating: bool) -> Detection | None:
    """Detect that the median rank spends 20% of its time in `data`, in every quarter of a window.

    On a GPU, the host must spend that share, and the GPU must idle for half of it. If `rotating` stalls have
    been reported, a wait for data counts only if most ranks wait in that step.
    """
    if "data" not in work.timings.phases:
        return None
    stage = _loading_stage(work)
    data = work.phase("data")[:, stage]
    if work.uses_past(stage) and work.timings.ranks[stage.start] in slow_ranks:
        data = work.typical("data", stage)[:, None]  # the rest is in the finding about that rank
    # A quick answer for a fast loader: `loading` below is at most twice the longest wait.
    if not (data[-_INPUT_WINDOWS[-1] :] >= MIN_LOST_SECONDS / _INPUT_WINDOWS[-1] / 3).any():
        return None
    for window in (window for window in map(work.window, _INPUT_WINDOWS) if window <= len(work)):
        by_quarter = _by_quarter(data[-window:], rotating)
        wall = work.wall[-window:].reshape(4, -1).mean(axis=1)
        loading = by_quarter
        if work.timings.host_seconds is not None:
            on_host = _by_quarter(work.timings.on_host_clock().phase("data")[-window:, stage], rotating)
            loading = np.clip(on_host, by_quarter, 2 * by_quarter)
        if (loading >= np.fmax(_MIN_INPUT_SHARE * wall, MIN_LOST_SECONDS / window)).all():
            if work.schedule and _cost_of_loading(work[-window:]) < _MIN_INPUT_SHARE / 2:
                continue  # the stage loads its data during its bubble
            seconds = float(by_quarter.mean())
            waited = np.clip(lower_median(data), 0, 16 * seconds)
            return work.detection(onset(waited - seconds / 2), seconds, _describe_input_bound)
    return None


def _loading_stage(work: Work) -> slice:
    """Return the stage that loads data for longest. In a pipeline, most stages may load none."""
    if len(work.stages) == 1:
        return work.stages[0]
    return max(work.stages, key=lambda stage: float(np.nansum(work.typical("data", stage))))


def _by_quarter(data: Floats, rotating: bool) -> Floats:
    """Return the median rank's time per step in each quarter of these steps."""
    data = _without_rare_pauses(lower_median(data)[:, None] if rotating else subset_of_ranks(data))
    quarters = data.reshape(4, len(data) // 4, -1)
    # This takes the mean over steps, because a loader with k workers stalls only in every k-th step.
    return lower_median(mean(quarters))


def _without_rare_pauses(data: Floats) -> Floats:
    """Replace a rank's waits that are far longer than its recurring ones, as when the job was suspended."""
    ordered = np.sort(np.nan_to_num(data), axis=0)
    recurring = ordered[-min(max(3, len(data) // MAX_LOADER_PERIOD + 2), len(data))]
    return np.where(data > np.maximum(4 * recurring, MIN_PAUSE_SECONDS), ordered[len(data) // 2], data)


def _cost_of_loading(work: Work) -> float:
    """Return the cost of the waiting for data that is in no `straggler` or `stall` finding."""
    data = work.timings.phase("data")
    shared = _without_rare_pauses(data)
    for stage in work.stages:
        is_slow = np.isin(work.timings.ranks[stage], list(work.slow_ranks))
        limit = np.where(is_slow, work.typical("data", stage)[:, None], np.inf)
        shared[:, stage] = np.minimum(shared[:, stage], limit)
    return work.saving(work.own - shared, ["data"])


def _describe_input_bound(work: Work) -> Finding:
    stage = _loading_stage(work)
    by_rank = mean(_without_rare_pauses(work.phase("data")[:, stage]), axis=0)
    seconds, cost = float(lower_median(by_rank[None])[0]), _cost_of_loading(work)
    who = f" of stage {work.timings.stage(work.timings.ranks[stage][0])}" if len(work.stages) > 1 else ""
    what = f"a typical rank{who} waits {duration(seconds)} per step for its data"
    advice = (
        "Prepare batches in parallel (num_workers, for a DataLoader) or ahead of time, or use faster storage."
    )
    return work.finding("input_bound", "data", cost, what, advice, InputBoundEvidence(seconds=seconds))


class _Speed(NamedTuple):
    """How fast the job ran over a range of steps. The figures are medians that ignore slow ranks."""

    first_step: int
    seconds: float  # of a healthy step
    spread: float  # the interquartile range of `seconds`
    phases: dict[str, float]
    host_phases: dict[str, float]
    tokens: float  # per step and rank, or 0 if unknown


class SlowdownDetector:
    """Compares the latest steps with a baseline, the job's fastest stretch, to find a drift or a jump."""

    def __init__(self) -> None:
        self._baseline: _Speed | None = None

    def find(self, work: Work) -> Detection | None:
        """Update the baseline, and detect a slowdown that holds in every quarter of the last 128 steps."""
        if len(work) < _BASELINE_STEPS:
            return None
        # Both ends of the window are tried, because any number of steps may have passed since the last call.
        for rows in (slice(_BASELINE_STEPS), slice(-_BASELINE_STEPS, None)):
            if self._baseline is None or quantile(work.healthy[rows]) < 0.995 * self._baseline.seconds:
                self._baseline = _measure_speed(work[rows])
        baseline, recent = self._baseline, work[-_RECENT_STEPS:]
        if baseline is None or len(work) < _BASELINE_STEPS + _RECENT_STEPS:
            return None
        margin = max(_MIN_GROWTH * baseline.seconds, MIN_LOST_SECONDS / _RECENT_STEPS, baseline.spread)
        quarter_medians = np.sort(recent.healthy.reshape(4, -1))[:, _RECENT_STEPS // 8]
        recent_seconds = quarter_medians.min()
        if recent_seconds < baseline.seconds + margin:
            return None
        # If a rank no longer reports, the others may only be waiting for it.
        if np.isnan(recent.own[-_BASELINE_STEPS:]).all(axis=0).any():
            return None
        # It is not a fault if steps take longer because they hold more tokens.
        if baseline.tokens and recent_seconds < baseline.seconds * _tokens(recent) / baseline.tokens + margin:
            return None
        growth = quantile(recent.healthy) - baseline.seconds
        since = work.between(baseline.first_step)  # the steps before the baseline may be slow as well
        row = level_onset(since.healthy - baseline.seconds, growth)
        return since.detection(row, growth, partial(_describe_slowdown, baseline))


def _tokens(work: Work) -> float:
    return quantile(mean(work.timings.gauges["tokens"])) if "tokens" in work.timings.gauges else 0.0


def _measure_speed(work: Work) -> _Speed:
    phases = {
        name: quantile(lower_median(subset_of_ranks(seconds))) for name, seconds in work.by_phase.items()
    }
    if "wait" in phases:  # only the last rank to arrive waits for nothing but the network
        phases["wait"] = quantile(fastest(work.timings.phase("wait")))
    spread = quantile(work.healthy, 0.75) - quantile(work.healthy, 0.25)
    on_host = work.timings.on_host_clock()
    host_phases = {name: quantile(subset_of_ranks(on_host.phase(name))) for name in phases}
    return _Speed(work.timings.steps[0], quantile(work.healthy), spread, phases, host_phases, _tokens(work))


def _describe_slowdown(past: _Speed, work: Work) -> Finding:
    now = _measure_speed(work)
    phase = max(now.phases, key=lambda phase: now.phases[phase] - past.phases.get(phase, 0))
    growth = f"from {duration(past.phases.get(phase, 0))} to {duration(now.phases[phase])}"
    what = f"a step takes {duration(now.seconds)} on all ranks, up from {duration(past.seconds)}"
    what += f". The largest increase is {in_phase(phase)}, {growth}"
    evidence = SlowdownEvidence(seconds=now.seconds, past_seconds=past.seconds)
    if side := _slower_side(past, now, phase, work):
        evidence["side"] = side
        what += f". {SIDE_SENTENCES[side]}"
    advice = phase_advice(phase, side)
    if phase != "data" and work.timings.has_hidden_waits:
        advice += " This model's phases include waiting, so a slow rank or network could also be the cause."
    cost = work.cost((now.seconds - past.seconds) * len(work))
    return work.finding("slowdown", phase, cost, what, advice, evidence)


def _slower_side(past: _Speed, now: _Speed, phase: str, work: Work) -> Side | None:
    """Return whether the hosts or the GPUs became slower in `phase`, or None if the times do not show it."""
    if work.timings.host_seconds is None or phase == "wait":
        return None
    if phase == "data" or quantile(slowest(work.timings.gauges["host_bound"])) > now.seconds / 2:
        return "host"
    never_idle = quantile(fastest(work.timings.gauges["least_lead"])) > _BUSY_LEAD_SECONDS
    host_growth = now.host_phases[phase] - past.host_phases.get(phase, 0)
    # Hosts that grew as much as their GPUs may be slow, or blocked by a full launch queue.
    return "gpu" if never_idle or host_growth < (now.phases[phase] - past.phases.get(phase, 0)) / 2 else None
