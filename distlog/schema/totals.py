"""The totals of many keys as arrays, so that a step travels and is stored with no object for each value."""

import functools
import math
import struct
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate, compress, pairwise, repeat
from operator import countOf
from typing import Any

import numpy as np
from msgspec import Struct, structs

from distlog.schema.rows import (
    MAX_EXACT_INTEGER,
    Grouping,
    Ints,
    RegularGrouping,
    Rows,
    is_repeated,
    merge_rows,
    repeated,
)
from distlog.schema.values import STORED_REDUCTIONS, Number, Total

CACHED_LAYOUTS = 64  # a loop logs the same few sets of keys again and again
_ROWS_PER_PASS = 1 << 15  # keeps the arrays of a merge within the CPU's cache
pack_float = struct.Struct("<d").pack
_NAN, _NO_INTEGERS = pack_float(math.nan), b"\0"


class Layout:
    """The names of some keys, and the code of each one's reduction. Compared by identity, which is fast."""

    def __init__(self, names: tuple[str, ...], reduces: bytes) -> None:
        if len(names) != len(reduces):
            raise ValueError("the keys do not match their reductions")
        self.names = tuple(map(str.__str__, names))  # converts a subclass, such as an enum member, to text
        self.reduces = reduces

    @functools.cached_property
    def positions(self) -> dict[str, int]:
        return {name: position for position, name in enumerate(self.names)}

    @functools.cached_property
    def has_repeats(self) -> bool:
        return len(set(self.names)) < len(self.names)


layout_of = functools.lru_cache(CACHED_LAYOUTS)(Layout)


class Arrays(Struct, frozen=True, array_like=True, gc=False):
    """The fields of `Rows` as bytes. Each holds a number for every key, or one that applies to all keys."""

    values: bytes  # float64, as are the next four
    weights: bytes
    ranks: bytes
    lows: bytes = _NAN
    highs: bytes = _NAN
    is_integer: bytes = _NO_INTEGERS  # one byte each
    large_integers: dict[int, int] = {}

    @property
    def float_fields(self) -> tuple[bytes, ...]:
        return self.values, self.weights, self.ranks, self.lows, self.highs


class Totals(Struct, frozen=True, array_like=True, gc=False):
    """What some ranks logged under each of some keys."""

    layout: Layout
    arrays: Arrays

    def __len__(self) -> int:
        return len(self.layout.names)

    @property
    def size(self) -> int:
        """The memory of the arrays, in bytes. Equal values count in full, because a sink expands them."""
        arrays = self.arrays
        per_key = len(arrays.weights) + len(arrays.ranks) + 2 * len(arrays.lows) + len(arrays.is_integer)
        return 8 * len(self.layout.names) + per_key

    @classmethod
    def from_numbers(cls, layout: Layout, values: Sequence[Number], weights: bytes, ranks: bytes) -> "Totals":
        """`values` are weighted sums. `weights` and `ranks` are as in `Arrays`."""
        packed, is_integer, large = struct.pack(f"<{len(values)}d", *values), _NO_INTEGERS, {}
        if countOf(map(type, values), float) < len(values):
            is_integer = shrink(bytes(map(isinstance, values, repeat(int))), 1)
            for position in np.flatnonzero(abs(np.frombuffer(packed, "<f8")) >= MAX_EXACT_INTEGER).tolist():
                if isinstance(value := values[position], int) and abs(value) > MAX_EXACT_INTEGER:
                    large[position] = value
        return cls(layout, Arrays(packed, shrink(weights), shrink(ranks), _NAN, _NAN, is_integer, large))

    @classmethod
    def from_dict(cls, totals: Mapping[str, Total]) -> "Totals":
        layout = layout_of(
            tuple(totals), bytes(STORED_REDUCTIONS.index(one.reduce) for one in totals.values())
        )
        weights = b"".join(pack_float(one.weight) for one in totals.values())
        ranks = b"".join(pack_float(one.rank) for one in totals.values())
        return cls.from_numbers(layout, [one.value for one in totals.values()], weights, ranks)

    def to_dict(self) -> dict[str, Total]:
        return dict(zip(self.layout.names, map(to_rows([self]).total, range(len(self))), strict=True))

    def select(self, names: set[str]) -> "Totals":
        """Return the totals of these keys, all of which must be present."""
        if len(names) == len(self):
            return self
        kept = sorted(map(self.layout.positions.__getitem__, names))
        own_names, reduces = self.layout.names, self.layout.reduces
        layout = layout_of(tuple(own_names[i] for i in kept), bytes(reduces[i] for i in kept))
        return from_rows(to_rows([self]).select(np.array(kept)), [layout])[0]

    def get(self, name: str) -> Total | None:
        if (position := self.layout.positions.get(name)) is None:
            return None
        arrays = self.arrays
        value, weight, rank = (
            struct.unpack_from("<d", field, 8 * position % len(field))[0] for field in arrays.float_fields[:3]
        )
        is_integer = arrays.is_integer[position % len(arrays.is_integer)]
        exact = arrays.large_integers.get(position, int(value) if is_integer else value)
        return Total(STORED_REDUCTIONS[self.layout.reduces[position]], exact, weight, int(rank))


NO_TOTALS = Totals(Layout((), b""), Arrays(b"", b"", b"", b"", b"", b""))


def check_decoded(parts: Sequence[Totals]) -> None:
    """Raise ValueError if totals from a link or a file cannot be merged."""
    for part in parts:
        arrays, count = part.arrays, len(part)
        sizes_fit = {*map(len, arrays.float_fields)} <= {8, 8 * count}
        flags_fit = len(arrays.is_integer) in (1, count)
        if not (sizes_fit and flags_fit and all(0 <= position < count for position in arrays.large_integers)):
            raise ValueError("the values of a step do not match its keys")
    if not (np.frombuffer(b"".join([part.arrays.weights for part in parts]), "<f8") > 0).all():
        raise ValueError("a value has no weight")


def shrink(field: bytes, item_size: int = 8) -> bytes:
    """Return a single item for a field whose items are all equal."""
    first = field[:item_size]
    return first if field.endswith(first) and field.startswith(memoryview(field)[item_size:]) else field


def to_rows(parts: Sequence[Totals]) -> Rows:
    """Concatenate the totals. A key that is in several of `parts` has several rows."""
    counts = [len(part.layout.names) for part in parts]
    starts = [*accumulate(counts, initial=0)]

    def concatenate(pieces: Sequence[bytes], dtype: str, size: int) -> Any:
        if pieces and len(pieces[0]) == size and pieces.count(pieces[0]) == len(pieces):
            return repeated(pieces[0], dtype, starts[-1])
        if size in map(len, pieces):
            pieces = [one * n if len(one) == size else one for one, n in zip(pieces, counts, strict=True)]
        return np.frombuffer(b"".join(pieces), dtype)

    *fields, flags, exact = [*zip(*[structs.astuple(part.arrays) for part in parts], strict=True)] or [()] * 7
    with_large = compress(zip(starts, exact, strict=False), exact)
    large = {start + position: value for start, own in with_large for position, value in own.items()}
    reduces = concatenate([part.layout.reduces for part in parts], "u1", 1)
    is_integer = concatenate(flags, "?", 1)
    return Rows._make([reduces, is_integer, *(concatenate(pieces, "<f8", 8) for pieces in fields), large])


def from_rows(rows: Rows, layouts: Sequence[Layout]) -> list[Totals]:
    """The inverse of `to_rows`."""
    bounds = [*accumulate([len(layout.names) for layout in layouts], initial=0)]
    spans = [*pairwise(bounds)]
    fields: list[Any] = []
    for field in (*rows.float_fields, rows.is_integer):
        size = field.itemsize
        whole = field[:1].tobytes() if is_repeated(field) else shrink(field.tobytes(), size)
        if len(whole) == size:  # as the weights usually are
            fields.append([whole] * len(spans))
        else:
            fields.append([shrink(whole[size * start : size * end], size) for start, end in spans])
    large: list[dict[int, int]] = [{} for _ in layouts]
    for row, value in rows.large_integers.items():
        index = int(np.searchsorted(bounds, row, "right")) - 1
        large[index][row - bounds[index]] = value
    return list(map(Totals, layouts, map(Arrays, *fields, large)))


def results_of(parts: Sequence[Totals]) -> list[dict[str, Number]]:
    """Return each part's results by key."""
    results = iter(to_rows(parts).results().tolist())
    return [dict(zip(part.layout.names, results, strict=False)) for part in parts]


def merge_totals(groups: Iterable[Sequence[Totals]], *, across_ranks: bool = False) -> list[Totals]:
    """Merge the totals in each group by key, in their order. `across_ranks` also computes the spreads.

    A name that is logged with two reductions stays two keys.
    """
    merged, pending, row_count = list[Totals](), dict[int, list[Totals]](), 0
    for group in groups:
        parts = [part for part in group if part.layout.names]
        if len(parts) > 1 or (parts and parts[0].layout.has_repeats):
            pending[len(merged)] = parts
            for part in parts:
                row_count += len(part.layout.names)
        merged.append(parts[0] if parts else NO_TOTALS)
        if row_count > _ROWS_PER_PASS:
            _merge_pending(pending, merged, across_ranks=across_ranks)
            pending, row_count = {}, 0
    if pending:
        _merge_pending(pending, merged, across_ranks=across_ranks)
    return merged


def _merge_pending(groups: dict[int, list[Totals]], merged: list[Totals], *, across_ranks: bool) -> None:
    """Merge many groups in one pass, because each numpy call has a fixed cost and may release the GIL."""
    signatures = [tuple([part.layout for part in parts]) for parts in groups.values()]
    rows, first = to_rows([part for parts in groups.values() for part in parts]), signatures[0][0]
    # numpy would add the values of a single key in pairs, and not in their order.
    if {*signatures} == {(first,) * len(signatures[0])} and len(first.names) > 1 and not first.has_repeats:
        layouts: Sequence[Layout] = [first] * len(groups)
        grouping: Grouping | None = RegularGrouping(len(groups), len(signatures[0]), len(first.names))
    else:
        layouts, positions = zip(*map(_union, signatures), strict=True)
        *starts, count = accumulate((len(layout.names) for layout in layouts), initial=0)
        grouping = None  # if no key is in two parts, the rows are already right
        if count < len(rows.values):
            grouping = Grouping(np.concatenate(positions) + np.repeat(starts, [*map(len, positions)]), count)
    if grouping:
        rows = merge_rows(rows.with_own_spreads() if across_ranks else rows, grouping)
    for index, totals in zip(groups, from_rows(rows, layouts), strict=True):
        merged[index] = totals


@functools.lru_cache(CACHED_LAYOUTS)
def _union(layouts: tuple[Layout, ...]) -> tuple[Layout, Ints]:
    """Return the layout of all the distinct keys, and the position in it of each key of `layouts`."""
    union, positions = dict[tuple[str, int], int](), {}
    for layout in dict.fromkeys(layouts):
        keys = zip(layout.names, layout.reduces, strict=True)
        positions[layout] = np.array([union.setdefault(key, len(union)) for key in keys], np.int64)
    merged = layout_of(tuple(name for name, _ in union), bytes(code for _, code in union))
    return merged, np.concatenate([positions[layout] for layout in layouts])
