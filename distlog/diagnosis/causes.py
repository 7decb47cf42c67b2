"""Adds likely causes to a finding, from the stack samples and system metrics of the running job."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import compress
from typing import cast, get_type_hints

import numpy as np
from msgspec import structs

from distlog.diagnosis.stats import Mask, lower_median, mean, quantile
from distlog.diagnosis.wording import SIDE_SENTENCES
from distlog.schema.entries import Finding
from distlog.schema.findings import LiveEvidence, get_kind
from distlog.schema.messages import StackSample
from distlog.schema.timings import Timings, pause_kind
from distlog.utils.gil import share_gil, sharing_gil
from distlog.utils.text import duration, one_line

_Metrics = Mapping[str, float]
_StackSamples = Mapping[int, Sequence[StackSample]]  # by rank
_Causes = Iterator[LiveEvidence]  # each has one sentence in `why`, and the figures for that sentence

_MIN_LINE_SECONDS = 0.15  # a few stack samples
_SAMPLE_SECONDS = 0.04  # the mean interval of dense samples
_LINE_DEVIATIONS = 1.5  # a line's extra time must exceed this many standard deviations of its estimate
_SPARSE_WEIGHT = 0.2  # makes a sparse sample count like a dense one, although it stands for a longer time
_MIN_SHARE = 0.5  # a line of code or the garbage collector is blamed only for this share of the lost time
_MIN_PAUSE_SHARE = 0.2  # a pause has few lines, and each is worth knowing
_MIN_THREAD_SHARE = 0.2  # of the time, beyond the peers' share
_NO_LINE = "", "", 0.0
_GC_ADVICE = "call gc.freeze() after set-up, or gc.disable() and collect on all ranks at the same step"
_GPU_UNITS = {
    "gpu_clock_mhz": " MHz",
    "gpu_utilization_percent": "% utilization",
    "gpu_power_watts": " W",
    "gpu_celsius": " C",
}


def add_causes(
    finding: Finding,
    timings: Timings,
    stack_samples: _StackSamples,
    system_metrics: Mapping[int, _Metrics],
    latest: Timings | None = None,
) -> Finding:
    """Return the finding with its likely causes, if any, added to its message and its evidence.

    `latest` includes the steps that ended while the finding waited for samples. The fault may be over in
    those steps, so only the search for a line uses them.
    """
    all_timings, timings = latest or timings, timings.since(finding.step)
    extends_live_evidence = "why" in get_type_hints(get_kind(finding.kind).evidence)
    if not timings.steps or not extends_live_evidence:
        return finding
    if finding.kind == "stall":
        causes = list(_stall_causes(finding, timings, stack_samples))
    elif finding.kind == "input_bound":
        causes = list(_system_causes(finding, _median_metrics(system_metrics, timings.ranks), {}))
    else:
        causes = [] if finding.evidence.get("side") == "gpu" else list(_garbage_collection(finding, timings))
    if finding.kind == "straggler":
        peers = peer_ranks(finding, timings)
        # Garbage collection runs at whichever line allocates next, and that line is not to blame.
        causes = causes or list(_busy_thread(finding, stack_samples, peers))
        causes = causes or list(_slow_line(finding, all_timings, stack_samples, peers))
        causes += _token_counts(finding, timings, peers)
        if any("sync_line" in cause for cause in causes):
            finding = blame_gpu(finding)
        metrics, peer_metrics = (_median_metrics(system_metrics, ranks) for ranks in (finding.ranks, peers))
        if finding.evidence.get("side") != "gpu":
            causes += _system_causes(finding, metrics, peer_metrics)
        causes += _gpu_state(finding, metrics, peer_metrics)
    elif finding.evidence.get("side") == "gpu":
        causes += _gpu_state(finding, _median_metrics(system_metrics, timings.ranks), {})
    if not causes:
        return finding
    why = one_line(" ".join(cause.pop("why") for cause in causes))
    evidence = {name: value for part in (finding.evidence, *causes) for name, value in part.items()}
    return structs.replace(finding, message=f"{finding.message} {why}", evidence=evidence | {"why": why})


def blame_gpu(finding: Finding) -> Finding:
    """Correct a finding whose host only waits in a sync, which both clocks show as the host's own time."""
    message = finding.message.replace(SIDE_SENTENCES["host"], SIDE_SENTENCES["gpu"])
    return structs.replace(finding, message=message, evidence={**finding.evidence, "side": "gpu"})


def peer_ranks(finding: Finding, timings: Timings) -> list[int]:
    """Return the other ranks of the pipeline stage that a finding's ranks are in."""
    blamed, stage = set(finding.ranks), timings.stage(finding.ranks[0])
    ranks = sharing_gil(timings.ranks)
    return [rank for rank in ranks if rank not in blamed and timings.stage(rank) == stage]


def _subject(finding: Finding) -> str:
    return "The slow rank" if len(finding.ranks) == 1 else "A typical affected rank"


def _garbage_collection(finding: Finding, timings: Timings) -> _Causes:
    if "gc" not in timings.gauges:
        return
    pauses = timings.gauges["gc"]
    longest = (pauses[:, np.isin(timings.ranks, finding.ranks)] if finding.ranks else pauses).max(axis=1)
    # Only the excess over the shortest pause of any rank counts, unless the whole job has slowed down.
    extra = longest if finding.kind == "slowdown" else longest - pauses.min(axis=1)
    lost = finding.cost * np.nansum(timings.wall, axis=0).max()
    if extra.sum() >= _MIN_SHARE * lost > 0:
        seconds = float(longest.mean())
        why = f"Python's garbage collector takes {duration(seconds)} per step: {_GC_ADVICE}."
        yield LiveEvidence(why=why, gc_seconds=seconds)


def _stall_causes(finding: Finding, timings: Timings, samples: _StackSamples) -> _Causes:
    """Yield what the ranks did during the latest pause."""
    step, seconds = finding.evidence["last_step"], finding.evidence["seconds"]
    if "gc" in timings.gauges and step in timings.steps and not pause_kind(finding.phase or ""):
        columns = np.isin(timings.ranks, finding.ranks or timings.ranks)
        collecting = float(timings.gauges["gc"][timings.steps.index(step), columns].max(initial=0))
        if collecting >= _MIN_SHARE * seconds:
            why = f"Python's garbage collector took {duration(collecting)} of the latest pause: {_GC_ADVICE}."
            yield LiveEvidence(why=why, gc_seconds=collecting / finding.evidence["period_steps"])
            return
    by_rank = [samples.get(rank, ()) for rank in finding.ranks or samples]
    # The sampler runs only once the other thread releases the GIL, and the step may have ended by then.
    of_threads = [[one for one in own if one.thread and 0 <= one.step - step <= 1] for own in by_rank]
    in_pause = [[one for one in own if one.step == step and not one.thread] for own in by_rank]
    if finding.phase:  # a sparse sample just before the pause could outweigh the few in it
        in_pause = [
            [one for one in own if one.phase == finding.phase or not one.is_sparse] for own in in_pause
        ]
    if finding.phase != "wait":
        in_pause = [[one for one in own if one.phase != "wait"] for own in in_pause]
    for candidates in [in_pause] if pause_kind(finding.phase or "") else [of_threads, in_pause]:
        line, thread, at_line = max(
            map(_busiest_line, candidates), key=lambda found: found[2], default=_NO_LINE
        )
        if at_line >= (_MIN_SHARE if thread else _MIN_PAUSE_SHARE) * seconds:
            share = min(at_line / seconds, 1.0)
            if thread:
                why = f"The thread {thread} held the GIL during the latest pause, at {line}."
                yield LiveEvidence(why=why, line=line, line_share=share, thread=thread)
            else:
                why = f"{share:.0%} of the latest pause was at {line}."
                yield LiveEvidence(why=why, line=line, line_share=share)
            return


def _busiest_line(samples: Iterable[StackSample]) -> tuple[str, str, float]:
    """Return the line that has the most time, its thread, and that time."""
    seconds = defaultdict[tuple[str, str], float](float)
    for sample in samples:
        seconds[sample.line, sample.thread] += sample.seconds * bool(sample.line)
    return max(((*key, value) for key, value in seconds.items()), key=lambda one: one[2], default=_NO_LINE)


def _weight(sample: StackSample) -> float:
    """Return the sample's weight in an estimate of a share of the time."""
    return sample.seconds * (_SPARSE_WEIGHT if sample.is_sparse else 1)


def _busy_thread(finding: Finding, samples: _StackSamples, peers: list[int]) -> _Causes:
    """Yield another thread that keeps the GIL from the training thread, far more than on the peers."""

    def share_of_threads(ranks: Sequence[int]) -> tuple[float, list[StackSample]]:
        selected = [one for rank in ranks for one in samples.get(rank, ()) if one.step >= finding.step]
        of_threads = [one for one in selected if one.thread]
        total = sum(_weight(one) for one in selected if not one.thread)
        return sum(map(_weight, of_threads)) / max(total, _MIN_LINE_SECONDS), of_threads

    (share, of_threads), (peer_share, _) = share_of_threads(finding.ranks), share_of_threads(peers)
    line, thread, seconds = _busiest_line(of_threads)
    is_cause = share - peer_share >= max(_MIN_THREAD_SHARE, _MIN_SHARE * finding.cost)
    if is_cause and seconds >= _MIN_LINE_SECONDS and finding.evidence.get("side") != "gpu":
        why = f"The thread {thread} holds the GIL {min(share, 1):.0%} of the time, mostly at {line}."
        line_share = seconds / sum(one.seconds for one in of_threads)
        yield LiveEvidence(why=why, line=line, line_share=line_share, thread=thread)


def _slow_line(finding: Finding, timings: Timings, samples: _StackSamples, peers: list[int]) -> _Causes:
    """Yield the line of code at which the slow ranks spend the most time beyond what their peers do."""
    on_gpu = timings.host_seconds is not None
    if on_gpu and finding.evidence.get("side") != "host":  # the host blocks at a line that is not the cause
        return
    phase = finding.phase or "other"
    share_gil(len(timings.ranks))
    own, of_peers = (timings.phase(phase)[:, np.isin(timings.ranks, r)] for r in (finding.ranks, peers))
    since = np.array(timings.steps) >= finding.step
    # Use only the steps that have the fault, because it may be over, and a peer may have one by now.
    extra = mean(own) - (lower_median(of_peers) if peers else finding.evidence.get("past_seconds", np.nan))
    slow = since & (extra > 0.25 * quantile(extra[since & (extra > 0)], 0.75))
    lines, sampled_steps = _seconds_by_line(samples, finding.ranks, phase, timings, slow)
    # A rank without peers is compared with its own earlier steps.
    usual, usual_steps = _seconds_by_line(
        samples, peers or finding.ranks, phase, timings, slow if peers else ~since
    )
    by_line = {line: seconds - usual[line] for line, seconds in lines.items() if line}
    if not by_line or not usual_steps:
        return
    wall = float(np.nanmean(timings.wall[slow]))

    def least_extra(line: str) -> float:
        """A line that is long on every rank differs more by chance than a short line's whole time."""
        pooled = (lines[line] * sampled_steps + usual[line] * usual_steps) / (sampled_steps + usual_steps)
        variance = (
            _SAMPLE_SECONDS * pooled * max(1 - pooled / wall, 0) * (1 / sampled_steps + 1 / usual_steps)
        )
        return by_line[line] - _LINE_DEVIATIONS * math.sqrt(variance)

    if least_extra(line := max(by_line, key=least_extra)) <= 0:
        return
    total = extra[slow].mean()  # from the exact phase times, because stack samples are too noisy
    if by_line[line] >= _MIN_SHARE * total > 0 and by_line[line] * sampled_steps >= _MIN_LINE_SECONDS:
        share = min(float(by_line[line] / total), 1.0)
        why = f"{share:.0%} of the extra time is at {line}."
        own_samples = (sample for rank in finding.ranks for sample in samples.get(rank, ()))
        is_sync = any(sample.is_sync for sample in own_samples if sample.line == line)
        # A loader makes such calls on host tensors, and a slow logging call may have one as an argument.
        if on_gpu and is_sync and finding.phase not in ("data", "other"):
            yield LiveEvidence(why="The host spends the extra time waiting for the GPU.", sync_line=line)
        else:
            yield LiveEvidence(why=why, line=line, line_share=share)


def _seconds_by_line(
    samples: _StackSamples, ranks: Sequence[int], phase: str, timings: Timings, rows: Mask
) -> tuple[defaultdict[str, float], float]:
    """Return the seconds per step at each line of `phase`, and how many steps' time the samples cover."""
    steps = set(compress(timings.steps, rows))
    selected = [
        one for rank in ranks for one in samples.get(rank, ()) if one.step in steps and not one.thread
    ]
    seconds: defaultdict[str, float] = defaultdict(float)
    if not (total := sum(map(_weight, selected))):
        return seconds, 0
    sampled_steps = total / float(np.nanmean(timings.wall[rows]))
    for sample in selected:
        if sample.phase == phase:
            seconds[sample.line] += _weight(sample) / sampled_steps
    return seconds, sampled_steps


def _token_counts(finding: Finding, timings: Timings, peers: list[int]) -> _Causes:
    if "tokens" not in timings.gauges or not peers:
        return
    tokens = float(timings.gauges["tokens"][:, np.isin(timings.ranks, finding.ranks)].mean())
    peer_tokens = float(timings.gauges["tokens"][:, np.isin(timings.ranks, peers)].mean())
    if tokens and peer_tokens:
        conclusion = "it has more work" if tokens > 1.05 * peer_tokens else "extra work is not the cause"
        counts = f"{tokens:,.0f} tokens per step and its peers get {peer_tokens:,.0f}"
        why = f"{_subject(finding)} gets {counts}, so {conclusion}."
        yield LiveEvidence(why=why, tokens=tokens, peer_tokens=peer_tokens)


def _median_metrics(system_metrics: Mapping[int, _Metrics], ranks: Sequence[int]) -> _Metrics:
    known = [system_metrics[rank] for rank in ranks if rank in system_metrics]
    names = {name for values in known for name in values}
    return {name: float(np.median([values[name] for values in known if name in values])) for name in names}


def _system_causes(finding: Finding, metrics: _Metrics, peer_metrics: _Metrics) -> _Causes:
    """Yield causes from system metrics. Most metrics count only at twice the peers' value or more."""

    def unusual(name: str, minimum: float) -> float:
        value = metrics.get(name, 0.0)
        return value if value >= max(minimum, 2 * peer_metrics.get(name, 0.0)) else 0.0

    subject, loading = _subject(finding), finding.phase == "data"
    if value := unusual("cpu_wait_percent", 20):
        why = f"{subject} is starved of CPU: it waits for a free core {value:.0f}% of the time."
        yield LiveEvidence(why=why, cpu_wait_percent=value)
    if value := unusual("swap_in_bytes_per_s", 1e6):
        why = f"{subject}'s host is swapping, at {value / 1e6:.0f} MB/s."
        yield LiveEvidence(why=why, swap_in_bytes_per_s=value)
    # Peers on the same host share this metric, so for slow data loading it need not exceed theirs.
    value = metrics.get("host_iowait_percent", 0)
    if value >= 30 and (loading or unusual("host_iowait_percent", 30)):
        why = f"{subject}'s host waits for I/O, for {value:.0f}% of one core's time."
        yield LiveEvidence(why=why, host_iowait_percent=value)
    if loading and (value := metrics.get("busiest_worker_percent", 0)) >= 85:
        why = f"{subject}'s busiest worker process uses {value:.0f}% of a core, so more workers may help."
        yield LiveEvidence(why=why, busiest_worker_percent=value)


def _gpu_state(finding: Finding, metrics: _Metrics, peer_metrics: _Metrics) -> _Causes:
    """Yield what NVML knows of a slow GPU. If the slow side is not known, a lower clock rate points to it."""
    clock, peer_clock = metrics.get("gpu_clock_mhz"), peer_metrics.get("gpu_clock_mhz")
    has_low_clock = bool(clock and peer_clock and clock < 0.95 * peer_clock)
    side = finding.evidence.get("side")
    # A GPU also lowers its clock rate while it waits for its host.
    if side != "gpu" and (side == "host" or finding.phase == "data" or not has_low_clock):
        return
    if state := _format_gpu_state(metrics):
        # Healthy GPUs often run at their power cap, so throttling is mentioned only with a lower clock rate.
        limits = [name for name in ("heat", "power", "hardware") if metrics.get(f"gpu_throttled_by_{name}")]
        if limits and (has_low_clock or not peer_clock):
            state += f", throttled by {limits[0]}"
        why = f"{_subject(finding)}'s GPU is at {state}."
        if peer_state := _format_gpu_state(peer_metrics):
            why += f" Its peers' are at {peer_state}."
        gpu_metrics = {name: value for name, value in metrics.items() if name.startswith("gpu_")}
        yield cast(LiveEvidence, {"why": why, **gpu_metrics})


def _format_gpu_state(metrics: _Metrics) -> str:
    return ", ".join(f"{metrics[name]:.0f}{unit}" for name, unit in _GPU_UNITS.items() if name in metrics)
