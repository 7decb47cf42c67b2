"""Names the ranks on which a key first went NaN or infinite."""

from collections import defaultdict
from collections.abc import Iterator

from distlog.record.entries import Finding
from distlog.record.text import name_ranks


class Nonfinite:
    def __init__(self) -> None:
        self._held: defaultdict[tuple[int, str], dict[int, str]] = defaultdict(dict)
        self._said: set[str] = set()

    def add(self, rank: int, step: int, key: str, fault: str) -> None:
        if key not in self._said:
            self._held[step, key][rank] = fault

    def due(self, released: float) -> Iterator[Finding]:
        """Each key once, when every rank has had its say on that step."""
        for step, key in sorted(
            (held for held in self._held if held[0] <= released), key=lambda held: held[0]
        ):
            faults = self._held.pop((step, key))
            if key not in self._said:
                self._said.add(key)
                message = (
                    f"{key!r} is {' or '.join(sorted(set(faults.values())))} on {name_ranks(faults)}, "
                    f"first at step {step}. Look at that step's batch, the learning rate and the loss scale."
                )
                yield Finding("nonfinite", tuple(sorted(faults)), None, step, 0.0, message, {"key": key})
