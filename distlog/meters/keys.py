"""The keys that one rank has logged, and how each is reduced."""

from collections.abc import Collection
from typing import get_args

from distlog.record.values import Reduce

MAX_KEYS = 50_000
MAX_KEY_LENGTH = 500
REDUCTIONS = get_args(Reduce)


class Keys:
    def __init__(self) -> None:
        self._by_kind: dict[str, set[str]] = {kind: set() for kind in (*REDUCTIONS, "histogram")}

    def claim(self, names: Collection[str], kind: str) -> None:
        """Tie `names` to a reduction, or to "histogram". If one is refused, none is claimed."""
        known = self._by_kind[kind]
        if known.issuperset(names):
            return
        new = [name for name in names if name not in known]
        for name in new:
            self._check(name, kind)
        if sum(map(len, self._by_kind.values())) + len(new) > MAX_KEYS:
            raise ValueError(
                f"{new[-1]!r} would pass the limit of {MAX_KEYS:,} keys: keep steps and ids out of key names"
            )
        known.update(new)

    def _check(self, name: object, kind: str) -> None:
        if not isinstance(name, str):
            raise TypeError(f"a key must be a string, not {name!r}")
        if not 0 < len(name) <= MAX_KEY_LENGTH:
            raise ValueError(
                f"the key {name[:40]!r} must have 1 to {MAX_KEY_LENGTH} characters, not {len(name)}"
            )
        if not name.isprintable():
            raise ValueError(f"the key {name!r} has a character that cannot be printed: remove it")
        for earlier, names in self._by_kind.items():
            if name in names:
                raise ValueError(f"{name!r} was logged as {earlier}, and now as {kind}: use a second key")
