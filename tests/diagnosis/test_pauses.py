"""The search for single pauses. The tests of stalls cover what it finds."""

import numpy as np
import pytest

from distlog.diagnosis.pauses import PauseFinder
from distlog.schema.timings import Timings


@pytest.mark.parametrize("seed", range(12))
def test_skipping_steady_steps_changes_no_pause_and_no_time(seed, monkeypatch):
    random, batches, first = np.random.default_rng(seed), [], 0
    for count in random.integers(1, 150, 12).tolist():
        phases = ("data", "other", "checkpoint") if random.random() < 0.05 else ("data", "other")
        seconds = random.uniform(0.01, 0.02, (count, 3, len(phases)))
        seconds[random.random(seconds.shape) < 0.002] += 0.5
        seconds[random.random(seconds.shape[:2]) < 0.05] = np.nan
        batches.append(Timings(tuple(range(first, first := first + count)), (0, 1, 2), phases, seconds))

    def find():
        finder = PauseFinder()
        return [pause for batch in batches for pause in finder.add(batch)], finder.time, finder.delays

    found = find()
    monkeypatch.setattr(PauseFinder, "_skip_if_steady", lambda *_: False)
    assert found[0]
    assert found == find()
