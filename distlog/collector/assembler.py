"""Holds the parts of each step until every rank's is there."""

import time
from dataclasses import dataclass, field

from distlog.record.entries import Step, merge_steps

# How long a step waits for a rank that the others have left behind.
PATIENCE_SECONDS = 20.0
_MAX_BYTES = 32 << 20  # as sent; in memory they take about ten times that


@dataclass
class Pending:
    step: int
    since: float = field(default_factory=time.monotonic)
    parts: list[Step] = field(default_factory=list)
    size: int = 0
    _recorded: int = 0

    def unrecorded(self) -> list[Step]:
        """The parts that the record lacks, as one. The reader merges the entries of a step."""
        if self._recorded == len(self.parts):
            return []
        self.parts[self._recorded :] = [merge_steps(self.parts[self._recorded :])]
        self._recorded = len(self.parts)
        return self.parts[-1:]


class Assembler:
    def __init__(self) -> None:
        self.pending: dict[int, Pending] = {}
        self._size = 0
        self.released = -1

    def add(self, part: Step, size: int) -> None:
        if part.step not in self.pending:
            self.pending[part.step] = Pending(part.step)
        self.pending[part.step].parts.append(part)
        self.pending[part.step].size += size
        self._size += size

    def release(self, complete_below: float, ended_below: float = 0) -> list[Pending]:
        """The steps that will wait no longer, in order. A step comes again if a part of it was late."""
        steps, released = sorted(self.pending), []
        for step in steps:
            # Ranks that train together are never two steps apart, however long one evaluates.
            overdue = step + 2 <= steps[-1] and time.monotonic() - self.pending[step].since > PATIENCE_SECONDS
            overdue &= step >= ended_below  # all have ended it, so it only waits for a GPU
            if step >= complete_below and step > self.released and not overdue and self._size <= _MAX_BYTES:
                break
            released.append(self.pending.pop(step))
            self._size -= released[-1].size
            self.released = max(self.released, step)
        return released
