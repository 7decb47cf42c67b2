"""The phase that the training thread is in, from moment to moment."""

import time

import torch

from distlog.profiling.caller import caller
from distlog.profiling.clocks import CudaClock, Lap

_MAX_UNSETTLED = 1024


class Timeline:
    """Books every moment to exactly one phase, the innermost open one, so a lap adds up to its wall time."""

    def __init__(self) -> None:
        self.device: torch.device | None = None
        self.changes = 0
        # This step's exceptions, by id, and the innermost phase that each left.
        self.raised_in: dict[int, str] = {}
        # Work on other threads or in a forked worker overlaps the step, and is no part of its time.
        self.thread = caller.thread
        self._gpu: CudaClock | None = None
        self._booked_until = time.perf_counter()
        self._lap = Lap()
        self._spans: list[tuple[str, object]] = [("other", self)]  # each open phase, and who entered it

    @property
    def phase(self) -> str:
        return self._spans[-1][0]

    def on_training_thread(self) -> bool:
        return caller.thread is self.thread

    def enter(self, phase: str, owner: object) -> None:
        self._book(self._spans[-1][0])
        self._spans.append((phase, owner))

    def enter_nested(self, *spans: tuple[str, object]) -> None:
        """Enter each phase for its owner, with one reading of the clock."""
        self._book(self._spans[-1][0])
        self._spans += spans

    def leave(self, owner: object, *, to: str | None = None) -> None:
        """Close the latest span that `owner` entered, if there is one, or let it go on in the phase `to`."""
        spans = self._spans
        index = len(spans) - 1
        while index and spans[index][1] != owner:
            index -= 1
        if index:
            self._book(spans[-1][0])
            spans[index : index + 1] = [(to, owner)] if to else ()

    def claim(self, phase: str) -> None:
        """Book the time since the latest change to `phase`, unless an open phase has it."""
        self._book(self.phase if len(self._spans) > 1 else phase)

    def is_open(self, owner: object) -> bool:
        for _, other in self._spans:  # noqa: SIM110 - `any` and a generator take three times as long
            if other == owner:
                return True
        return False

    def end_lap(self) -> Lap:
        self._book(self._spans[-1][0])
        if len(self._spans) > 1:  # an exception in backward or in the optimizer leaves its span open
            self._spans[1:] = [span for span in self._spans if isinstance(span[1], Phase)]
        self.thread = caller.thread
        self.raised_in.clear()
        lap, self._lap = self._lap, Lap()
        return lap

    def settle(self) -> None:
        if self._gpu is not None:
            self._gpu.settle()

    def use_gpu(self, device: torch.device) -> None:
        """Keep time on this GPU from now on. The first one named stays."""
        if self.device is None and not torch.cuda.is_current_stream_capturing():
            self._book(self.phase)
            self.device, self._gpu = device, CudaClock(device)

    def _book(self, phase: str) -> None:
        self.changes += 1
        if self._gpu is None:
            now = time.perf_counter()
            self._lap.seconds[phase] += now - self._booked_until
            self._booked_until = now
        else:
            self._gpu.book(self._lap, phase)
            if self._lap.unsettled > _MAX_UNSETTLED and self.on_training_thread():
                self._gpu.settle()


class Phase:
    """A `with` block. It works on the timeline's fields, as each call would add a tenth to its cost."""

    __slots__ = ("_span", "_timeline")

    def __init__(self, timeline: Timeline, name: str) -> None:
        self._timeline = timeline
        self._span = name, self

    def __enter__(self) -> None:
        timeline = self._timeline
        if caller.thread is timeline.thread:
            timeline._book(timeline._spans[-1][0])
            timeline._spans.append(self._span)

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        timeline = self._timeline
        if caller.thread is timeline.thread:
            if error is not None and not isinstance(error, StopIteration):
                timeline.raised_in.setdefault(id(error), self._span[0])
            if timeline._spans[-1] is self._span:
                timeline._book(timeline._spans.pop()[0])
            else:
                timeline.leave(self)
