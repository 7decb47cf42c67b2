"""Turns the host's and the GPU's times into one set of times in which ranks can be compared.

While a rank's GPU waits for the other ranks, its host runs ahead, and that host work does not show on the
GPU's clock. The last rank has no such lead, so its GPU idles while its host works, and it looks slow even if
it is not. This module gives all ranks the same idle time, and leaves a rank only the extra time that it
causes. docs/gpu-diagnosis.md explains each rule. Arrays are shaped as in `Clocks`.
"""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from distlog.diagnosis.host_work import HostWork
from distlog.diagnosis.lead import Clocks, lead_at_step_start, limit_total, positive, total, typical_lead
from distlog.diagnosis.stats import Mask, median_rank
from distlog.schema.rows import Floats
from distlog.schema.timings import Timings
from distlog.utils.gil import sharing_gil

_MAX_CELLS = 1 << 20  # a long run is processed in parts, to limit the size of the temporary arrays
# A rank that is slower than its peers by this share of a step is host-bound through its own fault.
_MAX_TYPICAL_EXTRA = 0.15


class ClockMerger:
    """Merges the clocks of a job's steps, which must be given in order."""

    def __init__(self) -> None:
        self._hosts: defaultdict[str, HostWork] = defaultdict(HostWork)  # by pipeline stage

    def merge(self, timings: Timings) -> Timings:
        """Return timings with comparable `seconds`, and these gauges. Without a GPU, nothing changes.

        - `host_extra`, `gpu_extra`: the part of a rank's extra time that is known to be its host's or GPU's
        - `host_delay`, `least_lead`: as in `Clocks`
        - `host_bound`: a healthy rank's time in forward and backward, if its GPU caught up in both
        """
        if timings.host_seconds is None or not timings.seconds.size:
            return timings
        lead, seconds = lead_at_step_start(timings), timings.seconds.copy()
        gauges = defaultdict[str, Floats](lambda: np.zeros(lead.shape))
        stages = np.array([timings.stage(rank) for rank in sharing_gil(timings.ranks)])
        rows_per_part = max(_MAX_CELLS // seconds[0].size, 1)
        for stage in np.unique(stages):
            columns = np.flatnonzero(stages == stage)
            ranks = [timings.ranks[column] for column in columns]
            for start in range(0, len(timings.steps), rows_per_part):
                cells = slice(start, start + rows_per_part), columns
                clocks = Clocks(seconds[cells], timings.host_seconds[cells], lead[cells], timings.phases)
                seconds[cells], figures = _merge_peers(clocks, ranks, self._hosts[stage])
                for name, values in figures.items():
                    gauges[name][cells] = np.nan_to_num(values[:, :, 0])
        return replace(timings, seconds=seconds, gauges={**timings.gauges, **gauges})


def _merge_peers(clocks: Clocks, ranks: list[int], hosts: HostWork) -> tuple[Floats, dict[str, Floats]]:
    """Return the comparable seconds and the gauges of one group of peers."""
    working = ~clocks.named("wait")
    extra, host_extra = (clocks.gpu - clocks.typical_gpu) * working, hosts.extra(clocks, ranks) * working
    # A rank's own extra time has two parts. The direct part is what a shorter lead does not explain. The
    # indirect part is the rest, as far as the rank's host is slower too, and counts in the host's slow phase.
    direct = _not_explained_by_lead(extra, clocks)
    indirect = limit_total(positive(host_extra - direct), total(positive(extra - direct)))
    is_noise = total(direct * clocks.caught_up + indirect) < clocks.margin
    direct, indirect = direct * ~(is_noise & clocks.caught_up & (direct > 0)), indirect * ~is_noise
    seconds = clocks.gpu - extra + direct + indirect + _shared_idle_time(extra - direct, indirect)

    is_host, is_gpu = _sides(direct, host_extra, clocks)
    own_extra, gpu_extra = total(direct + indirect), total(direct * is_gpu)
    host_step = hosts.step_seconds(clocks, healthy=own_extra - gpu_extra < clocks.margin)
    seconds += _idle_time_without_slow_gpu(seconds, gpu_extra, host_step, clocks)

    blocked = (gpu_extra > clocks.margin) & ~clocks.caught_up  # on a queue that a slow GPU keeps full
    keeps_up = clocks.caught_up[:, :, clocks.named("forward", "backward")].all(axis=2, keepdims=True)
    is_typical = np.maximum(own_extra, total(host_extra)) < _MAX_TYPICAL_EXTRA * clocks.wall
    return _fit_into_step(seconds, clocks), {
        "host_extra": total(direct * is_host + indirect * ~blocked),
        "gpu_extra": gpu_extra + total(indirect * blocked),
        "host_delay": clocks.host_delay,
        "least_lead": clocks.least_lead,
        "host_bound": clocks.total_in(clocks.gpu, "forward", "backward") * keeps_up * is_typical,
    }


def _not_explained_by_lead(extra: Floats, clocks: Clocks) -> Floats:
    """Return the part of the `extra` time on the GPU's clock that would remain if all leads were equal.

    A GPU that enters a phase with less lead can idle longer by the difference, but not once its host has
    left the phase, and not if it never comes close to catching up.
    """
    shortfall = typical_lead(clocks.start_lead) - clocks.start_lead
    max_idle = positive(clocks.host - clocks.start_lead) * (clocks.least_lead <= 3 * clocks.last_kernel)
    # With equal work, a rank that enters a phase with less lead than its peers cannot leave it with more.
    overtakes = clocks.end_lead > median_rank(clocks.end_lead) + clocks.margin
    longer = np.minimum(positive(shortfall), max_idle) * ~overtakes
    shorter = np.minimum(positive(-shortfall), median_rank(max_idle))
    return np.asarray(extra - np.clip(extra, -shorter, longer))


def _shared_idle_time(idle: Floats, own_fault: Floats) -> Floats:
    """Return the `idle` time that the last rank would have without its `own_fault`. All ranks get it."""
    rest = np.nan_to_num(idle - own_fault)
    last_rank = np.take_along_axis(rest, total(rest).argmax(axis=1, keepdims=True), axis=1)
    return limit_total(positive(last_rank), positive(total(last_rank)))


def _sides(extra: Floats, host_extra: Floats, clocks: Clocks) -> tuple[Mask, Mask]:
    """Return where `extra` time is known to be the host's, and where it is known to be the GPU's."""
    typical_end = median_rank(clocks.end_lead)
    # Syncs between micro-batches make all leads seem too long, so the lead must also match the peers'.
    never_idle = (clocks.start_lead > clocks.host) & (clocks.end_lead > typical_end - clocks.margin)
    # A slow GPU slows its host as well once the launch queue is full, but that queue then holds more time.
    longer_queue = (clocks.end_lead - typical_end) * clocks.typical_gpu > extra * typical_end / 2
    is_gpu = ~clocks.caught_up & (never_idle | longer_queue | (host_extra < 0.8 * extra))
    # With a full queue, one long kernel and one pause of the host give the same times on both clocks.
    after_forward, after_backward = (clocks.total_in(typical_end, name) for name in ("forward", "backward"))
    queue_is_full = (after_forward > 3 * clocks.last_kernel) & (after_backward < 1.25 * after_forward)
    return clocks.caught_up | ~(is_gpu | queue_is_full), is_gpu


def _idle_time_without_slow_gpu(
    seconds: Floats, gpu_extra: Floats, host_step: Floats, clocks: Clocks
) -> Floats:
    """Return the time for which each GPU would wait for its host, if a slow GPU did not delay the step.

    A step cannot be shorter than its hosts' work, so a slow GPU costs only the time beyond that.
    """
    wait = clocks.total_in(seconds, "wait")
    busy = total(seconds) - wait + np.fmin.reduce(wait, axis=1, keepdims=True)
    delay = positive(np.fmax.reduce(gpu_extra, axis=1, keepdims=True))
    idle = np.clip(np.minimum(host_step, clocks.wall) - busy, 0, delay)
    return np.asarray(idle * clocks.named("other" if "other" in clocks.phases else "data"))


def _fit_into_step(seconds: Floats, clocks: Clocks) -> Floats:
    """Take the time that a rank was given out of its `wait`, or else out of the phase that hides its wait."""
    added = total(seconds) - total(clocks.gpu)
    spare = seconds - np.fmin.reduce(seconds, axis=1, keepdims=True)
    from_wait = np.minimum(added, clocks.total_in(spare, "wait"))
    spare = np.nan_to_num(spare) * ~clocks.named("data", "wait")
    largest = spare * (spare == spare.max(axis=2, keepdims=True))
    return positive(seconds - from_wait * clocks.named("wait") - limit_total(largest, added - from_wait))
