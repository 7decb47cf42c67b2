"""The ranks' samples of their machines. They go by the clock, since in a hang the step stands still."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from distlog.record.entries import Sample
from distlog.record.text import one_line
from distlog.record.timings import Floats
from distlog.report.html.thinning import short, telling_points

_POINTS = 300
_MAX_RANK_LINES = 3
_TITLES = {
    "gpu_allocated_bytes": "GPU memory in use",
    "gpu_peak_bytes": "GPU memory at its peak",
    "gpu_reserved_bytes": "GPU memory reserved",
    "gpu_clock_mhz": "GPU clock",
    "gpu_celsius": "GPU temperature",
    "cpu_percent": "CPU use",
    "cpu_wait_percent": "Waiting for a core",
    "memory_bytes": "Memory",
    "workers": "Loader workers",
    "workers_cpu_percent": "Loader workers' CPU use",
    "busiest_worker_percent": "Busiest loader worker",
    "workers_memory_bytes": "Loader workers' memory",
    "host_memory_percent": "Host's memory in use",
    "host_iowait_percent": "Host's wait for I/O",
    "swap_in_bytes_per_s": "Host's swapping",
    "disk_read_bytes_per_s": "Host's disk, reading",
    "disk_write_bytes_per_s": "Host's disk, writing",
    "net_received_bytes_per_s": "Host's network, receiving",
    "net_sent_bytes_per_s": "Host's network, sending",
}
_UNITS = {"_percent": "%", "_bytes": "B", "_bytes_per_s": "B/s", "_mhz": "MHz", "_celsius": "°C"}


def plots(samples: Sequence[Sample], blamed: Sequence[int]) -> list[dict[str, Any]]:
    """A figure that was zero throughout gets no plot."""
    ordered = sorted(samples, key=lambda sample: sample.wall_time)
    names = {name for sample in ordered for name, value in sample.values.items() if value}
    return [
        {
            "id": f"sample-{index}",
            "title": _TITLES.get(name, one_line(name.replace("_", " ").replace("gpu", "GPU"))),
            "unit": next((unit for ending, unit in _UNITS.items() if name.endswith(ending)), ""),
            **_points(name, [sample for sample in ordered if name in sample.values], blamed),
        }
        for index, name in enumerate([*filter(names.__contains__, _TITLES), *sorted(names - {*_TITLES})])
    ]


def _points(name: str, taken: list[Sample], blamed: Sequence[int]) -> dict[str, Any]:
    """Ranks take samples at different times, so a point stands for about one sample of each, or more."""
    times, ranks = np.array([one.wall_time for one in taken]), np.array([one.rank for one in taken])
    values = np.array([one.values[name] for one in taken], np.float64)
    rounds = len(taken) // len(np.unique(ranks))
    groups = np.array_split(np.arange(len(taken)), min(rounds, _POINTS))
    middles = [group[len(group) // 2] for group in groups]
    lowest, highest = ([group[pick(values[group])] for group in groups] for pick in (np.argmin, np.argmax))
    lined = [rank for rank in blamed if rank in ranks][:_MAX_RANK_LINES]
    return {
        "times": times[middles].tolist(),
        "steps": [taken[middle].step for middle in middles],
        "medians": short(np.array([np.median(values[group]) for group in groups])),
        "low": {"values": short(values[lowest]), "ranks": ranks[lowest].tolist()},
        "high": {"values": short(values[highest]), "ranks": ranks[highest].tolist()},
        "lines": [_line(rank, times[ranks == rank], values[ranks == rank]) for rank in lined],
    }


def _line(rank: int, times: Floats, values: Floats) -> dict[str, Any]:
    kept = telling_points([values], [values], _POINTS)
    return {"rank": rank, "times": times[kept].tolist(), "values": short(values[kept])}
