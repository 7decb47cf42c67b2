"""The messages between a rank and rank 0. They are never stored, so they can change between releases."""

from msgspec import Struct

from distlog.schema.collectives import CollectiveState, Operation, Span
from distlog.schema.config import ConfigValue
from distlog.schema.entries import RankInfo, Sample, Step
from distlog.schema.media import MAX_ITEM_BYTES, MediaPart
from distlog.schema.totals import check_decoded
from distlog.schema.values import BUCKET_LIMITS, Number, Total
from distlog.utils.gil import share_gil

# Once rank 0 has relaxed the reports, they are this much further apart. Waits for one must allow for that.
EXTRA_REPORT_SECONDS = 0.5


class AllReduceRequest(Struct, frozen=True):
    """A rank's call of `run.all_reduce`, or one round of its call of `run.gather`."""

    id: int
    step: int
    timeout: float
    totals: dict[str, Total]
    location: str = ""  # the line that made the call
    # If some of `totals` stay in `step` even if the rank moves to a later step, these are the others.
    unpinned: dict[str, Total] | None = None
    payload: bytes | None = None  # for `gather`, which passes it to all ranks unread

    @property
    def is_gather(self) -> bool:
        return self.payload is not None

    @property
    def has_pinned_values(self) -> bool:
        return self.unpinned is not None

    def totals_at(self, step: int) -> dict[str, Total]:
        return self.totals if step == self.step or self.unpinned is None else self.unpinned


class JoinRequest(Struct, frozen=True):
    """A rank has run out of inputs in a `Join` block, and asks for the step at which the block ends."""

    id: int
    step: int
    ranks: tuple[Span, ...]  # the members of the block's process group
    has_pinned_values: bool = False  # the rank will send values for `step`, even if it moves to a later one


Request = AllReduceRequest | JoinRequest


class AllReduceResult(Struct, frozen=True):
    """Rank 0's reply to either request, which is the same for every rank that made the call."""

    values: dict[str, Number] = {}
    missing: list[int] = []  # the ranks that did not make the call
    step: int = 0  # the highest step of the ranks that did, at which all of them continue
    payloads: dict[int, bytes] = {}  # for `gather`, by rank


class StallInfo(Struct, frozen=True):
    """Where in the code a training thread is, once it has not called distlog for about a second."""

    stack: list[str]  # outermost first
    location: str  # the innermost line of the user's code
    waiting: bool = False  # in a call that waits for other ranks
    stack_changed: bool = False  # the stack has changed since the previous report
    collectives: int = 0  # how many collectives this rank has issued on the default group
    communicating: bool = False  # `waiting`, and in a call that does nothing else, unlike `backward`


class TrainingStatus(Struct, frozen=True, omit_defaults=True, gc=False):
    """The training thread's state at the time of a report."""

    step: int
    phase: str
    progress: int  # a counter that rises with any activity of the training thread
    stall: StallInfo | None = None
    collectives: CollectiveState | None = None  # None without a process group

    @property
    def pending(self) -> list[Operation]:
        """The operations that the rank is known not to have finished."""
        return (self.collectives and self.collectives.pending) or []


class StackSample(Struct, frozen=True, array_like=True, gc=False):
    """The time that the training thread spent at one line of the user's code, estimated by sampling."""

    step: int
    phase: str
    line: str
    seconds: float
    is_sync: bool = False  # whether the line has a call that waits for the GPU, such as `.item()`
    # If set, the name of another thread that was at this line, and kept the GIL from the training thread.
    thread: str = ""
    is_sparse: bool = False  # taken at a fifth of the full rate, as while the rank is no suspect


class ExceptionInfo(Struct, frozen=True):
    """The exception that ends a rank."""

    summary: str
    location: str
    phase: str | None
    traceback: list[str]
    caused_by_peer: bool
    timed_out: bool = False  # a collective, a send or a receive reached its group's timeout


class RankReport(Struct, omit_defaults=True):
    """One rank's data since its last report. Reports are sent on a timer, so they are also heartbeats."""

    next_step: int  # every earlier step has been sent
    status: TrainingStatus
    info: RankInfo | None = None
    steps: list[Step] = []  # on a link, these travel apart from the report, in `Envelope.steps`
    lines: list[tuple[int, str]] = []  # (step, text)
    log_messages: list[tuple[str, str]] = []  # (file and line, text), from `logging`
    config: dict[str, tuple[int, ConfigValue]] = {}  # from `update_config`: each key's step and value
    samples: list[Sample] = []
    internal_warnings: list[str] = []
    all_reduce: AllReduceRequest | None = None
    join: JoinRequest | None = None
    nonfinite: list[tuple[int, str, str]] = []  # (step, key, description), once for each key
    media: list[MediaPart] = []  # on a link, without their contents, which rank 0 asks for
    media_backlog: int | None = None  # the first step of the media that is left for later reports
    is_encoding: bool = False
    refused_media: int = 0  # how many items the rank has refused since its last report
    # An encoded `list[StackSample]` and `dict[str, float]`. Rank 0 decodes them only to explain a finding.
    stack_samples: bytes = b""
    system_metrics: bytes = b""
    closing: bool = False
    failure: ExceptionInfo | None = None

    def check(self, sender: int) -> None:
        """Raise ValueError if the report has valid types but would corrupt the run or break a sink."""
        if not (self.steps or self.info or self.samples or self.media or self.all_reduce):
            return  # as nearly all of a wide job's reports do
        if self.steps or any(entry and entry.rank != sender for entry in (self.info, *self.samples)):
            raise ValueError("it contains another rank's data")
        own = ((sender, sender + 1, 1),)
        if not all(part.ranks == own and 0 <= part.size <= MAX_ITEM_BYTES for part in self.media):
            raise ValueError("its media is another rank's, or too large")
        call = self.all_reduce
        if call and not all(
            one.weight > 0 for one in (*call.totals.values(), *(call.unpinned or {}).values())
        ):
            raise ValueError("a value of its all_reduce has no weight")


def check_steps(steps: list[Step], next_steps: dict[int, int]) -> None:
    """As `RankReport.check`, for steps that came with the reports of the ranks in `next_steps`."""
    check_decoded([step.totals for step in steps])
    ranks, reached = None, 0
    for step in steps:
        if step.ranks != ranks:  # nearly every step has the ranks of the step before
            share_gil(len(ranks := step.ranks))
            if not ranks or not next_steps.keys() >= set(ranks):
                raise ValueError("it contains another rank's data")
            reached = min(map(next_steps.__getitem__, ranks))
        if not 0 <= step.first_step <= step.step < reached:
            raise ValueError(f"it contains step {step.step}, which the rank has not reached")
        for name, histogram in step.histograms.items():
            buckets = histogram.counts.items()
            if not all(0 <= index < len(BUCKET_LIMITS) and count > 0 for index, count in buckets):
                raise ValueError(f"the histogram {name!r} has a bucket out of range")
