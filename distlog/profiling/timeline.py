"""The phase that the training thread is in, from moment to moment."""

import os
import threading
from typing import NamedTuple

import torch

from distlog.profiling.clocks import CudaClock, HostClock, Lap

_MAX_UNSETTLED = 1024


class _Span(NamedTuple):
    phase: str
    owner: object
    outlasts_step: bool


class Timeline:
    """Books every moment to exactly one phase, the innermost open one, so a lap adds up to its wall time."""

    def __init__(self) -> None:
        self.device: torch.device | None = None
        self.changes = 0
        self.raised_in: dict[
            int, str
        ] = {}  # this step's exceptions, by id, and the innermost phase each left
        self._clock: HostClock | CudaClock = HostClock()
        self._lap = Lap()
        self._spans: list[_Span] = []
        self._thread = threading.get_ident(), os.getpid()

    @property
    def phase(self) -> str:
        innermost = self._spans[-1:]
        return innermost[0].phase if innermost else "other"

    def on_training_thread(self) -> bool:
        """Work on other threads or in a forked worker overlaps the step, and is no part of its time."""
        return (threading.get_ident(), os.getpid()) == self._thread

    def enter(self, phase: str, owner: object, *, outlasts_step: bool = False) -> None:
        self._book()
        self._spans.append(_Span(phase, owner, outlasts_step))

    def leave(self, owner: object) -> None:
        """Close the latest span that `owner` entered, if there is one."""
        for index in range(len(self._spans) - 1, -1, -1):
            if self._spans[index].owner == owner:
                self._book()
                del self._spans[index]
                return

    def claim(self, phase: str) -> None:
        """Book the time since the latest change to `phase`, unless an open phase has it."""
        self._book(None if self._spans else phase)

    def is_open(self, owner: object) -> bool:
        return any(span.owner == owner for span in self._spans)

    def end_lap(self) -> Lap:
        self._book()
        # An exception in backward or in the optimizer leaves its span open.
        self._spans = [span for span in self._spans if span.outlasts_step]
        self._thread = threading.get_ident(), os.getpid()
        self.raised_in.clear()
        lap, self._lap = self._lap, Lap()
        return lap

    def settle(self) -> None:
        self._clock.settle()

    def use_gpu(self, device: torch.device) -> None:
        """Keep time on this GPU from now on. The first one named stays."""
        if self.device is None and not torch.cuda.is_current_stream_capturing():
            self._book()
            self.device, self._clock = device, CudaClock(device)

    def _book(self, phase: str | None = None) -> None:
        self.changes += 1
        self._clock.book(self._lap, phase or self.phase)
        if self._lap.unsettled > _MAX_UNSETTLED and self.on_training_thread():
            self.settle()
