"""What rank 0 knows of each rank."""

import math
import time
from dataclasses import dataclass

from distlog.record.entries import RankInfo
from distlog.record.messages import Report
from distlog.transport.threads import Deadline
from distlog.transport.uplink import JOIN_SECONDS


@dataclass
class Member:
    next_step: int
    activity: int
    gone: bool = False  # it has closed, or its link has failed


class Roster:
    def __init__(self, world_size: int) -> None:
        self.world_size = world_size
        self.members: dict[int, Member] = {}
        self.info: dict[int, RankInfo] = {}
        self.join_deadline = Deadline(JOIN_SECONDS)
        self.last_activity = time.monotonic()
        self._unlisted: list[RankInfo] = []

    def note(self, rank: int, report: Report) -> None:
        if rank not in self.members or report.activity != self.members[rank].activity or report.steps:
            self.last_activity = time.monotonic()
        self.members[rank] = Member(report.next_step, report.activity, report.closing)
        if report.info is not None:
            self.info[rank] = report.info
            self._unlisted.append(report.info)

    def new_info(self, *, final: bool) -> list[RankInfo]:
        """Held back until every rank has come, so that they are listed in order."""
        if self.expects_more and not final:
            return []
        latest, self._unlisted = {info.rank: info for info in self._unlisted}, []
        return [latest[rank] for rank in sorted(latest)]

    @property
    def absent(self) -> list[int]:
        return [rank for rank in range(self.world_size) if rank not in self.members]

    @property
    def expects_more(self) -> bool:
        return len(self.members) < self.world_size and self.join_deadline.left > 0

    @property
    def running(self) -> list[int]:
        return [rank for rank, member in self.members.items() if not member.gone]

    @property
    def complete_below(self) -> float:
        """No rank that is waited for has anything more to say about the steps below this."""
        if self.expects_more:
            return -math.inf
        return min((self.members[rank].next_step for rank in self.running), default=math.inf)

    def has_passed(self, rank: int, step: int) -> bool:
        return rank in self.members and (self.members[rank].gone or self.members[rank].next_step > step)
