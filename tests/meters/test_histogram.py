import math
from bisect import bisect_left
from collections import Counter

import numpy as np
import pytest
import torch

from distlog.meters import histogram
from distlog.meters.calls import HistogramCall
from distlog.meters.step_meters import StepMeters
from distlog.record.values import BUCKET_LIMITS


def histogram_of(*parts):
    meters = StepMeters()
    for part in parts:
        meters.add(HistogramCall("x", histogram.count("x", part)))
    meters.add_up()
    return meters.histograms["x"]


def assert_describes(result, values):
    finite = [value for value in values if math.isfinite(value)]
    assert result.counts == Counter(min(bisect_left(BUCKET_LIMITS, value), 1548) for value in finite)
    assert (result.min, result.max, result.num) == (min(finite), max(finite), len(finite))
    assert result.sum == pytest.approx(math.fsum(finite), abs=1e-12 * max(map(abs, finite)))
    assert result.sum_squares == pytest.approx(math.fsum(value * value for value in finite))
    assert result.nonfinite == len(values) - len(finite)


def test_the_limits_are_tensorboards():
    assert len(BUCKET_LIMITS) == 1549
    assert BUCKET_LIMITS[773:777] == pytest.approx((-1e-12, 0, 1e-12, 1.1e-12), rel=1e-9, abs=0)
    assert -BUCKET_LIMITS[0] == BUCKET_LIMITS[-1] == pytest.approx(9.9e19, rel=0.01)


@pytest.mark.parametrize("nudge", [None, -math.inf, math.inf])
def test_a_value_goes_to_the_first_limit_at_or_above_it(nudge):
    values = [limit if nudge is None else math.nextafter(limit, nudge) for limit in BUCKET_LIMITS]
    assert_describes(histogram_of(values), values)


@pytest.mark.parametrize("values", [[-1e30, 1e30, 1.0], [math.nan, 2.0, math.inf, -math.inf, 3.0], [-0.0]])
def test_extreme_values_spoil_nothing(values):
    assert_describes(histogram_of(values), values)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16, torch.int8, torch.bool])
def test_any_dtype_and_layout_is_counted_and_left_unchanged(dtype, monkeypatch):
    monkeypatch.setattr(histogram, "_CHUNK", 64)
    tensor = (torch.randn(30, 20, generator=torch.Generator().manual_seed(0)) * 20).to(dtype)
    for view in tensor, tensor.T, tensor[:, 0], tensor[0, 0]:
        values = view.flatten().tolist()
        with torch.autocast("cpu"):
            assert_describes(histogram_of(view), values)
        assert view.flatten().tolist() == values


def test_parts_merge_into_the_histogram_of_the_whole():
    values = np.random.default_rng(0).standard_cauchy(300)
    parts = values[:100][::-1], [], torch.tensor(values[100:], requires_grad=True), [math.nan]
    assert_describes(histogram_of(*parts), [*values, math.nan])


@pytest.mark.parametrize("values", [[], torch.ones(0, 3), [math.nan]])
def test_nothing_finite_gives_no_buckets(values):
    result = histogram_of(values)
    assert (result.num, result.sum, result.buckets(), result.nonfinite) == (0, 0, [], len(values))


def test_each_filled_stretch_has_an_empty_bucket_as_its_left_edge():
    filled = [BUCKET_LIMITS[index] for index in (0, 800, 801, 801, 900)]
    expected = {0: 1, 799: 0, 800: 1, 801: 2, 899: 0, 900: 1}
    assert histogram_of(filled).buckets() == [(BUCKET_LIMITS[index], n) for index, n in expected.items()]


@pytest.mark.parametrize(
    "values",
    [
        "12",
        None,
        [[1], [2, 3]],
        [1j],
        torch.tensor([1j]),
        torch.eye(2).to_sparse(),
        torch.ones(2, device="meta"),
    ],
    ids=range(7),
)
def test_bad_input_names_the_key(values):
    with pytest.raises((TypeError, ValueError), match="'x'"):
        histogram_of(values)
