"""Stands in for the hooks that frameworks lack."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data.dataloader import _BaseDataLoaderIter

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
    fetch = _BaseDataLoaderIter.__next__

    @functools.wraps(fetch)
    def timed_fetch(batches: _BaseDataLoaderIter) -> Any:
        with context(batches._dataset) or contextlib.nullcontext():
            return fetch(batches)

    return replaced(_BaseDataLoaderIter, "__next__", timed_fetch)
