"""The charts of TensorBoard's Custom Scalars tab, in which a slow rank stands out."""

import re
import time
from collections.abc import Iterator, Sequence
from typing import Any

from tensorboardX import summary
from tensorboardX.proto import layout_pb2
from tensorboardX.proto.event_pb2 import Event

from distlog.record.entries import STANDARD_PHASES, Entry, RawEvent, Scalars

_TAG = "custom_scalars__config__"
_SLOWEST_RANK = "time_ms/slowest_rank"
_PHASE_TAG = re.compile(r"time_ms/(.+)/median")


class Layout:
    """Grows with the phases that appear. TensorBoard shows the last layout that a run wrote."""

    def __init__(self) -> None:
        self._tags: set[str] = set()
        self._phases: list[str] = []
        self._users_categories: list[Any] = []  # from a classic writer's `add_custom_scalars`
        self._step = 0
        self._changed = False

    def update(self, entries: Sequence[Entry]) -> Iterator[Any]:
        """The event to write after these entries, if the charts have changed since `written`."""
        for entry in entries:
            if isinstance(entry, Scalars) and not self._tags.issuperset(entry.values):
                self._add_tags(entry)
            elif isinstance(entry, RawEvent) and _TAG.encode() in entry.event:
                self._add_users_layout(Event.FromString(entry.event))
        if self._changed and self._phases:
            message = summary.custom_scalars(self._charts())
            layouts = message.value[0].tensor.string_val
            layouts[0] = layout_pb2.Layout(category=self._users_categories).SerializeToString() + layouts[0]
            yield Event(step=self._step, wall_time=time.time(), summary=message)

    def written(self) -> None:
        self._changed = False

    def _add_tags(self, entry: Scalars) -> None:
        new = [tag for tag in entry.values if tag not in self._tags]
        self._tags.update(new)
        phases = [match[1] for match in map(_PHASE_TAG.fullmatch, new) if match]
        if phases or _SLOWEST_RANK in new:
            self._phases += phases
            self._change(entry.step)

    def _add_users_layout(self, event: Any) -> None:
        for value in event.summary.value:
            if value.tag == _TAG:
                self._users_categories = list(
                    layout_pb2.Layout.FromString(value.tensor.string_val[0]).category
                )
                self._change(event.step)

    def _change(self, step: int) -> None:
        self._changed, self._step = True, max(self._step, step)  # the layout of the highest step counts

    def _charts(self) -> dict[str, dict[str, tuple[str, list[str]]]]:
        charts = {}
        if _SLOWEST_RANK in self._tags:
            # A band of no width, since TensorBoard smooths plain lines, which would blend ranks' numbers.
            charts["Stragglers"] = {"The rank with the most own work": ("Margin", [_SLOWEST_RANK] * 3)}
        standard = [phase for phase in ("step", *STANDARD_PHASES) if phase in self._phases]
        phases = dict.fromkeys([*standard, *sorted(self._phases)])
        charts["Milliseconds a step: the median rank, in a band from the fastest to the slowest"] = {
            phase: ("Margin", [f"time_ms/{phase}/{name}" for name in ("median", "min", "max")])
            for phase in reversed(phases)  # TensorBoard draws the last band first
        }
        return charts
