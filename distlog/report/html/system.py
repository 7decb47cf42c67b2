"""The ranks' samples of their machines. They go by the clock, since in a hang the step stands still."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from distlog.record.readings import Readings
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


def plots(readings: Sequence[Readings], blamed: Sequence[int]) -> list[dict[str, Any]]:
    """A figure that was zero throughout gets no plot."""
    tables = _tables(readings)
    names = [*(name for name in _TITLES if name in tables), *sorted(tables.keys() - _TITLES.keys())]
    return [
        {
            "id": f"sample-{index}",
            "title": _TITLES.get(name, one_line(name.replace("_", " ").replace("gpu", "GPU"))),
            "unit": next((unit for ending, unit in _UNITS.items() if name.endswith(ending)), ""),
            **_points(table, blamed),
        }
        for index, name in enumerate(names)
        if (table := np.concatenate(tables[name]))[:, -1].any()
    ]


def _tables(readings: Sequence[Readings]) -> dict[str, list[Floats]]:
    """By name, rows of a rank, a step, a time, and the mean and the peak of one sample or more."""
    tables = defaultdict(list)
    for one in readings:
        rows, peaks = one.arrays()
        for index, name in enumerate(one.names):
            tables[name].append(np.column_stack([rows[:, :3], rows[:, 3 + index], peaks[:, 1 + index]]))
    return dict(tables)


def _points(table: Floats, blamed: Sequence[int]) -> dict[str, Any]:
    """Ranks take samples at different times, so a point stands for about one sample of each, or more."""
    table = table[table[:, 2].argsort(kind="stable")]
    (ranks, steps), (times, values, peaks) = table[:, :2].T.round().astype(int), table[:, 2:].T
    rounds = int(np.median(np.unique(ranks, return_counts=True)[1]))
    groups = np.array_split(np.arange(len(table)), min(rounds, _POINTS))
    middles = [group[len(group) // 2] for group in groups]
    lowest = [group[values[group].argmin()] for group in groups]
    highest = [group[peaks[group].argmax()] for group in groups]
    return {
        "times": times[middles].tolist(),
        "steps": steps[middles].tolist(),
        "medians": short(np.array([np.median(values[group]) for group in groups])),
        "low": {"values": short(values[lowest]), "ranks": ranks[lowest].tolist()},
        "high": {"values": short(peaks[highest]), "ranks": ranks[highest].tolist()},
        "lines": [
            _line(rank, times[ranks == rank], values[ranks == rank]) for rank in blamed[:_MAX_RANK_LINES]
        ],
    }


def _line(rank: int, times: Floats, values: Floats) -> dict[str, Any]:
    kept = telling_points([values], [values], _POINTS)
    return {"rank": rank, "times": times[kept].tolist(), "values": short(values[kept])}
