"""Names the ranks that raised, died or froze."""

import time
from collections.abc import Iterator
from typing import Any

from distlog.collector.redaction import redact
from distlog.collector.roster import Member, Roster
from distlog.record.entries import Entry, Finding, Line
from distlog.record.messages import Failure, Status
from distlog.record.text import duration, one_line

# Silence may only mean a call that holds the GIL, as loading data or a GPU's libraries can.
_SILENT_SECONDS, _SILENT_AT_START_SECONDS, _LEAST_SILENT_SECONDS = 15.0, 120.0, 3.0


class Losses:
    def __init__(self, roster: Roster, first_step: int, hang_after: float | None) -> None:
        self._roster = roster
        self._first_step = first_step
        self._hang_after = hang_after
        self._first_lost: int | None = None
        self._silent: set[int] = set()

    def raised(self, rank: int, failure: Failure) -> Iterator[Entry]:
        member, summary = self._roster.members[rank], redact(failure.summary)
        member.fate = f"raised at step {member.status.step}"
        what = f"raised {summary} ({failure.place})"
        if failure.from_a_peer:  # it was waiting for a rank that failed, so it is not to blame
            yield Line(
                time.time(), one_line(f"rank {rank} lost a peer at step {member.status.step}, and {what}")
            )
        else:
            evidence = {"cause": "raised", "traceback": [redact(line) for line in failure.traceback]}
            yield self._finding(rank, f"{what} at step {member.status.step}.", evidence, phase=None)
            self._first_lost = rank if self._first_lost is None else self._first_lost

    def disconnected(self, rank: int) -> Iterator[Finding]:
        unheard = Member(self._first_step, Status(self._first_step, "other", 0), time.monotonic())
        member = self._roster.members.setdefault(rank, unheard)
        if member.fate is not None:
            return
        member.fate = f"died at step {member.status.step}"
        advice = (
            "Look for a signal, the out-of-memory killer or a native crash."
            if self._first_lost is None
            else f"Rank {self._first_lost} was lost before it, so the launcher may have ended it."
        )
        self._first_lost = rank if self._first_lost is None else self._first_lost
        text = f"ended without closing, last seen {_whereabouts(member)}. {advice}"
        yield self._finding(rank, text, {"cause": "died"}, member.status.phase)

    def check(self) -> Iterator[Finding]:
        now = self._roster.now()
        for rank in self._roster.running:
            member = self._roster.members[rank]
            silent = now - member.heard
            if silent > self._limit(member) and rank not in self._silent:
                self._silent.add(rank)
                text = (
                    f"has been silent for {duration(silent)}, last seen {_whereabouts(member)}. It is "
                    "frozen, cut off from the network, or in a call that holds the GIL."
                )
                yield self._finding(rank, text, {"cause": "silent"}, member.status.phase)
            elif silent < 1 and rank in self._silent:
                self._silent.remove(rank)
                yield Finding(
                    "recovered", (), None, member.status.step, 0.0, f"rank {rank} is back.", {"rank": rank}
                )

    def _limit(self, member: Member) -> float:
        limit = _SILENT_SECONDS if member.next_step > self._first_step else _SILENT_AT_START_SECONDS
        return limit if self._hang_after is None else max(min(limit, self._hang_after), _LEAST_SILENT_SECONDS)

    def _finding(self, rank: int, text: str, evidence: dict[str, Any], phase: str | None) -> Finding:
        host = f" ({self._roster.info[rank].host})" if rank in self._roster.info else ""
        step = self._roster.members[rank].status.step
        return Finding(
            "lost_rank", (rank,), phase, step, 1.0, one_line(f"rank {rank}{host} {text}"), evidence
        )


def _whereabouts(member: Member) -> str:
    status = member.status
    return f"in {status.phase} at step {status.step}" + (f" ({status.halt.place})" if status.halt else "")
