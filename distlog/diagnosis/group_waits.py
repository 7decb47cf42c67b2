"""Splits the waiting by process group, and into transfer and waiting for a late rank.

The member that arrives last at a collective waits only for the transfer. So the shortest wait of a group's
members is taken as its transfer time, and the rest of their waiting as waiting for a late rank.
"""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from distlog.diagnosis.stats import mean
from distlog.schema.collectives import Span, from_spans
from distlog.schema.rows import Floats
from distlog.schema.timings import ESTIMATED_WAIT, GROUP_WAIT_PREFIX, Timings
from distlog.utils.gil import share_gil, sharing_gil

ALL_RANKS = "all ranks"  # the label of the one group of a run that does not split its waiting
_PIPELINE_LABEL = "pp"


class LikeGroups(NamedTuple):
    """Groups that should transfer equally fast: they have the same label, stage, size and number of hosts."""

    label: str
    stage: str | None  # None for groups that join pipeline stages
    hosts: int  # 0 if the hosts are not known
    members: tuple[tuple[int, ...], ...]  # the ranks of each group

    def columns(self, timings: Timings) -> NDArray[np.intp]:
        """Return the members' positions in `timings.ranks`, by group and member."""
        share_gil(len(timings.ranks))
        order = np.argsort(timings.ranks)
        return order[np.searchsorted(timings.ranks, self.members, sorter=order)]

    def transfer(self, timings: Timings) -> Floats:
        """Return the transfer time by step and group. It is NaN unless every member's wait is known."""
        return np.asarray(_waits(timings, self.label)[:, self.columns(timings)].min(axis=2))


class Waiting(NamedTuple):
    """The mean seconds per step and rank that were spent waiting in the groups with one label."""

    label: str | None  # None for the waiting that belongs to no known group
    seconds: float
    # These three parts are 0 where they are not known, so they can add up to less than `seconds`.
    transfer_seconds: float = 0.0
    late_seconds: float = 0.0
    pipeline_seconds: float = 0.0  # between stages, where the schedule's bubble hides the other two parts


def find_groups(timings: Timings) -> list[LikeGroups]:
    """Return the groups of two or more ranks whose members are all in `timings` and list each other."""
    labels = _labels(timings)
    claims: defaultdict[tuple[str, tuple[Span, ...]], list[int]] = defaultdict(list)
    for rank in sharing_gil(sorted(timings.info.keys() & timings.ranks)):
        for claim in timings.info[rank].groups.items():
            claims[claim].append(rank)
    groups = [(label, ranks) for (label, spans), ranks in claims.items() if _are_members(ranks, spans)]
    if not labels and "wait" in timings.phases:
        labels, groups = [ALL_RANKS], [(ALL_RANKS, sorted(timings.ranks))]
    alike = defaultdict(list)
    for label, ranks in groups:
        if len(ranks) > 1 and label in labels:
            share_gil(len(timings.ranks))
            hosts = {host_of(timings, rank) for rank in sharing_gil(ranks)}
            stage = None if label == _PIPELINE_LABEL else _common_stage(timings, ranks)
            alike[label, stage, 0 if "" in hosts else len(hosts), len(ranks)].append(tuple(ranks))
    found = (LikeGroups(*key[:3], tuple(sorted(members))) for key, members in alike.items())
    return sorted(found, key=lambda groups: (groups.label, groups.members))


def host_of(timings: Timings, rank: int) -> str:
    return timings.info[rank].host if rank in timings.info else ""


def split_waiting(timings: Timings) -> list[Waiting]:
    """Return the waiting by label, longest first, and then the waiting in no known group."""
    if len(timings.ranks) < 2 or "wait" not in timings.phases or not (timings.phase("wait") > 0).any():
        return []
    groups, rows = find_groups(timings), []
    for label in _labels(timings) or [ALL_RANKS]:
        waits = _waits(timings, label)
        by_rank = np.nan_to_num(mean(waits, axis=0))
        transfer = late = pipeline = 0.0
        for like in (like for like in groups if like.label == label):
            columns = like.columns(timings)
            if like.stage is None:
                pipeline += by_rank[columns].sum()
                continue
            # Only steps that all members finished give the share, because a missing one may be the last.
            shortest, average = waits[:, columns].min(axis=2), waits[:, columns].mean(axis=2)
            with np.errstate(invalid="ignore"):
                share = np.nansum(shortest, axis=0) / np.nansum(average, axis=0)
            transfer += np.nansum(share * by_rank[columns].sum(axis=1))
            late += np.nansum((1 - share) * by_rank[columns].sum(axis=1))
        parts = (float(part) / len(timings.ranks) for part in (by_rank.sum(), transfer, late, pipeline))
        rows.append(Waiting(label, *parts))
    rows = sorted((row for row in rows if row.seconds), key=lambda row: -row.seconds)
    total = float(np.nan_to_num(mean(timings.phase("wait"), axis=0)).mean())
    rest = total - sum(row.seconds for row in rows)
    return [*rows, Waiting(None, rest)] if rest > 0.01 * total else rows


def _labels(timings: Timings) -> list[str]:
    names = sorted(name for name in timings.gauges if name.startswith(GROUP_WAIT_PREFIX))
    return [name.removeprefix(GROUP_WAIT_PREFIX) for name in names]


def _waits(timings: Timings, label: str) -> Floats:
    """Return the seconds spent waiting in a label's groups, by step and rank, or NaN where it is unknown."""
    wait = timings.phase("wait") if "wait" in timings.phases else 0 * timings.wall
    if not (labels := _labels(timings)):
        return wait if label == ALL_RANKS else wait * np.nan
    is_known = wait == wait
    if timings.host_seconds is not None:  # on a GPU, only some steps may be measured
        is_split = np.any([timings.gauges[GROUP_WAIT_PREFIX + name] > 0 for name in labels], axis=0)
        is_known &= (is_split | (wait == 0)) & (timings.gauges.get(ESTIMATED_WAIT, 0) == 0)
    return np.where(is_known, timings.gauges.get(GROUP_WAIT_PREFIX + label, np.nan), np.nan)


def _are_members(ranks: list[int], spans: tuple[Span, ...]) -> bool:
    # The sizes are compared first, because a file may describe a group that is too large to list.
    return sum(len(range(*span)) for span in spans) == len(ranks) and from_spans(spans) == set(ranks)


def _common_stage(timings: Timings, ranks: list[int]) -> str | None:
    """Return the pipeline stage that all of `ranks` are in, or None if they are in several."""
    places = set()
    for rank in sharing_gil(ranks):
        pipeline = timings.info[rank].pipeline if rank in timings.info else None
        position = pipeline.ranks.index(rank) if pipeline and rank in pipeline.ranks else ""
        places.add(f"{timings.stage(rank)}/{position}")
    return places.pop() if len(places) == 1 else None
