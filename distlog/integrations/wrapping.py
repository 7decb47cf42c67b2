"""Stands in for the hooks that frameworks lack."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from distlog.torch_internals import NEXT_BATCH, dataset_of

Context = contextlib.AbstractContextManager[None]


@contextlib.contextmanager
def replaced(owner: Any, name: str, replacement: Any) -> Iterator[None]:
    """It stays if something else has wrapped it meanwhile, so it must be harmless afterwards."""
    original = vars(owner).get(name)
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        if vars(owner).get(name) is replacement:
            delattr(owner, name) if original is None else setattr(owner, name, original)


def around_each_batch(context: Callable[[Any], Context | None]) -> Context:
    """Fetch every DataLoader's batches inside what `context` gives for its dataset.

    Accelerate's loaders hold a DataLoader, but also talk to other ranks, which must not count as `data`.
    """
    fetch = getattr(*NEXT_BATCH)

    @functools.wraps(fetch)
    def timed_fetch(batches: Any) -> Any:
        with context(dataset_of(batches)) or contextlib.nullcontext():
            return fetch(batches)

    return replaced(*NEXT_BATCH, timed_fetch)
