"""Compares run A with run B, and tells real differences from noise.

The structs' field names are those of `distlog compare --json`.
"""

import math
from collections.abc import Iterator, Sequence
from statistics import NormalDist
from typing import Literal, NamedTuple

import numpy as np
from msgspec import UNSET, Struct, UnsetType

from distlog.diagnosis.goodput import Goodput
from distlog.diagnosis.stats import mean
from distlog.diagnosis.straggler import SHORTEST_WINDOW
from distlog.record.axes import STEP, WALL_TIME, Axis, AxisError, Numbers, load_axis
from distlog.record.config import read_config
from distlog.record.curves import Curve, concat_curves
from distlog.record.folds import Folds
from distlog.record.history import History
from distlog.report.analysis import analyze_run
from distlog.report.goodput import GoodputSummary, summarize_goodput
from distlog.schema.entries import ConfigValue, Finding
from distlog.schema.findings import get_kind, identity_without_ranks, is_recovery
from distlog.schema.rows import Floats, Ints
from distlog.schema.timings import Timings, first_steady_step
from distlog.schema.values import Number

BLOCKS = 10  # the number of blocks of steps from which the standard error of a mean is estimated
# A difference of up to this many standard errors counts as noise. Student's t at 99% confidence is 3.25 for
# 10 blocks, and slightly higher if a known change of speed within the run uses up a degree of freedom.
_NOISE_STANDARD_ERRORS = 3.5
_MIN_CHANGE = 0.03  # Two runs of one script differ by a few percent, which the variance within a run hides.
_MIN_PHASE_CHANGE = 0.01  # as a share of the whole step
_MIN_TOKEN_CHANGE = 0.01  # If tokens per step differ by more than this, speed is compared per token.
_MIN_NOISE_POINTS, _MAX_NOISE_POINTS = 6, 30  # how many of a metric's last points estimate its noise
_UNIT_NOISE = NormalDist(0, math.sqrt(6)).inv_cdf(0.9)  # what `estimate_last` observes for unit normal noise
_MAX_WARM_UP_STEPS = 4  # after the first step, for compilation and autotuning
_PER_LAUNCH_VARIABLES = "MASTER_PORT", "SLURM_JOB_ID", "SLURM_RESTART_COUNT", "TORCHELASTIC_RUN_ID"

Change = Literal["higher", "lower", "same", "unknown"]


class RunSummary(Struct):
    """A summary of run A or B. The optional fields cover the steps after warm-up, if there are any."""

    dir: str
    ranks: int
    ended: bool
    thinned: bool  # whether old times were downsampled; the name is a JSON field
    first_step: int | None = None
    last_step: int | None = None
    step_seconds: float | None = None
    tokens_per_second: float | None = None
    goodput: GoodputSummary | None = None  # of the whole job


class Speed(Struct):
    verdict: Literal["faster", "slower", "same", "unknown"]
    unit: Literal["step", "token"] = "step"
    speedup: float | None = None  # A's time per unit divided by B's
    margin: float | None = None  # the largest difference that counts as noise, as a share of A's time


class PhaseChange(Struct):
    """Seconds per step in one phase, in runs A and B: the mean over ranks, and the maximum over ranks."""

    phase: str
    a: float
    b: float
    change: Change
    a_max: float
    b_max: float


class FindingChange(Struct):
    """A fault found in run A, run B or both. A fault of A is `untested` if B was too short to show it."""

    status: Literal["gone", "untested", "remains", "new"]
    a: Finding | None
    b: Finding | None


class MetricPoint(Struct, omit_defaults=True):
    step: int
    value: Number
    missing_ranks: tuple[int, ...] = ()  # the ranks whose values the point lacks
    x: Number | None = None  # if the comparison has an x axis, and the axis has a value at this step


class MetricChange(Struct):
    """One metric in runs A and B. `a` and `b` are each run's last point within the range that both cover."""

    key: str
    a: MetricPoint | None
    b: MetricPoint | None
    change: Change
    a_final: MetricPoint | None
    b_final: MetricPoint | None


class SettingChange(Struct):
    """A setting that differs between the two runs. It is UNSET for a run that lacks it."""

    section: Literal["config", "setup", "environment"]
    key: str
    a: ConfigValue | UnsetType
    b: ConfigValue | UnsetType


class Comparison(Struct):
    a: RunSummary
    b: RunSummary
    speed: Speed
    phases: list[PhaseChange]
    findings: list[FindingChange]
    metrics: list[MetricChange]
    config: list[SettingChange]
    # On the host's clock, if either run used a GPU. `phases` is then on the GPU's.
    host_phases: list[PhaseChange] | UnsetType = UNSET
    x: str | UnsetType = UNSET  # the key at equal values of which the metrics are compared, if not the step


class Estimate(NamedTuple):
    """A measured value and its standard error, which is NaN if there is too little data to estimate it."""

    value: float
    error: float

    def margin(self, other: "Estimate") -> float:
        """Return the largest difference between the two estimates that counts as noise."""
        return _NOISE_STANDARD_ERRORS * math.hypot(self.error, other.error)


class _SteadyState:
    """A run's mean step and phase times, in seconds, over the steps after warm-up (`rows` of its timings)."""

    def __init__(self, timings: Timings, findings: list[Finding], rows: Ints, folds: Folds) -> None:
        all_steps = np.array(timings.steps, np.int64)
        self.steps, weights = all_steps[rows], folds.weights(all_steps, all_steps)[rows]
        change_points = np.searchsorted(self.steps, [finding.step for finding in findings]).tolist()
        self.step_time = estimate_mean(mean(timings.wall[rows]), change_points, weights)
        self.phase_times, self.phase_maxima = {}, {}  # over ranks: the mean, and the maximum
        for name in timings.phases:
            seconds = timings.phase(name)[rows]
            self.phase_times[name] = estimate_mean(mean(seconds), change_points, weights)
            rank_weights = np.where(np.isnan(seconds), np.nan, weights[:, None])
            self.phase_maxima[name] = float(
                np.nanmax(mean(seconds * rank_weights, 0) / mean(rank_weights, 0))
            )
        tokens = 0.0  # summed over ranks, so a step counts only if no rank folded it away
        if "tokens" in timings.gauges and (is_whole := folds.ends_a_point(self.steps)).any():
            steps, totals = self.steps[is_whole], timings.gauges["tokens"][rows[is_whole]].sum(axis=1)
            tokens = float(np.average(totals, weights=folds.weights(steps, steps)))
        self.tokens_per_step = tokens if 0 < tokens < math.inf else None
        has_gpu = timings.host_seconds is not None
        self.host = _SteadyState(timings.on_host_clock(), findings, rows, folds) if has_gpu else None


class _Metrics:
    """One run's curves, on the x axis of the comparison."""

    def __init__(self, history: History, x: str) -> None:
        self.history = history
        self.axis: Axis | None = None if x == STEP else load_axis(history, x)
        if x not in (STEP, WALL_TIME):
            steps, values = self.positions(x)
            falls = np.flatnonzero(values[1:] < values[:-1])
            if len(falls) or (len(values) > 1 and values[0] == values[-1]):
                fault = f"falls at step {steps[falls[0] + 1]} of" if len(falls) else "never rises in"
                raise AxisError(
                    f"{x!r} {fault} {history.folder}, so it does not measure progress: "
                    'log a count with reduce="sum", or choose another key'
                )

    def positions(self, key: str) -> tuple[Ints, Numbers]:
        """Return the step and the x of each of a key's points that has an x."""
        parts = [(part.steps, self._x(part)) for part in self.history.curve_parts(key)]
        steps, x = map(np.concatenate, zip(*parts, strict=True))
        rows = np.flatnonzero(np.isfinite(x.astype(float)))
        rows = rows[steps[rows].argsort(kind="stable")]
        return steps[rows], x[rows]

    def tail(self, key: str, last_step: int) -> Curve | None:
        """Return enough of a key's last points up to `last_step` to estimate its noise, if it has any."""
        tails = []
        for part in self.history.curve_parts(key):
            if end := int(part.steps.searchsorted(last_step, "right")):
                rows = np.arange(max(0, end - _MAX_NOISE_POINTS), end)  # a slice would keep the whole part
                tails.append(part.select(rows))
        return concat_curves(tails) if tails else None

    def last_point(self, curve: Curve | None) -> MetricPoint | None:
        if curve is None:
            return None
        step, x = int(curve.steps[-1]), self._x(curve).item(-1) if self.axis else math.nan
        missing_ranks = self.history.missing_ranks_at(step)
        return MetricPoint(step, curve.values.item(-1), missing_ranks, x if math.isfinite(x) else None)

    def final_point(self, key: str) -> MetricPoint | None:
        if (point := self.history.latest.get(key)) is None:
            return None
        if self.axis:
            return self.last_point(self.tail(key, point.step))
        return MetricPoint(point.step, point.value, point.missing_ranks)

    def _x(self, curve: Curve) -> Numbers:
        return self.axis.of(curve) if self.axis else curve.steps


def compare_runs(a: History, b: History, x: str = STEP) -> Comparison:
    """Raises AxisError, before any slow work, if `x` does not measure the progress of both runs."""
    metrics = list(_compare_metrics(_Metrics(a, x), _Metrics(b, x)))
    (a_findings, a_steady, a_goodput), (b_findings, b_steady, b_goodput) = _analyze(a), _analyze(b)
    comparison = Comparison(
        _summarize(a, a_steady, a_goodput),
        _summarize(b, b_steady, b_goodput),
        _compare_speed(a_steady, b_steady) if a_steady and b_steady else Speed("unknown"),
        list(_compare_phases(a_steady, b_steady)) if a_steady and b_steady else [],
        list(_compare_findings(a_findings, b_findings, b_steady.steps if b_steady else np.arange(0))),
        metrics,
        list(_compare_settings(a, b)),
        x=UNSET if x == STEP else x,
    )
    if a_steady and b_steady and (a_steady.host or b_steady.host):
        comparison.host_phases = list(_compare_phases(a_steady.host or a_steady, b_steady.host or b_steady))
    return comparison


def estimate_mean(series: Floats, change_points: Sequence[int], weights: Ints | None = None) -> Estimate:
    """Estimate the mean of a series of per-step values, with its standard error.

    Neighbouring steps are correlated, so the error is computed from the means of `BLOCKS` blocks of steps. A
    shift in level at an index in `change_points` has a known cause, so it does not count as noise. `weights`
    has the number of steps that each value stands for.
    """
    value = float(np.average(series, weights=weights))
    if len(series) < BLOCKS:
        return Estimate(value, math.nan)
    segments = np.split(series, sorted(set(change_points)))
    # A short segment's own mean would absorb its noise too, so the overall mean is subtracted instead.
    residuals = [segment - (segment if len(segment) >= BLOCKS else series).mean() for segment in segments]
    blocks = [block.mean() for block in np.array_split(np.concatenate(residuals), BLOCKS)]
    return Estimate(value, float(np.std(blocks, ddof=1) / math.sqrt(BLOCKS)))


def estimate_last(curve: Floats) -> Estimate:
    """Return the last value of a curve, with the standard deviation of its latest points as the error.

    The deviation is estimated from second differences, which remove the trend. Using their 80th percentile
    ignores a single jump, such as a drop in a learning-rate schedule.
    """
    if len(curve) < _MIN_NOISE_POINTS:
        return Estimate(float(curve[-1]), math.nan)
    with np.errstate(all="ignore"):
        sizes = np.sort(abs(np.diff(curve[-_MAX_NOISE_POINTS:], 2)))
    # This is `np.quantile`, which is too slow to call for each of thousands of keys. NaN sorts last.
    observed = np.interp(0.8 * (len(sizes) - 1), np.arange(len(sizes)), sizes)
    is_known = math.isfinite(observed) and not math.isnan(sizes[-1])
    return Estimate(float(curve[-1]), float(observed / _UNIT_NOISE) if is_known else math.nan)


def _analyze(history: History) -> tuple[list[Finding], _SteadyState | None, Goodput | None]:
    """Return a run's findings, mean times and goodput, and free its timings before the other run's are read.

    The means leave out start-up and warm-up, after the start and after each resume.
    """
    analysis = analyze_run(history)
    timings, findings = analysis.timings, analysis.findings
    steps = np.array(timings.steps, np.int64)
    warm_up = np.clip(len(steps) // 10 - 1, 0, _MAX_WARM_UP_STEPS)  # A short run skips fewer steps.
    steady = (timings.wall > 0).any(axis=1)
    for start in (*steps[:1], *(attempt.start.start_step for attempt in history.attempts if attempt.start)):
        steady &= (steps < start) | (steps >= first_steady_step(start) + warm_up)
    rows = np.flatnonzero(steady)
    return (
        findings,
        _SteadyState(timings, findings, rows, history.folds()) if len(rows) else None,
        analysis.goodput,
    )


def _summarize(history: History, steady: _SteadyState | None, goodput: Goodput | None) -> RunSummary:
    ranks = history.start.world_size if history.start else 0
    summary = RunSummary(str(history.folder), ranks, history.ended, history.downsampled)
    if goodput:
        summary.goodput = summarize_goodput(goodput)
    if steady:
        summary.first_step, summary.last_step = int(steady.steps[0]), int(steady.steps[-1])
        summary.step_seconds = steady.step_time.value
        if steady.tokens_per_step:
            summary.tokens_per_second = steady.tokens_per_step / steady.step_time.value
    return summary


def _classify(a: float, b: float, margin: float) -> Change:
    """Return how `b` differs from `a`. The result is `unknown` if a value or the margin is NaN."""
    if a == b or abs(b - a) <= margin:
        return "same"
    return "higher" if b - a > margin else "lower" if a - b > margin else "unknown"


def _compare_speed(a: _SteadyState, b: _SteadyState) -> Speed:
    """Compare the time per step, or per token if the runs process different numbers of tokens per step."""
    token_ratio = b.tokens_per_step / a.tokens_per_step if a.tokens_per_step and b.tokens_per_step else 1
    per_token = abs(token_ratio - 1) > _MIN_TOKEN_CHANGE
    before, after = a.step_time, b.step_time
    if per_token:
        after = Estimate(after.value / token_ratio, after.error / token_ratio)
    margin = float(np.maximum(before.margin(after), _MIN_CHANGE * before.value))
    change = _classify(before.value, after.value, margin)
    return Speed(
        "faster" if change == "lower" else "slower" if change == "higher" else change,
        "token" if per_token else "step",
        before.value / after.value,
        None if math.isnan(margin) else margin / before.value,
    )


def _compare_phases(a: _SteadyState, b: _SteadyState) -> Iterator[PhaseChange]:
    for name in a.phase_times | b.phase_times:
        before, after = (run.phase_times.get(name, Estimate(0.0, 0.0)) for run in (a, b))
        if before.value or after.value:
            min_change = max(_MIN_CHANGE * before.value, _MIN_PHASE_CHANGE * a.step_time.value)
            change = _classify(before.value, after.value, np.maximum(before.margin(after), min_change))
            a_max, b_max = a.phase_maxima.get(name, 0), b.phase_maxima.get(name, 0)
            yield PhaseChange(name, before.value, after.value, change, a_max, b_max)


def _compare_findings(a: list[Finding], b: list[Finding], b_steps: Ints) -> Iterator[FindingChange]:
    """Match the findings of two runs. A fault that has only moved to another rank counts as remaining."""
    before, after = _costliest_per_fault(a), _costliest_per_fault(b)
    for key, finding in before.items():
        if key in after:
            yield FindingChange("remains", finding, after[key])
        else:
            steps_to_detect = 0 if get_kind(finding.kind).is_fatal else SHORTEST_WINDOW
            tested = len(b_steps) >= SHORTEST_WINDOW and b_steps[-1] >= finding.step + steps_to_detect
            yield FindingChange("gone" if tested else "untested", finding, None)
    yield from (FindingChange("new", None, finding) for key, finding in after.items() if key not in before)


def _costliest_per_fault(findings: list[Finding]) -> dict[object, Finding]:
    costliest: dict[object, Finding] = {}
    for finding in sorted(findings, key=lambda finding: -finding.cost):
        if not is_recovery(finding):
            costliest.setdefault(identity_without_ranks(finding), finding)
    return costliest


def _compare_metrics(a: _Metrics, b: _Metrics) -> Iterator[MetricChange]:
    """Compare each metric where the shorter run ends, since a longer run's loss is lower in any case."""
    for key in sorted(a.history.latest.keys() | b.history.latest.keys()):
        a_final, b_final = a.final_point(key), b.final_point(key)
        a_tail = b_tail = None
        if a_final and b_final:
            if not a.axis:
                a_tail, b_tail = (run.tail(key, min(a_final.step, b_final.step)) for run in (a, b))
            elif steps := _steps_at_equal_x(a.positions(key), b.positions(key)):
                a_tail, b_tail = a.tail(key, steps[0]), b.tail(key, steps[1])
        change: Change = "unknown"
        if a_tail and b_tail:
            before, after = (estimate_last(tail.values.astype(float)) for tail in (a_tail, b_tail))
            change = _classify(before.value, after.value, before.margin(after))
        yield MetricChange(key, a.last_point(a_tail), b.last_point(b_tail), change, a_final, b_final)


def _steps_at_equal_x(*runs: tuple[Ints, Numbers]) -> list[int]:
    """Return each run's step that is nearest to the last x that both cover, or nothing if there is none.

    If one run has fewer points than the other, that x is at one of its points.
    """
    end = min(x[-1] if len(x) else -math.inf for _, x in runs)
    covered = [x[x <= end] for _, x in runs]
    if not all(map(len, covered)):
        return []
    target = min(x[-1] for x in covered)
    # Reversed, because the last of the points with the same x, such as those of an epoch, is wanted.
    return [int(steps[::-1][abs(x[::-1] - target).argmin()]) for steps, x in runs]


def _compare_settings(a: History, b: History) -> Iterator[SettingChange]:
    for section in "config", "setup", "environment":
        before, after = (read_config(r) if section == "config" else getattr(r.start, section) for r in (a, b))
        for key in before | after:
            old, new = before.get(key, UNSET), after.get(key, UNSET)
            # The values are compared as text, so that NaN equals itself and True differs from 1.
            if repr(old) != repr(new) and key not in _PER_LAUNCH_VARIABLES:
                yield SettingChange(section, key, old, new)
