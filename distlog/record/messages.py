"""What a rank and rank 0 say to each other."""

from msgspec import Struct

from distlog.record.entries import RankInfo, Sample, Step
from distlog.record.values import Number, Total


class Query(Struct, frozen=True):
    """A rank's call of `run.all_reduce`."""

    id: int
    step: int
    timeout: float
    totals: dict[str, Total]


class Answer(Struct, frozen=True):
    id: int
    values: dict[str, Number] = {}
    missing: list[int] = []  # the ranks that did not come


class Report(Struct, omit_defaults=True):
    """All that is new on one rank. Sent on a timer, so it is also that rank's heartbeat."""

    next_step: int  # every earlier step has been sent
    activity: int  # changes whenever the training thread logs or moves to another phase
    info: RankInfo | None = None
    steps: list[Step] = []
    lines: list[tuple[int, str]] = []  # (step, text)
    samples: list[Sample] = []
    troubles: list[str] = []
    query: Query | None = None
    closing: bool = False
