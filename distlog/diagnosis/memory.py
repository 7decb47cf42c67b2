"""Finds memory leaks and GPUs that are nearly full, from each rank's system samples."""

import math
import struct
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from msgspec import Struct

from distlog.schema.entries import Finding, Sample
from distlog.schema.findings import GpuMemoryEvidence, MemoryEvidence
from distlog.utils.text import format_ranks

# For each sampled metric, its name in a message and the advice.
_METRICS = {
    "memory_bytes": ("host memory", "Look for a list or a cache that gains an entry in every step."),
    "workers_memory_bytes": (
        "the memory of worker processes",
        "If they load data, look for a cache in the dataset, and keep its index in arrays, not in lists.",
    ),
    "gpu_allocated_bytes": ("GPU memory", "Look for tensors that are kept without .detach() or .item()."),
}
_SPANS, _POINTS_PER_SPAN = 6, 4
_MAX_POINTS = 64
_POINT = struct.Struct("2d")  # the bytes and the step
_SIZES_OF_SPAN = struct.Struct("d8x" * _POINTS_PER_SPAN)
_MIN_BYTES, _MIN_SHARE = 64 * 2**20, 0.05  # memory must grow both by this much and by this share
# The rest of a GPU's memory goes to the CUDA context, NCCL's buffers and fragmentation.
_NEARLY_FULL = 0.9
_MIN_RETRIES = 3  # cuDNN's search for the fastest algorithm can cause one or two in a job that has room


class _Point(NamedTuple):
    bytes: float
    step: int


class _Series(Struct, gc=False):
    """One rank's values of one metric. They are downsampled as the run goes on, to reveal slower leaks.

    A wide job has tens of thousands of these, so they hold nothing that the garbage collector tracks.
    """

    points: bytes = b""  # the finished points, packed
    lowest: float = 0.0  # of the samples in the next point
    lowest_step: int = 0
    samples: int = 0  # in the next point so far
    samples_per_point: int = 1
    growth: tuple[_Point, _Point] | None = None

    def add(self, size: float, step: int) -> bool:
        """Add a value. Return whether growth has now been seen at two downsampled points in a row."""
        if not self.samples or size < self.lowest:
            self.lowest, self.lowest_step = size, step
        self.samples = (self.samples + 1) % self.samples_per_point
        if self.samples:
            return False
        self.points += _POINT.pack(self.lowest, self.lowest_step)
        if len(self.points) == _MAX_POINTS * _POINT.size:
            self.points = b"".join(_POINT.pack(*point) for point in _minima(self.points, 2))
            self.samples_per_point *= 2
        previous, self.growth = self.growth, self._find_growth()
        return bool(previous and self.growth)

    def _find_growth(self) -> tuple[_Point, _Point] | None:
        """Split the latest points into equal spans, and check that the minimum rises from span to span.

        If so, return the first and the last minimum. The check rules out a warm-up, which levels off, and a
        sawtooth, which comes back down.
        """
        if (start := len(self.points) - _SPANS * _POINTS_PER_SPAN * _POINT.size) < 0:
            return None
        if self.lowest - min(_SIZES_OF_SPAN.unpack_from(self.points, start)) < _MIN_BYTES:
            return None  # a quick answer for most ranks
        minima = [_Point(size, int(step)) for size, step in _minima(self.points[start:], _POINTS_PER_SPAN)]
        first, last = minima[0], minima[-1]
        growth = last.bytes - first.bytes
        steady = all(b.bytes - a.bytes > growth / _SPANS / 2 and b.step > a.step for a, b in pairwise(minima))
        return (first, last) if steady and growth >= max(_MIN_BYTES, _MIN_SHARE * first.bytes) else None


def _minima(packed: bytes, length: int) -> list[tuple[float, ...]]:
    """Return the lowest point of each span of this length."""
    points = [*_POINT.iter_unpack(packed)]
    return [min(points[i : i + length]) for i in range(0, len(points), length)]


class MemoryDetector:
    """Reports steady growth of host, worker or GPU memory, and nearly full GPUs, at most once for each."""

    def __init__(self) -> None:
        self._series: dict[str, dict[int, _Series]] = {key: defaultdict(_Series) for key in _METRICS}
        self._nearly_full: dict[int, Sample] | None = {}  # by rank; None once it has been reported

    def add(self, sample: Sample) -> Iterator[Finding]:
        """Add a system sample, and yield a finding for each fault that it confirms.

        A fault is reported only when it is seen twice, so that the finding can include other ranks.
        """
        for key in _METRICS:
            size, by_rank = sample.values.get(key), self._series.get(key)
            if size is not None and by_rank is not None and by_rank[sample.rank].add(size, sample.step):
                yield _describe(key, self._series.pop(key))
        if self._nearly_full is not None and _is_nearly_full(sample):
            if sample.rank in self._nearly_full:
                yield from self.flush()
            else:
                self._nearly_full[sample.rank] = sample

    def flush(self) -> Iterator[Finding]:
        """Report the nearly full GPUs that have been seen only once, as when one of them ends the job."""
        if self._nearly_full:
            samples, self._nearly_full = self._nearly_full, None
            yield _describe_nearly_full(samples)


def _used_share(sample: Sample) -> float:
    return sample.values.get("gpu_peak_bytes", 0) / (sample.values.get("gpu_total_bytes") or math.inf)


def _is_nearly_full(sample: Sample) -> bool:
    """The allocator retries when CUDA has no memory left, which can also be another process's doing."""
    return _used_share(sample) >= _NEARLY_FULL or sample.values.get("gpu_alloc_retries", 0) >= _MIN_RETRIES


def _describe_nearly_full(samples: dict[int, Sample]) -> Finding:
    fullest, step = max(samples.values(), key=_used_share), min(sample.step for sample in samples.values())
    peak, total = (fullest.values.get(f"gpu_{name}_bytes", 0) for name in ("peak", "total"))
    retries = round(max(sample.values.get("gpu_alloc_retries", 0) for sample in samples.values()))
    message = (
        f"GPU memory is nearly full on {format_ranks(samples)} since step {step}: tensors have taken up to "
        f"{peak / 2**30:.1f} GiB of {total / 2**30:.1f} GiB."
    )
    if retries:
        message += (
            f" The allocator had to empty its cache and retry (retries: {retries}), which stalls the GPU."
        )
    message += (
        " A larger batch may end the job. Use smaller batches or activation checkpointing, or reduce "
        "fragmentation with PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True."
    )
    evidence = GpuMemoryEvidence(bytes=peak, total_bytes=total, retries=retries)
    return Finding("gpu_memory", tuple(sorted(samples)), None, step, 0.0, message, evidence)


def _describe(key: str, by_rank: dict[int, _Series]) -> Finding:
    growths = {rank: series.growth for rank, series in by_rank.items() if series.growth}
    first, last = max(growths.values(), key=lambda ends: ends[1].bytes - ends[0].bytes)
    rate = (last.bytes - first.bytes) / (last.step - first.step)
    name, advice = _METRICS[key]
    message = (
        f"{name} has grown steadily on {format_ranks(growths)} since step {first.step}, by "
        f"{rate * 1000 / 2**20:,.0f} MiB per 1,000 steps, and has reached {last.bytes / 2**20:,.0f} MiB. "
        f"This costs no time yet, but the job may run out of memory. {advice}"
    )
    evidence = MemoryEvidence(key=key, bytes=last.bytes, bytes_per_step=rate)
    return Finding("memory", tuple(sorted(growths)), None, first.step, 0.0, message, evidence)
