"""Shares an evaluation set between ranks."""

from collections.abc import Iterator, Sized

from torch.utils.data import Sampler

from distlog.world import World, find_world


class EvalSampler(Sampler[int]):
    """Gives each sample to exactly one rank, in order.

    `DistributedSampler` repeats samples until all ranks have equally many, which skews a metric. Here
    ranks may get different numbers of batches, so the loop must hold no collective: under DDP, evaluate
    `model.module`.
    """

    def __init__(self, dataset: Sized, num_replicas: int | None = None, rank: int | None = None) -> None:
        world = find_world() or World()
        num_replicas = world.size if num_replicas is None else num_replicas
        rank = world.rank if rank is None else rank
        if not 0 <= rank < num_replicas:
            raise ValueError(f"rank must be at least 0 and below num_replicas ({num_replicas}), not {rank}")
        self._indices = range(rank, len(dataset), num_replicas)

    def __iter__(self) -> Iterator[int]:
        return iter(self._indices)

    def __len__(self) -> int:
        return len(self._indices)
