"""Steps to points. The live collector and the reader share this, so that they cannot disagree."""

from collections.abc import Mapping

from distlog.record.entries import Scalars
from distlog.record.values import Total, merge_by_name


class Window:
    """The steps that make one point. Each key's point stands at the last step at which it was logged."""

    def __init__(self) -> None:
        self._totals: dict[str, Total] = {}
        self._places: dict[str, tuple[int, float]] = {}

    def add(self, step: int, wall_time: float, totals: Mapping[str, Total]) -> None:
        """Add a step, or a part of one. Steps must come in order."""
        self._totals = merge_by_name((self._totals, totals))
        self._places.update(dict.fromkeys(totals, (step, wall_time)))

    def points(self) -> list[Scalars]:
        points = {place: Scalars(*place, {}) for place in sorted(set(self._places.values()))}
        for name, total in self._totals.items():
            points[self._places[name]].values[name] = total.result
        return list(points.values())
