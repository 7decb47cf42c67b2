"""Metrics and histograms, each as a line in a band."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec import Struct

from distlog.record.history import Curve, History
from distlog.record.text import one_line
from distlog.record.timings import Floats
from distlog.record.values import BUCKET_LIMITS, Histogram
from distlog.report.html.thinning import short, telling_points

# Points for all plots of a kind together, and the fewest and the most for one plot.
_METRIC_POINTS, _HISTOGRAM_POINTS = 100_000, 20_000
_FEWEST, _MOST = 16, 4000
_BARS = 40


class Plot(Struct):
    """JSON has null for each value that is not finite."""

    id: str
    title: str
    steps: list[int]
    values: list[float]
    bands: list[tuple[list[float], list[float]]]  # each from low to high, the widest first
    broken: list[tuple[int, str]] = []  # the steps with a NaN or an infinity, and what to say of each
    last: str = ""
    bars: dict[str, Any] = {}  # the latest histogram


def metrics(history: History) -> list[Plot]:
    tags = sorted(history.tags, key=_natural)
    limit = _share(_METRIC_POINTS, len(tags))
    plots = [_metric(f"metric-{index}", tag, history.curve(tag), limit) for index, tag in enumerate(tags)]
    return sorted(plots, key=lambda plot: (not plot.broken, "loss" not in plot.title.lower()))


def _metric(id: str, tag: str, curve: Curve, limit: int) -> Plot:
    spread = bool((curve.low < curve.high).any())
    lows, highs = ([curve.values, edge] if spread else [curve.values] for edge in (curve.low, curve.high))
    kept = telling_points(lows, highs, limit)
    steps, values = curve.steps[kept].tolist(), short(curve.values[kept])
    bands = [(short(curve.low[kept]), short(curve.high[kept]))] if spread else []
    broken = [(steps[at], _number(values[at])) for at in np.flatnonzero(~np.isfinite(values))]
    return Plot(id, one_line(tag), steps, values, bands, broken, _number(curve.values[-1]))


def histograms(history: History) -> list[Plot]:
    tags = sorted(history.histograms, key=_natural)
    limit = _share(_HISTOGRAM_POINTS, len(tags))
    plots = [_histogram(f"histogram-{i}", tag, history.histograms[tag], limit) for i, tag in enumerate(tags)]
    return sorted(plots, key=lambda plot: not plot.broken)


def _histogram(id: str, tag: str, series: Sequence[tuple[int, Histogram]], limit: int) -> Plot:
    low, high = np.array([(np.nan if one.nonfinite else one.min, one.max) for _, one in series]).T
    kept = [series[index] for index in telling_points([low], [high], limit)]
    least, p5, p25, median, p75, p95, most = map(short, np.array([_quantiles(one) for _, one in kept]).T)
    broken = [(step, f"{one.nonfinite:,} NaN or infinite") for step, one in kept if one.nonfinite]
    bands = [(least, most), (p5, p95), (p25, p75)]
    return Plot(id, one_line(tag), [step for step, _ in kept], median, bands, broken, bars=_bars(*series[-1]))


def _cumulative(histogram: Histogram) -> tuple[Floats, Floats]:
    """Values, and how many lie below each, as if each bucket were filled evenly."""
    limits, counts = np.array([(BUCKET_LIMITS[0], 0), *histogram.buckets()]).T
    return limits.clip(histogram.min, histogram.max), counts.cumsum()


def _quantiles(histogram: Histogram) -> list[float]:
    if not histogram.counts:
        return [np.nan] * 7
    values, below = _cumulative(histogram)
    inner = np.interp(below[-1] * np.array([0.05, 0.25, 0.5, 0.75, 0.95]), below, values)
    return [histogram.min, *inner, histogram.max]


def _bars(step: int, histogram: Histogram) -> dict[str, Any]:
    if not histogram.counts:
        return {"step": step, "edges": [], "counts": []}
    if histogram.min == histogram.max:
        return {"step": step, "edges": [histogram.min, histogram.max], "counts": [histogram.num]}
    shares = np.linspace(0, 1, _BARS + 1)
    edges = histogram.min * (1 - shares) + histogram.max * shares
    below = np.interp(edges[1:], *_cumulative(histogram))
    return {"step": step, "edges": short(edges), "counts": short(np.diff(below, prepend=0))}


def _share(points: int, plots: int) -> int:
    return min(max(points // max(plots, 1), _FEWEST), _MOST)


def _number(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}".replace("nan", "NaN")


def _natural(tag: str) -> str:
    """So that layer 2 comes before layer 10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(12), tag)
