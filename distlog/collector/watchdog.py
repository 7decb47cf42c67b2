"""Notices a job that has stopped moving. It reports, and never intervenes."""

import statistics
from collections import deque
from collections.abc import Iterator

from distlog.collector.roster import Roster
from distlog.diagnosis.hang import explain_hang
from distlog.diagnosis.stats import slowest
from distlog.record.entries import Finding, Start
from distlog.record.messages import Status
from distlog.record.text import duration, name_ranks
from distlog.record.timings import Timings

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
        self._latest: deque[float] = deque(maxlen=5)
        self._hang: Finding | None = None
        self._hung_since = 0.0
        self._hung_steps: dict[int, int] = {}

    @property
    def usual_step(self) -> float:
        return statistics.median_low(self._latest or [0.0])

    def add(self, timings: Timings) -> None:
        for step, seconds in zip(timings.steps, slowest(timings.wall).tolist(), strict=True):
            if step % 100 == 0:
                self._longest.append(0.0)
            self._longest[-1] = max(self._longest[-1], seconds)
            self._latest.append(seconds)
            self._steps_done = step + 1

    def check(self, *, final: bool = False) -> Iterator[Finding]:
        roster = self._roster
        now = roster.now()
        if self._hang is not None:
            yield from self._recovery(self._hang, now)
        elif not final and (still := now - roster.last_progress) >= _STACK_SECONDS and still >= self._limit():
            yield from self._explain(still, now)

    def _explain(self, still: float, now: float) -> Iterator[Finding]:
        roster = self._roster
        present: dict[int, Status] = {}
        lost: dict[int, str] = {}
        # Later, a rank that is absent may just not be logging.
        away = {} if roster.training_began else dict.fromkeys(roster.absent, "never called distlog.init")
        for rank, member in roster.members.items():
            status = member.status
            if member.fate is None and now - member.heard < _STACK_SECONDS:
                present[rank] = status
            elif member.fate is None and roster.silence(rank, now) < _STACK_SECONDS:
                return  # it may yet get round its leader
            elif member.fate is None:
                lost[rank] = f"fell silent in {status.phase} at step {status.step}"
            elif member.fate != "followed":
                # A rank that the job has gone on without is no likelier a cause than one that finished.
                (lost if rank in roster.culprits else away)[rank] = f"{member.fate} at step {status.step}"
        if present and all(status.halt for status in present.values()):
            self._hang, self._hung_since = explain_hang(still, present, lost, away), roster.last_progress
            self._hung_steps = {rank: status.step for rank, status in present.items()}
            roster.blame(self._hang.ranks)
            yield self._hang

    def _recovery(self, hang: Finding, now: float) -> Iterator[Finding]:
        """Only a step that ends counts: a rank that times out also moves, on its way out."""
        members = self._roster.members
        if any(members[rank].status.step > step for rank, step in self._hung_steps.items()):
            self._hang, self._roster.culprits = None, ()
            held_up = f", held up by {name_ranks(hang.ranks)}" if hang.ranks else ""
            seconds = now - self._hung_since
            message = f"the job moves again after {duration(seconds)} at step {hang.step}{held_up}."
            yield Finding("recovered", (), None, hang.step, 0.0, message, {"seconds": seconds})

    def _limit(self) -> float:
        if self._hang_after is not None:
            return self._hang_after
        in_loop = self._start.start_step + 1 < self._steps_done < (self._start.total_steps or 2**62)
        limit = max(
            _LEAST_SECONDS if in_loop else _OUTSIDE_THE_LOOP_SECONDS, _LONGEST_STEPS * max(self._longest)
        )
        halts = (self._roster.members[rank].status.halt for rank in self._roster.running)
        return limit * (_BUSY_FACTOR if any(halt and halt.moving for halt in halts) else 1)
