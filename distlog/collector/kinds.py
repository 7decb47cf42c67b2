"""Keeps apart what different ranks log under one key in different ways."""

from collections.abc import Callable
from typing import TypeVar

from distlog.record.values import Histogram, Total

Value = TypeVar("Value", Total, Histogram)


class Kinds:
    def __init__(self, complain: Callable[[str, str], None]) -> None:
        self._complain = complain
        self._first: dict[str, tuple[str, int]] = {}

    def __contains__(self, name: object) -> bool:
        return name in self._first

    def separate(self, rank: int, values: dict[str, Value]) -> None:
        """No one call can see this mistake, and merging would give a wrong number: rename the key."""
        for name, value in list(values.items()):
            kind = value.reduce if isinstance(value, Total) else "histogram"
            first_kind, first_rank = self._first.setdefault(name, (kind, rank))
            if kind != first_kind:
                renamed = f"{name} ({kind})"
                values[renamed] = values.pop(name)
                self._complain(
                    f"rank {first_rank} logs {name!r} as {first_kind} and rank {rank} as {kind}, "
                    f"which goes to {renamed!r}: use the same reduce on every rank",
                    f"kind of {name}",
                )
