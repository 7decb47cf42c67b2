"""Totals as numpy arrays, one in each row, and their merge, which follows the rules of `Total.merge`.

A numpy call on many rows releases the GIL, and getting it back from the training thread costs more than the
call's own work. The calls for a reduction are therefore skipped if no row has that reduction.
"""

import functools
import math
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from distlog.schema.values import STORED_REDUCTIONS, Reduce, Total

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Flags = NDArray[np.bool_]
REDUCTIONS: tuple[Reduce, ...] = ("mean", "sum", "min", "max", "last")
MEAN, SUM, MIN, MAX, LAST, GIVEN, NORM = range(len(STORED_REDUCTIONS))  # the codes, as in the run record
MAX_EXACT_INTEGER = 2**53  # a float64 holds every integer up to this exactly
_NAN = np.float64(np.nan).tobytes()


class Rows(NamedTuple):
    """The fields of `Total` for many keys or steps, and their spreads over ranks."""

    reduces: NDArray[np.uint8]
    is_integer: Flags  # whether the value is a Python int
    values: Floats
    weights: Floats
    ranks: Floats
    lows: Floats  # the lowest and the highest of the ranks' own results; NaN if they agree, for a sum or norm
    highs: Floats
    large_integers: dict[int, int]  # by row: the exact value, where `values` is rounded

    @property
    def float_fields(self) -> tuple[Floats, Floats, Floats, Floats, Floats]:
        return self.values, self.weights, self.ranks, self.lows, self.highs

    @property
    def has_integers(self) -> bool:
        return True in _item_bytes(self.is_integer)

    def has_any(self, *codes: int) -> bool:
        """Whether any row has one of these reductions."""
        return any(map(_item_bytes(self.reduces).__contains__, codes))

    def select(self, rows: Ints) -> "Rows":
        large = self.large_integers
        kept = np.flatnonzero(np.isin(rows, list(large))).tolist() if large else []
        arrays: list[Any] = [field[rows] for field in (self.reduces, self.is_integer, *self.float_fields)]
        return Rows._make([*arrays, {new: large[rows[new]] for new in kept}])

    @np.errstate(all="ignore")
    def float_results(self) -> Floats:
        results = self.values / self.weights
        if self.has_any(SUM, MIN, MAX, LAST, GIVEN):
            np.copyto(results, self.values, where=self.reduces != MEAN)
        if self.has_any(NORM):
            np.sqrt(self.values / self.weights, out=results, where=self.reduces == NORM)
        return results

    def results(self) -> NDArray[Any]:
        """Return each row's result: as float64, or as Python numbers if some of them are integers."""
        floats, is_integer = self.float_results(), self.is_integer & (self.reduces != MEAN)
        if not (self.large_integers or is_integer.any()):
            return floats
        numbers, is_small = floats.astype(object), is_integer & (abs(floats) <= MAX_EXACT_INTEGER)
        numbers[is_small] = floats[is_small].astype(np.int64).astype(object)
        for row in self.large_integers:
            numbers[row] = self.total(row).result
        return numbers

    def total(self, row: int) -> Total:
        value, weight = float(self.values[row]), float(self.weights[row])
        exact = self.large_integers.get(row, int(value) if self.is_integer[row] else value)
        # With an integer weight, a mean of large integers is rounded only once.
        count = int(weight) if weight.is_integer() else weight
        return Total(STORED_REDUCTIONS[self.reduces[row]], exact, count, int(self.ranks[row]))

    def with_own_spreads(self, where: Flags | bool = True) -> "Rows":
        """Give the rows that have no spread their own result as one, before merging them across ranks."""
        results = self.float_results()
        if where is not True:
            results[np.logical_not(where)] = np.nan
        for code in filter(self.has_any, (SUM, NORM)):
            results[self.reduces == code] = np.nan
        if _is_all_nan(self.lows):
            return self._replace(lows=results, highs=results)
        return self._replace(lows=np.fmin(self.lows, results), highs=np.fmax(self.highs, results))


def is_repeated(field: NDArray[Any]) -> bool:
    """Whether the array is a view that repeats one item. Weights and ranks usually are."""
    return field.strides == (0,) and len(field) > 0


def repeated(item: bytes, dtype: DTypeLike, count: int) -> NDArray[Any]:
    """Return a read-only view that repeats an item. `np.broadcast_to` takes ten times as long."""
    return np.ndarray(count, dtype, item, strides=[0])


class Grouping:
    """Says into which of `count` merged rows each row goes. Every merged row needs at least one."""

    def __init__(self, targets: Ints, count: int) -> None:
        self.count = count
        self._targets = targets

    def targets(self, rows: Ints) -> Ints:
        return self._targets[rows]

    def reduce(self, function: np.ufunc, values: NDArray[Any], initial: float) -> NDArray[Any]:
        """Apply `function` to the values of each merged row, in their order."""
        result = np.full(self.count, initial, values.dtype)
        function.at(result, self._targets, values)
        return result


class RegularGrouping(Grouping):
    """The usual and much faster case: each of some groups merges the same number of parts with equal keys."""

    def __init__(self, groups: int, parts: int, keys: int) -> None:
        self.count = groups * keys
        self._shape = groups, parts, keys

    def targets(self, rows: Ints) -> Ints:
        _, parts, keys = self._shape
        return rows // (parts * keys) * keys + rows % keys

    def reduce(self, function: np.ufunc, values: NDArray[Any], initial: float) -> NDArray[Any]:
        if is_repeated(values):
            merged = function.accumulate(values[: self._shape[1]], dtype=values.dtype)[-1:]
            return repeated(merged.tobytes(), values.dtype, self.count)
        return np.asarray(function.reduce(values.reshape(self._shape), axis=1)).ravel()


@np.errstate(all="ignore")
def merge_rows(rows: Rows, grouping: Grouping) -> Rows:
    """Merge the rows of each group, in their order. The rows of a group must have the same reduction."""
    reduces = grouping.reduce(np.maximum, rows.reduces, 0)
    weights = grouping.reduce(np.add, rows.weights, 0)
    ranks = grouping.reduce(np.minimum, rows.ranks, np.inf)
    # The other fields are changed below, so they cannot be views that repeat one item.
    is_integer = _writable(grouping.reduce(np.minimum, rows.is_integer.view(np.uint8), 1)).view(bool)
    values = _writable(grouping.reduce(np.add, rows.values, 0))
    lows = highs = repeated(_NAN, np.float64, grouping.count)
    if not _is_all_nan(rows.lows):
        lows = _writable(grouping.reduce(np.fmin, rows.lows, np.nan))
        highs = _writable(grouping.reduce(np.fmax, rows.highs, np.nan))
        (agree,) = (lows == highs).nonzero()
        lows[agree] = highs[agree] = np.nan
    merged = Rows(reduces, is_integer, values, weights, ranks, lows, highs, {})
    if rows.has_any(MIN, MAX, LAST, GIVEN):
        picked = np.flatnonzero((rows.reduces > SUM) & (rows.reduces != NORM))
        _pick_values(rows.select(picked), grouping.targets(picked), merged)
    if rows.has_integers:
        integers = np.flatnonzero(rows.is_integer)
        sizes = np.bincount(grouping.targets(integers), abs(rows.values[integers]), grouping.count)
        if (may_be_rounded := sizes >= MAX_EXACT_INTEGER).any():
            _merge_exactly(rows, grouping.targets(np.arange(len(rows.values))), may_be_rounded, merged)
    return merged


def _item_bytes(field: NDArray[Any]) -> bytes:
    """Return the bytes of the items, or of the one item that the array repeats."""
    return (field[:1] if is_repeated(field) else field).tobytes()


def _is_all_nan(field: Floats) -> bool:
    return not len(field) or (math.isnan(field[0]) and (is_repeated(field) or bool(np.isnan(field).all())))


def _writable(field: NDArray[Any]) -> NDArray[Any]:
    return field if field.flags.writeable else field.copy()


def _pick_values(rows: Rows, targets: Ints, merged: Rows) -> None:
    """Set the merged values of min, max and last. Non-finite values are added, so that none is hidden."""
    scores = np.select([rows.reduces == MIN, rows.reduces == MAX], [rows.values, -rows.values], rows.ranks)
    order = np.lexsort((-scores, targets))  # by target, with the lowest score last; the latest, if equal
    winners = order[np.r_[np.diff(targets[order]) != 0, True]]
    nonfinite = np.bincount(targets, np.where(np.isfinite(rows.values), 0, rows.values))[targets[winners]]
    merged.values[targets[winners]] = np.where(nonfinite == 0, rows.values[winners], nonfinite)
    merged.is_integer[targets[winners]] = rows.is_integer[winners] & (nonfinite == 0)


def _merge_exactly(rows: Rows, targets: Ints, is_wanted: Flags, merged: Rows) -> None:
    """Set the wanted merged values with Python's integers, which have any size."""
    totals = defaultdict(list)
    for row in np.flatnonzero(is_wanted[targets]).tolist():
        totals[int(targets[row])].append(rows.total(row))
    for target, parts in totals.items():
        value = functools.reduce(Total.merge, parts).value
        merged.values[target], merged.is_integer[target] = value, isinstance(value, int)
        if isinstance(value, int) and abs(value) > MAX_EXACT_INTEGER:
            merged.large_integers[target] = value
