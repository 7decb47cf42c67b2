"""Which rank sends its reports to which."""

from collections.abc import Iterator

FAN_IN = 16
_USUAL_NODE_SIZE = 8


class Tree:
    """A node's ranks report to its first, every 16 such leaders to their first, and so on up to rank 0.

    Each rank works it out alone, so it may depend only on figures that are the same on all of them.
    """

    def __init__(self, size: int, nodes: int | None = None) -> None:
        self.size = size
        node_size = size // nodes if nodes and size % nodes == 0 else _USUAL_NODE_SIZE
        # Each level's leaders are the multiples of its span. A large node has several.
        span = next((part for part in range(FAN_IN, 1, -1) if node_size % part == 0), FAN_IN)
        self._spans = [span]
        while self._spans[-1] < size:
            self._spans.append(self._spans[-1] * FAN_IN)

    def parent(self, rank: int) -> int:
        return next((rank - rank % span for span in self._spans if rank % span), 0)

    def children(self, rank: int) -> list[int]:
        levels = list(zip([1, *self._spans], self._spans, strict=False))[: self.height(rank)]
        return [
            child for gap, span in levels for child in range(rank + gap, min(rank + span, self.size), gap)
        ]

    def height(self, rank: int) -> int:
        """The number of levels at which `rank` is a leader."""
        return sum(rank % span == 0 for span in self._spans)

    def leaders(self, rank: int) -> Iterator[int]:
        """The ranks between `rank` and rank 0."""
        while rank := self.parent(rank):
            yield rank
