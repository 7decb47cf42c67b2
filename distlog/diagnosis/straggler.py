"""Finds ranks that are steadily slower than their peers."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from distlog.diagnosis.work import Work, lower_median, slowest
from distlog.record.entries import Finding
from distlog.record.text import duration, name_ranks, one_line
from distlog.record.timings import Floats, Timings

# A rank must be slow in all but one of this many blocks in a row, so that no spike can raise an alarm.
BLOCKS = 16
# Steps in a block, and how much slower, as a share of the healthy step. Longer blocks average out more
# noise, and catch a loader whose k workers stall every k-th step.
LADDER = ((1, 0.28), (2, 0.2), (4, 0.14), (8, 0.1), (16, 0.07))
LONGEST_WINDOW = BLOCKS * LADDER[-1][0]
# The extra time must also stand this many standard deviations clear of zero, as uneven batches do not.
_STEADINESS = 2
# Below these, a step's or a window's extra time is the scheduler's doing.
_LEAST_EXTRA_SECONDS = 0.001
_LEAST_WINDOW_SECONDS = 0.25
_LEAST_COST = 0.02

_ADVICE = {
    "data": "Look at its DataLoader: the workers, the storage that it reads, and its share of the data.",
    "forward": "Check whether it gets larger inputs, and whether its device is shared or throttled.",
    "other": "That is code outside every timed phase: narrow it down with run.phase(...).",
}
_ADVICE["backward"] = _ADVICE["optimizer"] = _ADVICE["forward"]


class _Suspect(NamedTuple):
    column: int
    onset: int  # a row
    end: int  # of the window that gave it away
    phase: int
    seconds: float  # in that phase
    peer_seconds: float


def find_stragglers(work: Work) -> list[Finding]:
    """One finding for each phase in which some ranks are slow."""
    windows = _earliest_windows(work)
    suspects = [_describe(work, column, *window) for column, window in sorted(windows.items())]
    findings = []
    for phase in sorted({suspect.phase for suspect in suspects}):
        group = [suspect for suspect in suspects if suspect.phase == phase]
        # With the other suspects mended, since two slow ranks would hide each other's cost.
        before = _mended(work, [suspect for suspect in suspects if suspect not in group])
        after = _mended(work, suspects)
        onset, end = min(suspect.onset for suspect in group), max(suspect.end for suspect in group)
        saved_by_then = work.seconds_saved(before[:end], after[:end], onset)
        if saved_by_then >= _LEAST_COST * np.nansum(slowest(work.wall[onset:end])):
            cost = work.seconds_saved(before, after, onset) / work.job_seconds(onset)
            findings.append(_finding(work.timings, group, onset, min(cost, 1.0)))
    return findings


def _earliest_windows(work: Work) -> dict[int, tuple[int, int]]:
    """By column: the row at which a rank was first shown to be slow, and the block size that showed it."""
    windows: dict[int, tuple[int, int]] = {}
    for size, share in LADDER:
        for column, end in _slow_windows(work, size, share):
            windows[column] = min(windows.get(column, (end, size)), (end, size))
    return windows


def _slow_windows(work: Work, size: int, share: float) -> Iterator[tuple[int, int]]:
    own = _block_means(work.own, size)
    if len(own) < BLOCKS:
        return
    typical = work.typical(own)
    extra = np.nan_to_num(own - typical)
    healthy_step = np.fmax(lower_median(_block_means(work.wall, size)) - slowest(extra)[:, None], typical)
    slow = extra > np.fmax(share * healthy_step, _LEAST_EXTRA_SECONDS)
    persistent = sliding_window_view(slow, BLOCKS, axis=0).sum(axis=2) >= BLOCKS - 1
    for column in np.flatnonzero(persistent.any(axis=0)):
        starts = np.flatnonzero(persistent[:, column])
        windows = sliding_window_view(extra[:, column], BLOCKS)[starts]
        middle = np.median(windows, axis=1)
        deviation = 1.48 * np.median(abs(windows - middle[:, None]), axis=1)
        steady = (middle >= _STEADINESS * deviation) & (middle * size * BLOCKS >= _LEAST_WINDOW_SECONDS)
        if steady.any():
            yield int(column), int(starts[steady.argmax()] + BLOCKS) * size


def _block_means(values: Floats, size: int) -> Floats:
    whole = len(values) // size * size
    means: Floats = values[:whole].reshape(-1, size, *values.shape[1:]).mean(axis=1)
    return means


def _describe(work: Work, column: int, end: int, size: int) -> _Suspect:
    blocks = _block_means(work.by_phase[end - BLOCKS * size : end], size)
    ours, peers = blocks[:, column], work.typical(blocks)[:, column]
    extra_by_phase = np.nanmedian(ours - peers, axis=0)
    phase, fault = int(extra_by_phase.argmax()), extra_by_phase.max()
    history = work.by_phase[:end, :, phase]
    extra = np.nan_to_num(history - work.typical(history))[:, column]
    # It began where the steps since then, taken together, look most like the fault. Clipping keeps an
    # earlier spike, such as a checkpoint, from passing for its beginning.
    votes = np.clip(extra, 0, fault * size) - fault / 2
    onset = end - 1 - int(np.argmax(np.cumsum(votes[::-1])))
    # A median would misstate periodic stalls, of which blocks hold different numbers.
    seconds, peer_seconds = (float(np.sort(side[:, phase])[1:-1].mean()) for side in (ours, peers))
    return _Suspect(column, onset, end, phase, seconds, peer_seconds)


def _mended(work: Work, suspects: list[_Suspect]) -> Floats:
    own, columns = work.own.copy(), [suspect.column for suspect in suspects]
    own[:, columns] = np.minimum(own, work.typical(own))[:, columns]
    return own


def _finding(timings: Timings, group: list[_Suspect], onset: int, cost: float) -> Finding:
    ranks = tuple(timings.ranks[suspect.column] for suspect in group)
    hosts = sorted({timings.info[rank].host for rank in ranks if rank in timings.info})
    phase, step = timings.phases[group[0].phase], timings.steps[onset]
    seconds, peer_seconds = np.mean([(suspect.seconds, suspect.peer_seconds) for suspect in group], axis=0)
    who = name_ranks(ranks) + (f" ({', '.join(hosts)})" if 0 < len(hosts) <= 4 else "")
    spends, its = ("spends", "its") if len(ranks) == 1 else ("spend", "their")
    message = (
        f"{who} {spends} {duration(seconds)} in {phase} against {duration(peer_seconds)} on {its} peers, "
        f"since step {step}. It costs the job {cost:.0%} of its time. "
        + _ADVICE.get(phase, "Look at the code in that phase.")
    )
    evidence = {"seconds": float(seconds), "peer_seconds": float(peer_seconds), "hosts": hosts}
    return Finding("straggler", ranks, phase, step, cost, one_line(message), evidence)
