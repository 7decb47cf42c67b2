"""Notices a job that has stopped moving. It reports, and never intervenes."""

from collections import deque
from collections.abc import Iterator

from distlog.collector.roster import Roster
from distlog.diagnosis.hang import explain_hang
from distlog.record.entries import Finding, Start, Step
from distlog.record.text import duration, name_ranks

_LEAST_SECONDS = 60.0
_LONGEST_STEPS = 3
# Before the first step and after the last, a script may do anything.
_OUTSIDE_THE_LOOP_SECONDS = 900.0
# A stack that keeps changing is likelier a long computation than an endless loop.
_BUSY_FACTOR = 5
# By then each rank has had time to send its stack, and one that has not is silent.
_STACK_SECONDS = 2.5


class Watchdog:
    def __init__(self, roster: Roster, start: Start, hang_after: float | None) -> None:
        self._roster = roster
        self._start = start
        self._hang_after = hang_after
        self._steps_done = start.start_step
        # The longest step of each of the latest hundreds, so that one past hang does not blunt it for ever.
        self._longest: deque[float] = deque([0.0], maxlen=100)
        self._hang: Finding | None = None
        self._hung_since = 0.0

    @property
    def longest_step(self) -> float:
        return max(self._longest)

    def add(self, step: Step) -> None:
        if step.step % 100 == 0:
            self._longest.append(0.0)
        if step.times and self._steps_done > self._start.start_step:  # the first holds the start-up
            seconds = max(map(sum, zip(*step.times.values(), strict=True))) / 1e6
            self._longest[-1] = max(self._longest[-1], seconds)
        self._steps_done = step.step + 1

    def check(self) -> Iterator[Finding]:
        roster = self._roster
        now = roster.now()
        if self._hang is not None:
            if roster.last_progress > self._hung_since + self._hang.evidence["seconds"]:
                yield from self._recovery(self._hang, now)
            return
        still = now - roster.last_progress
        present = {
            rank: member.status
            for rank in roster.running
            if now - (member := roster.members[rank]).heard < _STACK_SECONDS
        }
        if still < max(self._limit(), _STACK_SECONDS) or not present:
            return
        missing = {
            rank: member.fate or f"fell silent in {member.status.phase} at step {member.status.step}"
            for rank, member in roster.members.items()
            if rank not in present
        }
        if not roster.training_began:  # later, a rank that is absent may just not be logging
            missing |= dict.fromkeys(roster.absent, "never called distlog.init")
        self._hang, self._hung_since = explain_hang(still, present, missing), roster.last_progress
        self._places = {rank: (status.step, status.phase) for rank, status in present.items()}
        yield self._hang

    def _recovery(self, hang: Finding, now: float) -> Iterator[Finding]:
        """Only a step that ends counts: a rank that times out also moves, on its way out."""
        members = self._roster.members
        if any(members[rank].status.step > step for rank, (step, _) in self._places.items()):
            self._hang = None
            held_up = f", held up by {name_ranks(hang.ranks)}" if hang.ranks else ""
            seconds = now - self._hung_since
            message = f"the job moves again after {duration(seconds)} at step {hang.step}{held_up}."
            yield Finding("recovered", (), None, hang.step, 0.0, message, {"seconds": seconds})

    def _limit(self) -> float:
        if self._hang_after is not None:
            return self._hang_after
        in_loop = self._start.start_step + 1 < self._steps_done < (self._start.total_steps or 2**62)
        limit = max(
            _LEAST_SECONDS if in_loop else _OUTSIDE_THE_LOOP_SECONDS, _LONGEST_STEPS * self.longest_step
        )
        halts = (self._roster.members[rank].status.halt for rank in self._roster.running)
        return limit * (_BUSY_FACTOR if any(halt and halt.moving for halt in halts) else 1)
