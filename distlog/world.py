"""Who this process is within its job."""

import multiprocessing
import os
import sys
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class World:
    rank: int = 0
    size: int = 1
    local_rank: int | None = None
    local_size: int | None = None


def find_world() -> World | None:
    """This process's place in its job, or None when nothing says that it is part of one.

    The default process group knows best. Before it exists, the innermost launcher does.
    """
    launched = _from_torchrun() or _from_mpirun() or _from_srun()
    if not (dist := _process_group()):
        return launched
    rank, size = dist.get_rank(), dist.get_world_size()
    if launched and (launched.rank, launched.size) == (rank, size):
        return launched
    # The launcher's task spawned this process, so its local rank describes the parent.
    return World(rank, size, _number("LOCAL_RANK"))


def node_count() -> int | None:
    """The job's nodes, if the launcher says. Unlike a local size, it is the same on every rank."""
    return _number("GROUP_WORLD_SIZE") or _number("SLURM_STEP_NUM_NODES")


def rank_may_come_later() -> bool:
    """A child of `mp.spawn` learns its rank from `init_process_group`. Slurm's variables are its parent's."""
    return multiprocessing.parent_process() is not None and not _process_group() and _number("RANK") is None


def _process_group() -> Any:
    # A process that has not imported torch has none.
    dist = sys.modules.get("torch.distributed")
    return dist if dist and dist.is_available() and dist.is_initialized() else None


def _from_torchrun() -> World | None:
    rank = _number("RANK")
    if rank is None:
        return None
    size = _number("WORLD_SIZE") or _number("SLURM_STEP_NUM_TASKS") or rank + 1
    if rank >= size:
        raise ValueError(f"RANK is {rank}, but the job has only {size} ranks: check RANK and WORLD_SIZE")
    local_rank = _number("LOCAL_RANK")
    # Unless the two ranks agree, Slurm's local rank is that of the task that spawned this process.
    if local_rank is None and _number("SLURM_PROCID") == rank:
        local_rank = _number("SLURM_LOCALID")
    return World(rank, size, local_rank, _number("LOCAL_WORLD_SIZE"))


def _from_mpirun() -> World | None:
    rank, size, local_rank, local_size = (
        _number(f"OMPI_COMM_WORLD_{name}") for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")
    )
    return None if rank is None or size is None else World(rank, size, local_rank, local_size)


def _from_srun() -> World | None:
    rank, tasks = _number("SLURM_PROCID"), _number("SLURM_STEP_NUM_TASKS")
    # A batch script and an interactive shell also have SLURM_PROCID=0, and no peers.
    if rank is None or (rank == 0 and (tasks in (None, 1) or "SLURM_PTY_PORT" in os.environ)):
        return None
    return World(rank, tasks or _number("SLURM_NTASKS") or rank + 1, _number("SLURM_LOCALID"))


def _number(variable: str) -> int | None:
    text = os.environ.get(variable, "").strip()
    # Several frameworks set -1 to mean "not distributed".
    if text in ("", "-1"):
        return None
    if not text.isdecimal():
        raise ValueError(f"the environment variable {variable} must be a whole number, not {text!r}")
    return int(text)
