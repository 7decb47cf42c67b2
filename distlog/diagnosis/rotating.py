"""Finds stalls that move from rank to rank, for which no rank is at fault."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from distlog.diagnosis.work import Work, lower_median
from distlog.record.entries import Finding
from distlog.record.text import duration, one_line

_WINDOW = 16
# A stall is at least this share of the healthy step, and longer than a scheduler's time slices.
_STALL_SHARE = 0.5
_LEAST_STALL_SECONDS = 0.025
# Stalls with one cause are alike to within this factor. The worst of many ranks' chance delays is not.
_ALIKE = 1.5


def find_rotating(work: Work) -> list[Finding]:
    if len(work.own) < _WINDOW:
        return []
    typical = work.typical(work.own)
    extra = np.nan_to_num(work.own - typical)
    stall, worst = extra.max(axis=1), extra.argmax(axis=1)
    healthy_step = np.fmax(lower_median(work.wall) - stall[:, None], typical)
    stalled = extra > np.fmax(_STALL_SHARE * healthy_step, _LEAST_STALL_SECONDS)
    any_stalled = stalled.any(axis=1)
    moved = any_stalled & (worst != np.roll(worst, 1))

    def share(flags: np.ndarray) -> np.ndarray:
        return np.asarray(sliding_window_view(flags, _WINDOW, axis=0).mean(axis=-1))

    lengths = sliding_window_view(stall * any_stalled, _WINDOW)
    usual = np.median(lengths, axis=1, keepdims=True)
    alike = ((lengths > usual / _ALIKE) & (lengths < usual * _ALIKE)).mean(axis=1)
    # Most steps stall, the stall keeps moving, and no rank has it most of the time.
    rotating = (alike >= 0.85) & (share(moved) >= 0.5) & (share(stalled).max(axis=1) <= 0.6)
    if not rotating.any():
        return []
    start = int(rotating.argmax())
    rows = start + np.flatnonzero(any_stalled[start : start + _WINDOW])
    onset, seconds = int(rows[0]), float(np.median(stall[rows]))
    while onset and any_stalled[onset - 1]:
        onset -= 1
    by_phase = work.by_phase[rows] - work.typical(work.by_phase[rows])
    phase = work.timings.phases[int(np.median(by_phase[np.arange(len(rows)), worst[rows]], axis=0).argmax())]
    cost = min(
        work.seconds_saved(work.own, np.minimum(work.own, typical), onset) / work.job_seconds(onset), 1.0
    )
    step = work.timings.steps[onset]
    message = (
        f"since step {step}, some rank stalls for about {duration(seconds)} a step, mostly in {phase}, and "
        f"it keeps changing, so no rank is at fault. It costs the job {cost:.0%} of its time. Look for "
        "garbage collection, batches of uneven size, or storage that the ranks share."
    )
    return [Finding("rotating", (), phase, step, cost, one_line(message), {"seconds": seconds})]
