"""Decides whether a job is healthy, for the closing summary and for every report."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from msgspec.structs import replace

from distlog.collector.account import HEARTBEAT_TIMEOUT_SECONDS, last_sign_of_life
from distlog.diagnosis.goodput import Goodput
from distlog.diagnosis.own_work import MIN_LOST_SECONDS
from distlog.diagnosis.straggler import SHORTEST_WINDOW
from distlog.diagnosis.wording import CANNOT_TELL, in_phase
from distlog.record.history import History
from distlog.schema.entries import Finding, RankStatus
from distlog.schema.findings import get_kind, is_recovery, open_failures
from distlog.schema.timings import Timings, first_steady_step
from distlog.utils.text import duration, format_count, format_ranks, one_line

MAX_LOST_SHARE = 0.2
# Every job has to start once, and that would be most of the time of a short one.
NORMAL_STARTUP_SECONDS = 60.0
_RECORDING_DELAY_SECONDS = 2.0
_RECENT_STEPS, _MAX_POSITIONS, _MAX_LISTED_RANKS = 50, 4, 8


class Verdict(NamedTuple):
    # `findings` means that there is nothing to say beyond the findings.
    status: Literal["healthy", "stopped", "failed", "findings", "wasteful", "unknown"]
    title: str
    text: str

    @property
    def sentences(self) -> str:
        return f"{self.title}. {self.text}".rstrip()


def verdict_of(history: History, goodput: Goodput, findings: Sequence[Finding], *, stopped: bool) -> Verdict:
    """A job is healthy only if it ended well or is running, was long enough to judge, and lost little.

    `stopped` is the result of `has_stopped`.
    """
    if history.start is None:
        return Verdict("unknown", "No verdict", "This folder has no step times from distlog, only curves.")
    faults = [finding for finding in findings if not is_recovery(finding)]
    if problem := _how_it_stopped(history, stopped=stopped):
        later = goodput.folders[goodput.folders.index(str(history.folder)) + 1 :]
        restart = f" The job was restarted in {one_line(Path(later[0]).name)}." if later else ""
        return problem._replace(text=(problem.text + restart).lstrip())
    has_findings = Verdict("findings", f"The job has {format_count(len(faults), 'finding')}", "")
    # A spike does not explain a stall or lost time, so it must not hide them.
    if any(get_kind(fault.kind).effect != "disturbs_training" for fault in faults):
        return has_findings
    if stall := _stall_seconds(history, goodput):
        text = f"The job is still running, and no cause has been found yet. {_positions(history)}"
        return Verdict("unknown", f"No step has finished for {duration(stall)}", text.rstrip())
    if not goodput.steps:
        return Verdict("unknown", "No step times to judge", "No step has finished, or none was timed.")

    excused = min(goodput.first_startup_seconds, NORMAL_STARTUP_SECONDS)
    lost = goodput.wall_seconds - goodput.productive_seconds
    if lost - excused > max(MAX_LOST_SHARE * (goodput.wall_seconds - excused), MIN_LOST_SECONDS):
        title = f"The job lost {goodput.share(lost):.0%} of its time"
        return Verdict("wasteful", title, f"The largest losses: {describe_losses(goodput, 3)}.")
    if faults:
        return has_findings
    if min(goodput.steps, sum(map(len, history.step_ranges))) <= SHORTEST_WINDOW:
        text = f"At least {SHORTEST_WINDOW + 1} steps are needed to look for a slow rank."
        return Verdict("unknown", "Too few steps to judge", text)
    has_peers = history.start.world_size > 1
    if has_peers and any(info.hidden_waits for info in history.info.values()):
        return Verdict(
            "unknown", "Cannot tell whether a rank is slow", f"No fault was found, but {CANNOT_TELL}."
        )
    if goodput.missing_attempts:
        text = f"No fault was found, but {describe_missing_attempts(goodput)}."
        return Verdict("unknown", "Part of the job is not known", text)
    title = "The job is healthy" + ("" if history.ended else " so far")
    if has_peers:
        text = "No findings: no rank is slower than its peers, and the job has not slowed down."
        return Verdict("healthy", title, text)
    return Verdict(
        "healthy", title, "The job has not slowed down. Its one rank has no peer to be compared with."
    )


def stall_threshold(recent: Timings) -> float:
    """Return the seconds without a recorded step after which a running job is stalled.

    A step on a GPU is sent during the next one, and any step takes a moment to reach the record.
    """
    return 2 * float(np.fmax.reduce(recent.wall, axis=None, initial=0)) + _RECORDING_DELAY_SECONDS


def describe_goodput(goodput: Goodput, max_causes: int | None = None) -> str:
    """Return a phrase such as "61% of 2m46s (lost: startup 30%, data 9%)"."""
    losses = describe_losses(goodput, max_causes)
    phrase = f"{goodput.share(goodput.productive_seconds):.0%} of {duration(goodput.wall_seconds)}"
    return f"{phrase} (lost: {losses})" if losses else phrase


def describe_losses(goodput: Goodput, max_causes: int | None = None) -> str:
    losses = goodput.losses()[:max_causes]
    return ", ".join(f"{cause} {goodput.share(seconds):.0%}" for cause, seconds in losses)


def describe_missing_attempts(goodput: Goodput) -> str:
    count = format_count(goodput.missing_attempts, "earlier attempt")
    return f"the record of {count} is missing: it was moved or deleted, or was never written"


def describe_status(status: RankStatus, verb: str) -> str:
    """Return a sentence such as "Rank 1 is at train.py:31, in the data phase, in step 7"."""
    line = f"at {status.location}, " if status.location else ""
    return f"{_subject(status.ranks)} {verb} {line}{in_phase(status.phase)}, in step {status.step}."


def _how_it_stopped(history: History, *, stopped: bool) -> Verdict | None:
    if stopped:
        text = f"Rank 0 was killed or is frozen, or this folder was copied mid-run. {_positions(history)}"
        return Verdict("stopped", "The job stopped without closing its run", text.rstrip())
    if not history.ended:
        return None
    attempt = history.attempts[-1]
    interrupted = attempt.last_heartbeat().interrupted
    if open_failures(attempt.notes_of(Finding), interrupted=interrupted):
        return Verdict("failed", "The job ended after a failure", "")
    if interrupted:
        text = "Rank 0 closed its run because of an exception, such as KeyboardInterrupt."
        return Verdict("failed", "The job was interrupted", text)
    return None


def _stall_seconds(history: History, goodput: Goodput) -> float:
    """Return for how long a running job has finished no step, if that is unusually long."""
    if history.ended or history.start is None or not goodput.steps:
        return 0.0
    seconds = last_sign_of_life(history) - max(history.end_time() or 0, history.start.wall_time)
    if seconds <= HEARTBEAT_TIMEOUT_SECONDS:  # a shorter stall does not change the verdict on a whole job
        return 0.0
    recent = history.recent_timings(_RECENT_STEPS)
    if (own := recent.since(history.start.start_step)).steps:  # until then, the earlier attempts' steps count
        recent = own
    steady = recent.since(first_steady_step(history.start.start_step))
    return seconds if seconds > stall_threshold(steady if steady.steps else recent) else 0.0


def _positions(history: History) -> str:
    """Say where each rank last was: at a line of code if it had stalled or ended, or else after a step."""
    assert history.start is not None
    recent = history.recent_timings(_RECENT_STEPS).since(history.start.start_step)
    last_steps = {
        rank: recent.steps[np.flatnonzero(finished)[-1]]
        for rank, finished in zip(recent.ranks, recent.wall.T > 0, strict=True)
        if finished.any()
    }
    sentences, others = [], set(range(history.start.world_size))
    statuses = history.attempts[-1].last_heartbeat().statuses or []
    for status in sorted(statuses, key=lambda status: status.state in ("waiting", "followed")):
        # A rank that has finished the status's step has moved on since that heartbeat.
        ranks = [rank for rank in status.ranks if last_steps.get(rank, -1) < status.step]
        if ranks and status.state != "absent":
            verb = (
                ("was" if len(ranks) == 1 else "were")
                + " last seen"
                + " waiting" * (status.state == "waiting")
            )
            sentences.append(describe_status(replace(status, ranks=ranks), verb))
            others -= {*ranks}
    by_step = defaultdict(list)
    for rank in others:
        by_step[last_steps.get(rank, -1)].append(rank)
    for step, ranks in sorted(by_step.items()):
        where = f"last finished step {step}" if step >= 0 else "had reported no recent step"
        sentences.append(f"{_subject(ranks)} {where}.")
    more = ["distlog top lists the other ranks."] * (len(sentences) > _MAX_POSITIONS)
    return one_line(" ".join(sentences[:_MAX_POSITIONS] + more))


def _subject(ranks: list[int]) -> str:
    return format_ranks(ranks).capitalize() if len(ranks) <= _MAX_LISTED_RANKS else f"{len(ranks)} ranks"
