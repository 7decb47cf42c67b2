"""Finds a host with a slow network link, from the ranks' `TCP_GAUGES`.

A route is a sending and a receiving host. A slow link slows the routes to and from its host, and no others.
"""

from collections import defaultdict
from statistics import median
from typing import NamedTuple

import numpy as np

from distlog.diagnosis.group_waits import host_of
from distlog.schema.timings import TCP_GAUGES, Timings
from distlog.utils.gil import sharing_gil

_MIN_READINGS = 3
_SLOW_FACTOR = 4
_MIN_BUSY_SHARE = 0.75  # of the transfer time
_DELAYED_ACK_SECONDS = 0.04  # a connection can stay busy for this long after its last byte has arrived


class SlowLink(NamedTuple):
    hosts: tuple[str, ...]  # one host, or two if either may be at fault
    bytes_per_s: float
    peer_bytes_per_s: float  # on the routes between other hosts
    lost_seconds: float  # of a step's transfer time


def find_slow_link(timings: Timings, step_seconds: float, transfer_seconds: float) -> SlowLink | None:
    """Return the end that all slow routes have in common, if those routes explain `transfer_seconds`."""
    routes = _measure_routes(timings)
    slowest = min((rate for rate, _ in routes.values()), default=0)
    if not (faster := sorted(rate for rate, _ in routes.values() if rate > 2 * slowest)):
        return None
    normal = faster[len(faster) // 2]
    # Healthy routes differ too, so a slow one must also be nearer to the slowest than to the normal rate.
    limit = min(normal / _SLOW_FACTOR, (slowest * normal) ** 0.5)
    slow = {route: figures for route, figures in routes.items() if figures[0] <= limit}
    if not slow or not (hosts := frozenset.intersection(*map(frozenset, slow))):
        return None
    rate, busy_share = max(slow.values(), key=lambda figures: figures[1])
    busy = busy_share * step_seconds
    normal_busy = busy * rate / normal
    busy = max(busy - _DELAYED_ACK_SECONDS, min(busy, transfer_seconds))
    # A route that is seldom busy does not hold the job up: the collectives may use another network.
    if busy < max(_MIN_BUSY_SHARE * transfer_seconds, _SLOW_FACTOR * normal_busy):
        return None
    return SlowLink(tuple(sorted(hosts)), rate, normal, min(transfer_seconds, busy - normal_busy))


def _measure_routes(timings: Timings) -> dict[tuple[str, str], tuple[float, float]]:
    """Return each route's median rate and busy share. A route to a machine outside the job is left out."""
    if not timings.gauges.keys() >= {*TCP_GAUGES}:
        return {}
    cells = np.nonzero(timings.gauges[TCP_GAUGES[0]] > 0)
    rates, shares, local, peers = (timings.gauges[name][cells].tolist() for name in TCP_GAUGES)
    hosts = [host_of(timings, rank) for rank in sharing_gil(timings.ranks)]
    senders = [hosts[column] for column in cells[1].tolist()]
    host_at: dict[float, str] = {}
    for address, host in set(zip(local, senders, strict=True)):
        host_at[address] = "" if address in host_at else host  # hosts can share a private address
    readings = defaultdict(list)
    for sender, peer, *figures in zip(senders, peers, rates, shares, strict=True):
        if sender and host_at.get(peer, "") not in ("", sender):
            readings[sender, host_at[peer]].append(figures)
    return {
        route: (median(rate for rate, _ in figures), median(share for _, share in figures))
        for route, figures in readings.items()
        if len(figures) >= _MIN_READINGS
    }
