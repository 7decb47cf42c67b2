"""Works out the current state of a job and of each of its ranks, for `distlog top`."""

from bisect import bisect_left
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from msgspec.structs import replace

from distlog.collector.account import goodput_of, has_stopped, last_sign_of_life
from distlog.collector.verdict import Verdict, stall_threshold, verdict_of
from distlog.diagnosis.goodput import Goodput
from distlog.diagnosis.group_waits import split_waiting
from distlog.diagnosis.own_work import MIN_EXTRA_SECONDS, SEVERITY_THRESHOLDS, build_views
from distlog.diagnosis.stats import lower_median, mean
from distlog.diagnosis.two_clocks import ClockMerger
from distlog.record.history import History
from distlog.report.clocks import first_clock
from distlog.schema.entries import STANDARD_PHASES, Finding, RankStatus
from distlog.schema.findings import faults_in, is_recovery, open_findings
from distlog.schema.rows import Floats
from distlog.schema.timings import Timings, first_steady_step

LOST_STATES = ("raised", "died", "silent", "absent")
_RECENT_STEPS = 50
_MAX_METRICS = 100  # more than the two lines of a wide terminal hold


@dataclass
class RankSnapshot:
    """The current state of one rank. Times are mean seconds per step, and "work" is all time but waiting."""

    rank: int
    host: str
    status: RankStatus | None  # None for a rank that is training normally
    last_seen: float  # the wall time of its last heartbeat
    blamed: bool  # whether an unresolved finding names this rank
    phases: dict[str, float] = field(default_factory=dict)  # empty if it finished none of the recent steps
    extra_work: float = 0.0  # its work minus the median rank's
    max_phase_extra: float = 0.0  # the most by which any one of its phases exceeds the median over ranks

    @property
    def state(self) -> str | None:
        return self.status.state if self.status else None


class Snapshot:
    """The state of a job at the wall time `now`, based on its latest start or resume.

    `findings` holds the findings that are still unresolved. Both `findings` and `ranks` are sorted worst
    first.
    """

    def __init__(self, history: History, now: float) -> None:
        start = history.start
        assert start is not None, "a snapshot needs a run that distlog wrote"
        self.name, self.now, self.total_steps = str(history.folder), now, start.total_steps
        losses_first = sorted(history.tags, key=lambda key: "loss" not in key.lower())[:_MAX_METRICS]
        latest = history.last_points(losses_first)
        self.metrics, self.metric_count = {key: latest[key] for key in losses_first}, len(history.tags)

        recent = history.recent_timings(_RECENT_STEPS + 1).since(start.start_step)
        steady = recent.since(first_steady_step(start.start_step))[-_RECENT_STEPS:]
        timed = steady if steady.steps else recent
        last_steps = recent.steps[-1:] or [point.step for point in latest.values()]
        self.steps_done = max([start.start_step, *(step + 1 for step in last_steps)])
        self.steps_timed = len(timed.steps)  # the number of recent steps that the ranks' times cover
        self.step_seconds = _step_seconds(history, steady)
        self.waiting = split_waiting(steady)
        self.started = bool(timed.steps or latest)

        point_times = [point.wall_time for point in latest.values()]
        last_progress = float(max([start.wall_time, history.end_time() or 0, *point_times]))
        # The wall time of rank 0's last heartbeat or step.
        self.last_seen = max(last_progress, last_sign_of_life(history))
        stopped = has_stopped(history, now)
        self.liveness = "ended" if history.ended else "unresponsive" if stopped else "live"

        idle_seconds = 0.0 if history.ended else self.last_seen - last_progress
        self.stall_seconds = idle_seconds if idle_seconds > stall_threshold(timed) else 0.0

        reported = history.attempts[-1].notes_of(Finding)
        findings = open_findings(reported)
        self.findings = sorted(findings, key=lambda finding: -finding.cost)
        # `history.findings` would delay the screen during a stall, to see whether the job is still alive.
        notes = [note for attempt in history.attempts for note in attempt.notes_of(Finding)]
        self.past_findings = sum(not is_recovery(finding) for finding in notes) - len(findings)
        self._history, self._all_findings = history, notes

        blamed = {rank for finding in findings for rank in finding.ranks}
        statuses = _rank_statuses(history, recent, reported)
        _correct_statuses(statuses, findings)
        ranks = []
        for rank in range(start.world_size):
            host, status = history.info[rank].host if rank in history.info else "", statuses.get(rank)
            last_seen = status.last_heard if status and status.last_heard else self.last_seen
            ranks.append(RankSnapshot(rank, host, status, last_seen, rank in blamed))
        # The clock of the ranks' `phases`, if the job has two.
        self.clock = None if timed.host_seconds is None else first_clock(self.findings)
        _add_times(ranks, timed, on_host=self.clock == "host")
        self.ranks = sorted(ranks, key=lambda rank: (self._order_by_state(rank), self._order_by_time(rank)))
        self.failed = any(rank.state in ("raised", "died") for rank in ranks)
        # Whether phases other than `wait` include waiting.
        self.hidden_waits = any(info.hidden_waits for info in history.info.values())

    @cached_property
    def goodput(self) -> Goodput:
        """Unlike the rest, this reads the whole run. After a refresh of the history, it reads what is new."""
        return goodput_of(self._history, stopped=self.liveness == "unresponsive")

    @cached_property
    def verdict(self) -> Verdict:
        stopped = self.liveness == "unresponsive"
        return verdict_of(self._history, self.goodput, self._all_findings, stopped=stopped)

    def _order_by_state(self, rank: RankSnapshot) -> tuple[int, ...]:
        """Return a sort key that puts lost ranks first, then stuck ranks, and ranks that only wait last.

        In a long step any rank may be stuck or waiting for a moment, so those states count only in a stall.
        """
        if rank.state in LOST_STATES:
            return (0, not rank.blamed)
        if rank.status and rank.state == "halted" and self.stall_seconds:
            phases = (*STANDARD_PHASES[:-1], rank.status.phase)
            return (1, rank.status.step, phases.index(rank.status.phase))  # The one furthest behind is first.
        return (3,) if rank.state == "followed" or (rank.state == "waiting" and self.stall_seconds) else (2,)

    def _order_by_time(self, rank: RankSnapshot) -> tuple[float, ...]:
        """Return a sort key that puts the ranks with the most extra work first, unless that is only noise.

        Ranks that a finding names are next, because they may be slow only now and then. Then come ranks with
        one unusually long phase. If the other ranks' waiting is measured as work, such a phase is the only
        sign of the slow rank.

        A GPU's times include idle time, which only the diagnosis can tell from work, so its findings decide.
        """
        if self.clock:
            return not rank.blamed, -rank.extra_work
        noise_seconds = max(SEVERITY_THRESHOLDS[0] * (self.step_seconds or 0), MIN_EXTRA_SECONDS)
        clear_extra_work = rank.extra_work if rank.extra_work > noise_seconds else 0
        clear_phase_extra = rank.max_phase_extra if rank.max_phase_extra > noise_seconds else 0
        return -clear_extra_work, not rank.blamed, -clear_phase_extra, -rank.extra_work


def _step_seconds(history: History, steady: Timings) -> float | None:
    """Return the mean step time. Folded steps have no times, so with any, use the steps' end times."""
    if not (steady.wall > 0).any():
        return None
    first, last = steady.steps[0], steady.steps[-1]
    if last - first >= len(steady.steps) and (history.folds(first).last > first).any():
        began, ended = history.end_time(first) or 0, history.end_time(last) or 0
        if ended > began:
            return (ended - began + float(np.nansum(mean(steady.wall[:1])))) / (last - first + 1)
    return float(np.nanmean(steady.wall))


def _rank_statuses(history: History, recent: Timings, reported: list[Finding]) -> dict[int, RankStatus]:
    """Return the statuses in rank 0's last heartbeat, by rank, without those that are out of date."""
    listed = (history.last_heartbeat.statuses if history.last_heartbeat else None) or []
    statuses = {rank: status for status in listed for rank in status.ranks}
    for rank, finished in zip(recent.ranks, recent.wall.T > 0, strict=True):
        status = statuses.get(rank)
        is_lost = status and status.state in ("silent", "died", "followed")
        if status and is_lost and finished[bisect_left(recent.steps, status.step) :].any():
            del statuses[rank]  # it has since finished the step in which it was last seen
    if not history.ended:
        return statuses
    # The last heartbeat may be a second older than the end of the run, so only failures are still true, and
    # only those from which the rank has not recovered.
    recovered = {
        (rank, fault.finding.evidence.get("cause"))
        for fault in faults_in(reported)
        for rank in {*fault.finding.ranks} - {*fault.ranks}
    }
    return {
        rank: status
        for rank, status in statuses.items()
        if (
            status.state in ("raised", "died", "followed", "silent") and (rank, status.state) not in recovered
        )
        or (status.state == "absent" and rank not in history.info)
    }


def _correct_statuses(statuses: dict[int, RankStatus], findings: list[Finding]) -> None:
    """Update the ranks' statuses from the findings, which can be more accurate than the last heartbeat.

    When a rank dies, the launcher kills rank 0 before it can write a heartbeat that lists the dead rank. In a
    hang, a rank that seems stuck in its own code may only be waiting for its GPU, which in turn waits for
    another rank.
    """
    for finding in findings:
        if (cause := finding.evidence.get("cause", "")) in LOST_STATES:
            for rank in finding.ranks:
                if rank not in statuses or statuses[rank].state not in LOST_STATES:
                    statuses[rank] = RankStatus([rank], cause, finding.step, finding.phase or "")
        elif finding.kind == "hang":
            for rank, status in statuses.items():
                if status.state in ("halted", "waiting"):
                    statuses[rank] = replace(status, state="halted" if rank in finding.ranks else "waiting")


def _add_times(ranks: list[RankSnapshot], timings: Timings, *, on_host: bool) -> None:
    """Fill in the times of those ranks that finished a step of `timings`. `ranks` is in rank order."""
    if not (timings.wall > 0).any():
        return
    extra_work = _extra_work(timings)
    means = mean((timings.on_host_clock() if on_host else timings).seconds, axis=0)
    work = np.delete(means, timings.phases.index("wait"), axis=1)
    phase_extras = (work - np.nanmedian(work, axis=0)).max(axis=1).tolist()
    for rank, seconds, phase_extra in zip(timings.ranks, means.tolist(), phase_extras, strict=True):
        if sum(seconds) > 0 and rank < len(ranks):  # An earlier attempt may have had more ranks.
            ranks[rank].phases = dict(zip(timings.phases, seconds, strict=True))
            ranks[rank].extra_work, ranks[rank].max_phase_extra = extra_work[rank], phase_extra


def _extra_work(timings: Timings) -> dict[int, float]:
    """Return how many more seconds per step each rank works than the median rank.

    If phases other than `wait` are known to include waiting, count only the time that cannot be waiting.
    """
    views = build_views(ClockMerger().merge(timings))
    extra = _mean_above_median(views.certain.own)
    if not views.hidden_waits:
        measured = _mean_above_median(views.measured.own)
        extra = np.where(extra > np.fmax(measured, MIN_EXTRA_SECONDS), extra, measured)
    return dict(zip(views.certain.timings.ranks, extra.tolist(), strict=True))


def _mean_above_median(work: Floats) -> Floats:
    return mean(work - lower_median(work)[:, None], axis=0)
