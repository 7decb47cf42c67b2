"""The quick count that rules out most of the rules for stragglers."""

import numpy as np
import pytest

from distlog.diagnosis import straggler
from distlog.diagnosis.own_work import build_views
from distlog.schema.timings import Timings


@pytest.mark.parametrize("seed", range(4))
def test_the_count_rules_out_no_rule_that_finds_a_straggler(seed, monkeypatch):
    random, views = np.random.default_rng(seed), []
    for _ in range(15):
        seconds = random.uniform(0.05, 0.052, (300, 4, 2))
        is_slow = random.random(300) < random.choice([0.06, 0.2, 0.55, 0.65, 0.8, 0.9])
        is_slow[: random.choice([0, 170, 236, 284])] = False
        seconds[is_slow, 1, 0] += random.choice([0.01, 0.1])
        seconds[random.random(300) < random.choice([0, 0.1, 0.6]), random.integers(1, 3)] = np.nan
        views.append(build_views(Timings(tuple(range(300)), (0, 1, 2, 3), ("data", "other"), seconds)))

    found = [straggler.find_stragglers(one.measured, set()) for one in views]
    rules = [rule for rule in straggler._RULES if not rule.must_last]  # these steps are too short for those
    monkeypatch.setattr(straggler, "_possible_rules", lambda *_: rules)

    assert any(found)
    assert found == [straggler.find_stragglers(one.measured, set()) for one in views]
