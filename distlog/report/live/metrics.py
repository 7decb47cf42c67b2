"""The metrics that Prometheus scrapes. docs/monitoring.md lists them.

The number of series does not grow with the number of ranks or steps, and no label changes from one scrape to
the next by chance, because Prometheus keeps every series that it has ever seen.
"""

import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from distlog.diagnosis.goodput import Goodput
from distlog.record.files import RecordError
from distlog.record.job import JobAttempt
from distlog.report.live.job import Job
from distlog.report.top_snapshot import LOST_STATES, Snapshot
from distlog.schema.entries import STANDARD_PHASES, Finding
from distlog.schema.findings import KINDS
from distlog.utils.text import one_line

MAX_RANKS, MAX_PHASES = 64, 16
_STATES = "waiting", "starting", "running", "stalled", "hung", "failed", "dead", "ended", "unreadable"
_RANK_STATES = "training", "halted", "waiting", "followed", "closed", *LOST_STATES
_STATISTICS: dict[str, Callable[[list[float]], float]] = {"min": min, "median": statistics.median, "max": max}


class _Families:
    """Builds the families of metrics, each with the prefix `distlog_` and the label `run`."""

    def __init__(self, run: str) -> None:
        self._run = run

    def gauge(self, name: str, text: str, values: Mapping[Any, float] | float | None, *labels: str) -> Metric:
        """`values` is one value, None if it is unknown, or a mapping from the values of `labels`."""
        return self._fill(GaugeMetricFamily(f"distlog_{name}", text, labels=["run", *labels]), values)

    def counter(self, name: str, text: str, values: Mapping[Any, float] | float, *labels: str) -> Metric:
        return self._fill(CounterMetricFamily(f"distlog_{name}", text, labels=["run", *labels]), values)

    def _fill(self, family: GaugeMetricFamily | CounterMetricFamily, values: Any) -> Metric:
        for key, value in values.items() if isinstance(values, Mapping) else [((), values)]:
            labels = (self._run, *key) if isinstance(key, tuple) else (self._run, key)
            if value is not None:
                family.add_metric([one_line(str(label)) for label in labels], value)
        return family


def job_metrics(job: Job) -> list[Metric]:
    families, state, metrics = _Families(str(job.folder)), "waiting", list[Metric]()
    try:
        # The time is taken first, because a heartbeat would seem to age while a large record is read.
        now, attempts = time.time(), job.refresh()
        snapshot = Snapshot(attempts[-1].history, now) if attempts else None
        # The counters start at 0 before the job does, or Prometheus would miss their first increase.
        metrics += _counters(families, attempts)
        if snapshot:
            metrics += [*_progress(families, snapshot), *_findings(families, snapshot)]
            metrics += [*_ranks(families, snapshot), *_goodput(families, snapshot.goodput)]
            state = _state(snapshot)
    except (OSError, RecordError):
        state, metrics = "unreadable", []
    states = {name: name == state for name in _STATES}
    return [
        families.gauge("state", "1 for the job's state, and 0 for the others.", states, "state"),
        *metrics,
    ]


def _state(job: Snapshot) -> str:
    if job.liveness == "ended":
        return "failed" if job.failed or job.verdict.status == "failed" else "ended"
    if job.liveness != "live":
        return "dead"
    if any(finding.kind == "hang" for finding in job.findings):
        return "hung"
    if job.failed:
        return "failed"
    return "starting" if not job.started else "stalled" if job.stall_seconds else "running"


def _counters(families: _Families, attempts: list[JobAttempt]) -> Iterator[Metric]:
    counts = Counter(dict.fromkeys(KINDS, 0))
    counts.update(finding.kind for one in attempts for finding in one.attempt.notes_of(Finding))
    yield families.counter("findings", "Findings reported over all restarts.", counts, "kind")
    yield families.counter("restarts", "Restarts and resumes of the job.", max(len(attempts) - 1, 0))


def _progress(families: _Families, job: Snapshot) -> Iterator[Metric]:
    yield families.gauge("step", "The number of steps done.", job.steps_done)
    yield families.gauge("planned_steps", "The step count at which training ends.", job.total_steps)
    yield families.gauge("step_seconds", "The mean time of the recent steps.", job.step_seconds)
    yield families.gauge("stall_seconds", "Time without a step, if unusually long, or 0.", job.stall_seconds)
    yield families.gauge(
        "heartbeat_timestamp_seconds", "When rank 0 last wrote to the record.", job.last_seen
    )


def _goodput(families: _Families, goodput: Goodput) -> Iterator[Metric]:
    # These are gauges, because a restart turns productive time into redone time.
    wall, productive = goodput.wall_seconds, goodput.productive_seconds
    yield families.gauge("wall_seconds", "The job's wall time over all restarts.", wall)
    yield families.gauge("productive_seconds", "The productive part of the wall time.", productive)
    yield families.gauge("lost_seconds", "The rest of the wall time.", goodput.lost_seconds, "cause")
    yield families.gauge(
        "goodput_ratio", "Productive time over wall time.", productive / wall if wall else None
    )


def _findings(families: _Families, job: Snapshot) -> Iterator[Metric]:
    costs: dict[str, list[float]] = {kind: [] for kind in KINDS if kind != "recovered"}
    for finding in job.findings:
        costs.setdefault(finding.kind, []).append(finding.cost)
    counts = {kind: len(of_kind) for kind, of_kind in costs.items()}
    highest = {kind: max(of_kind, default=0) for kind, of_kind in costs.items()}
    yield families.gauge("open_findings", "Findings that still apply.", counts, "kind")
    yield families.gauge("finding_cost_ratio", "The highest cost among the open findings.", highest, "kind")


def _ranks(families: _Families, job: Snapshot) -> Iterator[Metric]:
    states = Counter(dict.fromkeys(_RANK_STATES, 0))
    states.update(rank.state or ("closed" if job.liveness == "ended" else "training") for rank in job.ranks)
    yield families.gauge("ranks", "The number of ranks by their last known state.", states, "state")

    timed = [rank.phases for rank in job.ranks if rank.phases]
    names = sorted(timed[0] if timed else (), key=lambda name: (name not in STANDARD_PHASES, name))[
        :MAX_PHASES
    ]
    overall = {
        (name, label): statistic([phases[name] for phases in timed])
        for name in names
        for label, statistic in _STATISTICS.items()
    }
    yield families.gauge(
        "phase_seconds", "Time per recent step, over all ranks.", overall, "phase", "statistic"
    )

    ranks = sorted(job.ranks, key=lambda rank: rank.rank)
    if len(ranks) > MAX_RANKS:
        ranks = [rank for rank in ranks if rank.blamed][:MAX_RANKS]
    blamed = {(rank.rank, rank.host): rank.blamed for rank in ranks}
    yield families.gauge("rank_blamed", "1 if an open finding names the rank.", blamed, "rank", "host")
    times = {
        (rank.rank, rank.host, name): rank.phases[name] for rank in ranks if rank.phases for name in names
    }
    yield families.gauge(
        "rank_phase_seconds", "A rank's time per recent step.", times, "rank", "host", "phase"
    )
