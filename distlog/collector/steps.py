"""Holds the ranks' entries for a step: briefly for the run record, and until it is whole for the sinks."""

import heapq
import itertools
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import TypeVar

from msgspec import Struct, structs

from distlog.collector.ranks import RankTable
from distlog.schema.collectives import to_spans
from distlog.schema.entries import RecordedSteps, Step
from distlog.schema.merging import FOLDING_NOTE, fold_to_size, merge_steps, size_of
from distlog.schema.totals import CACHED_LAYOUTS, Layout, Totals, layout_of, to_rows
from distlog.schema.values import STORED_REDUCTIONS, Histogram, Total
from distlog.utils import threads

# How long the run record waits for a step's other ranks: until the second tick. A kill loses what is waiting.
RECORD_WAIT_SECONDS = 0.7
# How long the sinks wait for a rank that has fallen behind the others, and sends no further step.
STEP_TIMEOUT_SECONDS = 20.0
_MAX_RELEASED_BYTES = 4 << 20  # at a time, so that the links are served in between

Value = TypeVar("Value", Total, Histogram)


class _WaitingStep(Struct, gc=False):
    parts: list[Step]
    size: int
    arrival: float
    end: float  # as a wall time on rank 0's clock


class UnrecordedSteps:
    """Merges the ranks' entries before they are recorded. A reader merges those that come later."""

    def __init__(self, world_size: int) -> None:
        self.note = RecordedSteps(-1, [(0, to_spans(range(world_size)))])
        self.last_recorded = -1
        self.size = 0
        self.oldest_wall_time = math.inf  # when the oldest waiting step ended
        self._waiting: dict[tuple[int, int], _WaitingStep] = {}  # by their first and last step

    def add(self, part: Step, clock_lead: float = 0) -> None:
        """`clock_lead` is how far the sender's clock is known to be ahead of rank 0's."""
        steps, size, end = (part.first_step, part.step), size_of(part), part.wall_time - clock_lead
        if (waiting := self._waiting.get(steps)) is None:
            waiting = self._waiting[steps] = _WaitingStep([], 0, time.monotonic(), math.inf)
        waiting.parts.append(part)
        waiting.size += size
        self.size += size
        if end < waiting.end:
            waiting.end = end
        if end < self.oldest_wall_time:
            self.oldest_wall_time = end

    def release(self, first_unsent: float, ended_by: float = -math.inf) -> list[Step]:
        """Return the steps that are complete or have waited long enough, and all that begin before those.

        A step has also waited long enough if it ended before the wall time `ended_by`.
        """
        arrived_by = (
            math.inf if self.size > threads.LIMIT_BYTES // 2 else time.monotonic() - RECORD_WAIT_SECONDS
        )
        due = [
            last
            for (_, last), waiting in self._waiting.items()
            if last < first_unsent or waiting.arrival < arrived_by or waiting.end < ended_by
        ]
        self.last_recorded, groups = max(self.last_recorded, *due, -1), []
        for first, last in sorted(self._waiting):
            if first > self.last_recorded:
                break
            self.last_recorded, waiting = max(self.last_recorded, last), self._waiting.pop((first, last))
            groups.append(waiting.parts)
            self.size -= waiting.size
        self.oldest_wall_time = min([waiting.end for waiting in self._waiting.values()], default=math.inf)
        return merge_steps(groups)

    def note_if_changed(self, ranks: RankTable) -> list[RecordedSteps]:
        """Return the note of how far each rank's values have been released, unless it is as before."""
        last, by_step = self.last_recorded, defaultdict[int, list[int]](list)
        for rank, state in ranks.items():
            if state.exit_status != "closed":
                by_step[last + 1 if state.next_step > last else state.next_step].append(rank)
        by_step[min(ranks.start_step, last + 1)] += ranks.absent
        spans = [(step, to_spans(members)) for step, members in sorted(by_step.items()) if members]
        previous, self.note = self.note, RecordedSteps(last, spans)
        return [] if self.note == previous else [self.note]


class UnpublishedSteps:
    """Releases steps to the sinks in order, once every rank that still sends steps has sent them."""

    def __init__(self, every: int, warn_once: Callable[[str, str], None]) -> None:
        self.last_released = -1
        self.has_more = False  # the last `release` stopped at its size limit
        self._every = every
        self._warn_once = warn_once
        self._heap: list[tuple[int, int, int, Step]] = []  # first step, a tie-breaker, size, entry
        self._order = itertools.count()
        self._size, self._highest_step = 0, -1
        self._waiting_since = -math.inf, time.monotonic()  # the first unsent step, and since when it is that

    def add(self, parts: Iterable[Step]) -> None:
        for part in parts:
            heapq.heappush(self._heap, (part.first_step, next(self._order), size := size_of(part), part))
            self._size, self._highest_step = self._size + size, max(self._highest_step, part.step)

    def release(self, first_unsent: float, first_unended: int) -> list[list[Step]]:
        """Remove the entries that are due, grouped by point. A step comes again if a rank sends it late."""
        heap, now = self._heap, time.monotonic()
        if not heap or first_unsent != self._waiting_since[0]:
            self._waiting_since = first_unsent, now
        timed_out = now - self._waiting_since[1] > STEP_TIMEOUT_SECONDS
        released, room = [], _MAX_RELEASED_BYTES
        while heap and room > 0:
            group, parts, size, last = [], [], 0, heap[0][0]
            while heap and heap[0][0] <= last:  # a folded step joins all the steps that it spans
                group.append(item := heapq.heappop(heap))
                parts.append(item[3])
                size, last = size + item[2], max(last, item[3].step)
            # Ranks that train together are never two steps apart, however long one of them evaluates. If
            # every rank has ended the step, its values are only waiting for a GPU.
            gives_up = timed_out and first_unended <= last <= self._highest_step - 2
            if not (last < first_unsent or last <= self.last_released or gives_up):
                for item in group:
                    heapq.heappush(heap, item)
                break
            self._size, room = self._size - size, room - size
            self.last_released = max(self.last_released, last)
            released.append(parts)
        self.has_more = room <= 0
        if self._size > threads.LIMIT_BYTES:
            self._fold()
        return released

    def _fold(self) -> None:
        parts, self._heap, self._size = [item[-1] for item in sorted(self._heap)], [], 0
        self.add(fold_to_size(parts, threads.LIMIT_BYTES // 2, self._every))
        text = f"some ranks are far ahead of the others, {FOLDING_NOTE}, in TensorBoard and the other sinks"
        if len(self._heap) < len(parts):
            self._warn_once(text, "folded for a late rank")


class KeyRegistry:
    """Remembers each key's reduction. Only rank 0 can see that two ranks reduce one key differently."""

    def __init__(self, warn_once: Callable[[str, str], None]) -> None:
        self._warn_once = warn_once
        self._reductions: dict[str, str] = {}
        self._first_ranks: dict[str, int] = {}
        self._renamed: dict[Layout, Layout] = {}
        self.keys = self._reductions.keys()

    def is_norm(self, name: str) -> bool:
        return self._reductions.get(name) == "norm"

    def separate(self, step: Step) -> Step:
        """Return the step with each key renamed that was first logged with another reduction."""
        if step.histograms:
            self.rename_conflicts(step.ranks[0], step.histograms)
        layout, arrays = step.totals.layout, step.totals.arrays
        if layout not in self._renamed:
            if len(self._renamed) > CACHED_LAYOUTS:
                self._renamed.clear()
            ranks = to_rows([step.totals]).ranks.astype(int).tolist()
            reductions = map(STORED_REDUCTIONS.__getitem__, layout.reduces)
            names = tuple(map(self._name, layout.names, reductions, ranks))
            self._renamed[layout] = layout if names == layout.names else layout_of(names, layout.reduces)
        renamed = self._renamed[layout]
        return step if renamed is layout else structs.replace(step, totals=Totals(renamed, arrays))

    def rename_conflicts(self, rank: int, values: dict[str, Value]) -> None:
        """As `separate`, for values by name, in place."""
        for name in [name for name, value in values.items() if self._reductions.get(name) != value.reduce]:
            if (new_name := self._name(name, values[name].reduce, rank)) != name:
                values[new_name] = values.pop(name)

    def _name(self, name: str, reduce: str, rank: int) -> str:
        first_reduction = self._reductions.setdefault(name, reduce)
        first_rank = self._first_ranks.setdefault(name, rank)
        if reduce == first_reduction:
            return name
        new_name = f"{name} ({reduce})"
        if "norm" in (reduce, first_reduction):
            source = "run.watch" if reduce == "norm" else "run.log"
            text = f"both run.log and run.watch log {name!r}, so that of {source} is stored as {new_name!r}"
            self._warn_once(text, "a key of run.watch")
            return self._name(new_name, reduce, rank)
        self._warn_once(
            f"rank {first_rank} logs {name!r} as {first_reduction} and rank {rank} as "
            f"{reduce}, which is stored as {new_name!r}: use the same reduce on every rank",
            f"reduction of {name}",
        )
        return self._name(new_name, reduce, rank)
