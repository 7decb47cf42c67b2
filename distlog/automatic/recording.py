"""The run that the hooks feed: one that is opened for the script, or the script's own."""

import contextlib
import gc
import os
import shutil
import time
import weakref
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from distlog.automatic import seams
from distlog.automatic.settings import Settings, first_process
from distlog.profiling.profiler import Profiler
from distlog.run import Run

# A run that has lasted longer is a stage of the job, and not just its set-up.
_PRELUDE_SECONDS = 60
_CONTENTS = {"record", "tensorboard", "meta.txt", "train.log"}


class Recording:
    def __init__(self, settings: Settings, on_error: Callable[[Exception], None]) -> None:
        self.profiler: Profiler | None = None
        self._settings = settings
        self._on_error = on_error
        self._first_process = first_process()
        self._run: Run | None = None
        self._opened_at = 0.0
        self._models: weakref.WeakSet[Module] = weakref.WeakSet()

    def open(self, name: str) -> None:
        """Unless there is a run, or this is a child of a rank, such as a loader's worker, and no rank."""
        if self.profiler is None and (os.getpid() == self._first_process or has_process_group()):
            self._sign_receipt()
            seams.keep_warnings_apart(True)
            self._run, self._opened_at = seams.open_run(self._settings, name), time.monotonic()
            seams.guard_hooks(self._run.profiler, self._on_error)
            self._use(self._run.profiler)

    def watch(self, model: Module) -> None:
        if self._run is not None and isinstance(model, DistributedDataParallel) and self._has_ddp():
            # The profiler keeps a wrapper alive, and a script that builds one for each fold needs the memory.
            self._run.profiler.watcher.detach()
            gc.collect()
            self._use(self._run.profiler)
        self._models.add(model)
        if self.profiler is not None:
            self.profiler.watch(model)

    def watch_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        if self.profiler is not None:
            self.profiler.watcher.watch_optimizer(optimizer)

    def step(self) -> None:
        """A script that has opened a run ends its steps itself."""
        if self._run is not None:
            self._run.step()

    def give_way(self, profiler: Profiler | None) -> None:
        """The script is about to open a run of its own."""
        self._sign_receipt()
        self.withdraw()
        seams.keep_warnings_apart(False)
        if profiler is not None:
            self._use(profiler)

    def withdraw(self) -> None:
        """Close the automatic run, and if it was only a prelude, remove it."""
        if (run := self._run) is not None:
            self._run = self.profiler = None
            seams.abandon(run)
            if run.rank == 0 and time.monotonic() - self._opened_at < _PRELUDE_SECONDS:
                _remove(run.dir)

    def close(self) -> None:
        if self._run is not None:
            self._run.close()

    def _use(self, profiler: Profiler) -> None:
        self.profiler = profiler
        for model in self._models:
            profiler.watch(model)

    def _has_ddp(self) -> bool:
        return any(isinstance(model, DistributedDataParallel) for model in self._models)

    def _sign_receipt(self) -> None:
        with contextlib.suppress(OSError), open(self._settings.receipt, "r+") as receipt:
            receipt.write("opened")


def has_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def _remove(folder: Path) -> None:
    """Unless something else has been written there."""
    with contextlib.suppress(OSError):
        if set(os.listdir(folder)) == _CONTENTS and len(os.listdir(folder / "tensorboard")) == 1:
            shutil.rmtree(folder)
