"""Merging many steps at once gives what merging each field of each step gives."""

from random import Random

import numpy as np
import pytest

from distlog.schema.entries import Step
from distlog.schema.merging import merge_steps
from distlog.schema.rank_losses import join_rank_losses
from distlog.schema.rank_values import join_ranks
from distlog.schema.totals import merge_totals
from distlog.schema.values import Total
from tests.runs import as_totals

SENDERS = [[0], [1]], [[0], [1, 2], [3]], [[0, 2], [1]], [[0, 1, 2, 3], [4, 5, 6, 7]], [[1]]


def random_groups(seed):
    """With an even seed all the steps are alike, which takes the fastest path."""
    random = Random(seed)
    senders, key = random.choice(SENDERS), random.choice(["loss", "x"])

    def is_unusual():
        return seed % 2 and random.random() < 0.05

    def by_name(names, ranks):
        names = random.sample(names, random.randint(0, len(names))) if is_unusual() else names
        return {name: [random.randrange(100) for _ in ranks] for name in names}

    def part(step, ranks):
        name = "other_loss" if is_unusual() else key
        return Step(
            step,
            random.random(),
            ranks,
            as_totals({name: Total("mean", random.random(), 2, ranks[0])}),
            times=by_name(["data", "forward", "other"], ranks),
            gauges=by_name(["gc"] if is_unusual() else [], ranks),
            host_times=by_name(["data", "other"] if seed % 4 < 2 else [], ranks),
            folded_from=step - random.randint(1, 3) if is_unusual() else None,
            rank_losses={name: random.randbytes(12 * len(ranks))} if ranks[1:] and "loss" in name else {},
        )

    groups = []
    for step in range(10, 20):
        own = random.choice(SENDERS) if is_unusual() else senders
        groups.append([part(step, ranks) for ranks in random.sample(own, len(own))])
    return groups


def merge_one(parts):
    if len(parts) == 1:
        return parts[0]
    parts = sorted(parts, key=lambda part: part.ranks)
    ranks, counts = [rank for part in parts for rank in part.ranks], [len(part.ranks) for part in parts]
    by_rank = {
        field: join_ranks([getattr(part, field) for part in parts], counts, np.argsort(ranks))
        for field in ("times", "gauges", "host_times")
    }
    return Step(
        parts[0].step,
        max(part.wall_time for part in parts),
        sorted(ranks),
        *merge_totals([[part.totals for part in parts]], across_ranks=True),
        folded_from=min((part.folded_from for part in parts if part.folded_from), default=None),
        rank_losses=join_rank_losses(parts),
        **by_rank,
    )


@pytest.mark.parametrize("seed", range(40))
def test_steps_merge_together_as_they_do_one_by_one(seed):
    groups = random_groups(seed)
    assert repr(merge_steps(groups)) == repr([*map(merge_one, groups)])
