"""Keeps apart what different ranks log under one key in different ways."""

from collections.abc import Callable
from typing import TypeVar

from distlog.record.values import Histogram, Total

Value = TypeVar("Value", Total, Histogram)


class Kinds:
    def __init__(self, complain: Callable[[str, str], None]) -> None:
        self._complain = complain
        self._kinds: dict[str, str] = {}
        self._first_ranks: dict[str, int] = {}
        self.keys = self._kinds.keys()

    def separate(self, rank: int, values: dict[str, Value]) -> None:
        """No one call can see this mistake, and merging would give a wrong number: rename the key."""
        kinds = self._kinds
        for name in [name for name, value in values.items() if kinds.get(name) != value.reduce]:
            value = values[name]
            kind, logged_by = value.reduce, value.rank if isinstance(value, Total) else rank
            first_kind, first_rank = (
                kinds.setdefault(name, kind),
                self._first_ranks.setdefault(name, logged_by),
            )
            if kind != first_kind:
                renamed = f"{name} ({kind})"
                values[renamed] = values.pop(name)
                self._complain(
                    f"rank {first_rank} logs {name!r} as {first_kind} and rank {logged_by} as {kind}, "
                    f"which goes to {renamed!r}: use the same reduce on every rank",
                    f"kind of {name}",
                )
