"""The curves of phase times, against the statistics of one step at a time."""

import statistics

import numpy as np
import pytest

from distlog.collector.curves import Curves
from distlog.schema.entries import Start
from distlog.schema.timings import Timings

PHASES = "data", "forward", "wait"


@pytest.mark.parametrize("seed", range(12))
def test_each_step_has_the_spread_of_the_ranks_that_finished_it(seed):
    random, ranks = np.random.default_rng(seed), tuple(range(1 + seed // 2))
    seconds = random.random((20, len(ranks), 3)) * (random.random((20, 1, 3)) < [1, 0.7, 0.7])
    seconds[random.random(seconds.shape[:2]) < 0.3 * (seed % 2)] = np.nan
    user_keys = {"time_ms/data/min": "mean"} if seed % 3 else {}
    curves = Curves(Start(0, "run", len(ranks)), user_keys.keys())

    points = curves.add(
        [], Timings(tuple(range(20)), ranks, PHASES, seconds), dict.fromkeys(range(20), 0), []
    )

    for point, by_rank in zip(points, seconds, strict=True):
        finished, expected = by_rank[~np.isnan(by_rank[:, 0])], {}
        for name, values in zip([*PHASES, "step"], [*finished.T, finished.sum(axis=1)], strict=True):
            for statistic in (min, statistics.median, max) if values.any() else ():
                expected[f"time_ms/{name}/{statistic.__name__}"] = statistic(values * 1e3)
        if len(finished) > 1:
            expected["time_ms/slowest_rank"] = np.nanargmax(by_rank[:, :2].sum(axis=1))
        assert point.values == {tag: value for tag, value in expected.items() if tag not in user_keys}
