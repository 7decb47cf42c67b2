"""Keeps what each rank has lately gathered about itself, to explain findings with."""

from collections import defaultdict, deque
from collections.abc import Sequence

from distlog.diagnosis.evidence import explain, peers_of
from distlog.record import codec
from distlog.record.entries import Finding
from distlog.record.messages import Report, Stay
from distlog.record.timings import Timings

_REPORTS = 48  # 24 s
_MOST_HEARD = 32  # of a finding's ranks, and of their peers
_decode_stays = codec.decoder(list[Stay])
_decode_vitals = codec.decoder(dict[str, float])


class Witness:
    def __init__(self) -> None:
        self._stays: defaultdict[int, deque[bytes]] = defaultdict(lambda: deque(maxlen=_REPORTS))
        self._vitals: dict[int, bytes] = {}

    def note(self, rank: int, report: Report) -> None:
        if report.stays:
            self._stays[rank].append(report.stays)
        if report.vitals:
            self._vitals[rank] = report.vitals

    def explain(self, finding: Finding, timings: Timings) -> Finding:
        heard = [
            *_some(finding.ranks),
            *_some(peers_of(finding, timings) if finding.ranks else timings.ranks),
        ]
        stays = {rank: [stay for some in self._stays[rank] for stay in _decode_stays(some)] for rank in heard}
        vitals = {rank: _decode_vitals(self._vitals[rank]) for rank in heard if rank in self._vitals}
        return explain(finding, timings, stays, vitals)


def _some(ranks: Sequence[int]) -> Sequence[int]:
    return ranks[:: (len(ranks) - 1) // _MOST_HEARD + 1 or 1]
