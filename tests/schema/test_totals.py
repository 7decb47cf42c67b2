"""The merge of arrays gives what `Total.merge` gives, one value at a time."""

import math
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from distlog.schema.merging import may_fold
from distlog.schema.rows import REDUCTIONS
from distlog.schema.totals import Totals, merge_totals, results_of
from distlog.schema.values import STORED_REDUCTIONS, Total, merge_by_name

NUMBERS = (0.1, -2.5, 1e308, 3, -7, 2**52 + 1, 2**53 + 1, -(10**30), math.inf, -math.inf, math.nan)
FIELDS = st.tuples(st.sampled_from(NUMBERS), st.sampled_from((1, 3, 0.5)), st.integers(0, 2))


@st.composite
def groups_of_totals(draw):
    """Half of the time, every part has the same keys, which takes the faster path."""
    keys = st.lists(st.sampled_from(REDUCTIONS), unique=True)
    sizes = st.integers(0, 10)
    if draw(st.booleans()):
        keys, sizes = st.just(draw(keys)), st.just(draw(sizes))
    return [
        [{key: Total(key, *draw(FIELDS)) for key in draw(keys)} for _ in range(draw(sizes))]
        for _ in range(draw(st.integers(1, 3)))
    ]


@settings(derandomize=True, max_examples=150, deadline=None)
@given(groups_of_totals())
def test_arrays_merge_to_the_same_bits_and_types_as_single_totals(groups):
    merged = merge_totals([[*map(Totals.from_dict, group)] for group in groups])
    for group, totals, results in zip(groups, merged, results_of(merged), strict=True):
        expected = merge_by_name(group)
        assert repr(results) == repr({key: total.result for key, total in expected.items()})
        assert {key: (one.weight, one.rank) for key, one in totals.to_dict().items()} == {
            key: (one.weight, one.rank) for key, one in expected.items()
        }


@pytest.mark.parametrize("seed", range(20))
def test_a_key_merges_to_the_same_bits_beside_keys_of_all_reductions(seed):
    """Without those keys, the work for their reductions is skipped."""
    random = Random(seed)
    reductions = random.sample(STORED_REDUCTIONS, random.randint(1, 2))
    numbers = NUMBERS if seed % 2 else NUMBERS[:2]

    def totals(reductions, prefix, rank):
        return {
            f"{prefix}{r}": Total(r, random.choice(numbers), random.choice((1, 3)), rank) for r in reductions
        }

    alone = [totals(reductions, "a", rank) | totals(reductions, "b", rank) for rank in range(3)]
    others = [totals(STORED_REDUCTIONS, "c", rank) | {"n": Total("sum", 1, 1, rank)} for rank in range(3)]
    groups = alone, map(dict.__or__, alone, others)
    few, all_keys = (
        merge_totals([[*map(Totals.from_dict, group)]], across_ranks=True)[0] for group in groups
    )

    assert few.arrays == all_keys.select({*few.layout.names}).arrays
    assert repr(results_of([few])[0]) == repr(dict([*results_of([all_keys])[0].items()][: len(few)]))


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.integers(0, 10**6), st.sampled_from((1, 3, 10)), st.sampled_from((1, 7, 10)))
def test_endless_folding_makes_few_points_and_none_crosses_a_boundary_wider_than_itself(start, every, stride):
    spans = [[start, start]]
    for step in range(start + stride, start + 3000 * stride, stride):
        if may_fold(*spans[-1], step, every):
            spans[-1][1] = step
        else:
            spans.append([step, step])
    assert len(spans) <= 20
    for first, last in ((first // every, last // every) for first, last in spans):
        width = 2 ** (last - first).bit_length() * (4 if stride > every else 1)
        assert first // width == last // width
