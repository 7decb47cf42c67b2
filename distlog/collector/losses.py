"""Names the ranks that raised, died or froze."""

import time
from collections.abc import Iterator
from typing import Any

from distlog.collector.crowd import Crowd
from distlog.collector.redaction import redact
from distlog.collector.roster import Member, Roster
from distlog.record.entries import Entry, Finding, Line
from distlog.record.messages import Failure, Status
from distlog.record.text import duration, name_ranks, one_line

# Silence may only mean a call that holds the GIL, as loading data or a GPU's libraries can.
_SILENT_SECONDS, _SILENT_AT_START_SECONDS, _LEAST_SILENT_SECONDS = 15.0, 120.0, 3.0
_WHAT = {"raised": "exited", "died": "ended without closing", "silent": "fell silent"}


class Losses:
    def __init__(self, roster: Roster, first_step: int, hang_after: float | None) -> None:
        self._roster = roster
        self._first_step = first_step
        self._hang_after = hang_after
        self._silent: set[int] = set()
        self._excused: list[Finding] = []
        self.crowd = Crowd()

    def raised(self, rank: int, failure: Failure) -> Iterator[Entry]:
        member = self._roster.members[rank]
        when = (f"in {failure.phase} " if failure.phase else "") + f"at step {member.status.step}"
        what = f"{when} ({failure.place}): {redact(failure.summary)}"
        if failure.from_a_peer:
            member.fate = "followed"
            yield from self.crowd.add(rank, "lost a peer", _line(f"rank {rank} lost a peer {what}"))
        else:
            member.fate = "raised"
            evidence = {"cause": "raised", "traceback": [redact(line) for line in failure.traceback]}
            finding = self._finding(rank, f"raised {what}", evidence, failure.phase)
            # A script's own handler for the launcher's SIGTERM often calls sys.exit.
            if failure.summary.startswith("SystemExit"):
                yield from self._unless_excused(finding)
            else:
                kind = failure.summary.partition(":")[0]
                yield from self.crowd.add(rank, one_line(f"raised {kind} at {failure.place}"), finding)
            self._roster.blame((rank,))

    def disconnected(self, rank: int) -> Iterator[Entry]:
        unheard = Member(self._first_step, Status(self._first_step, "other", 0), time.monotonic())
        member = self._roster.members.setdefault(rank, unheard)
        if member.fate is not None:
            return
        if self._roster.just_woke:
            member.fate = "closed"
            what = "closed or died while rank 0 was unresponsive"
            yield from self.crowd.add(rank, what, _line(f"rank {rank} {what}"))
            return
        member.fate = "died"
        text = (
            f"ended without closing, last seen {_whereabouts(member)}. "
            "Look for a signal, the out-of-memory killer or a native crash."
        )
        if below := self._roster.tree.children(rank):
            text += (
                f" If the launcher ended it, the cause may be {name_ranks(below)}, which report through it."
            )
        yield from self._unless_excused(self._finding(rank, text, {"cause": "died"}, member.status.phase))
        self._roster.blame((rank,))

    def check(self) -> Iterator[Entry]:
        roster = self._roster
        now = roster.now()
        if not roster.culprits:  # the job has gone on, so no launcher was ending it
            excused, self._excused = self._excused, []
            yield from (entry for finding in excused for entry in self._lost(finding))
        for rank, member in roster.members.items():
            silent = now - member.heard
            if silent < _LEAST_SILENT_SECONDS or member.fate or rank in self._silent:
                continue
            if roster.silence(rank, now) > self._limit(member):
                self._silent.add(rank)
                roster.blame((rank,))
                text = (
                    f"has been silent for {duration(silent)}, last seen {_whereabouts(member)}. It is "
                    "frozen, cut off from the network, or in a call that holds the GIL."
                )
                yield from self._lost(self._finding(rank, text, {"cause": "silent"}, member.status.phase))

    def heard(self, rank: int) -> Iterator[Entry]:
        if rank in self._silent:
            self._silent.remove(rank)
            step = self._roster.members[rank].status.step
            back = Finding("recovered", (), None, step, 0.0, f"rank {rank} is back.", {"rank": rank})
            yield from self.crowd.add(rank, "came back", back)

    def _lost(self, finding: Finding) -> Iterator[Entry]:
        return self.crowd.add(finding.ranks[0], _WHAT[finding.evidence["cause"]], finding)

    def _unless_excused(self, finding: Finding) -> Iterator[Entry]:
        """After one rank's failure, launchers and timeouts end the others."""
        (rank,), culprits = finding.ranks, self._roster.culprits
        if not culprits or rank in culprits:
            return self._lost(finding)
        self._roster.members[rank].fate = "followed"
        self._excused.append(finding)
        after = f"after the failure of {name_ranks(culprits)}"
        return self.crowd.add(
            rank, f"ended {after}", _line(f"rank {rank} ended at step {finding.step}, {after}")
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


def _line(text: str) -> Line:
    return Line(time.time(), one_line(text))


def _whereabouts(member: Member) -> str:
    status = member.status
    return f"in {status.phase} at step {status.step}" + (f" ({status.halt.place})" if status.halt else "")
