"""Rank 0, as each rank sees it."""

import itertools
from pathlib import Path
from typing import Protocol

from distlog.collector.options import Options
from distlog.transport.store import StoreFinder
from distlog.transport.threads import Deadline
from distlog.transport.tree import Tree
from distlog.transport.uplink import Uplink
from distlog.world import World, node_count

# The n-th run that a rank opens belongs to the n-th of every other rank. Their `dir` may differ.
_run_numbers = {"run": itertools.count(), "logger": itertools.count()}


class Destination(Protocol):
    """`Home` on rank 0 itself, and an `Uplink` elsewhere."""

    @property
    def dir(self) -> Path: ...

    def post(self, message: bytes) -> bool: ...

    def expect(self, query: int) -> None: ...

    def fetch(self, deadline: Deadline) -> bytes:
        """The answer to the query that is expected, or nothing."""

    def flush(self, deadline: Deadline) -> bool: ...

    def close(self, patience: float, *, failing: bool) -> bool: ...


def open_destination(options: Options, world: World) -> Destination:
    kind = "logger" if options.classic else "run"
    stores = (
        StoreFinder(options.automatic_name or f"{kind}-{next(_run_numbers[kind])}")
        if world.size > 1
        else None
    )
    tree = Tree(world.size, node_count())
    if stores and world.rank != 0:
        return Uplink(world.rank, tree, stores)

    from distlog.collector.home import Home  # only rank 0 pays for importing the writers

    return Home(options, tree, stores)
