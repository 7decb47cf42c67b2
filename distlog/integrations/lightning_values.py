"""Takes the values of Lightning's `self.log` before it reduces them, while their batch sizes are known."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from distlog.integrations.attempts import Attempts
from distlog.integrations.wrapping import replaced
from distlog.record.values import Reduce
from distlog.torch_internals import never_compiled

_REDUCTIONS: dict[str, Reduce] = {"mean": "mean", "avg": "mean", "sum": "sum", "min": "min", "max": "max"}
_MERGES: dict[Reduce, Any] = {"mean": torch.add, "sum": torch.add, "min": torch.minimum, "max": torch.maximum}


class _Epoch(NamedTuple):
    total: torch.Tensor
    n: Any
    reduce: Reduce


class Values:
    """A logger would get one micro-batch every `log_every_n_steps`, and means without their weights."""

    def __init__(self, attempts: Attempts) -> None:
        self._attempts = attempts
        self._taken: set[str] = set()
        self._epochs: dict[str, _Epoch] = {}

    def follow(self, trainer: Any) -> None:
        """Listen to the loop that is starting."""
        results = trainer._results
        if "log" in vars(results):
            return
        log = results.log

        @never_compiled
        def log_and_take(hook: str, name: str, value: Any, **options: Any) -> None:
            syncs = options["sync_dist"] and options["on_step"]
            with self._attempts.phase("wait" if syncs else None):
                log(hook, name, value, **options)
            # A torchmetrics Metric merges itself, and comes through the logger.
            if options["logger"] and isinstance(value, torch.Tensor):
                self._take(results, name, value.detach(), options)

        self._attempts.undo.enter_context(replaced(results, "log", log_and_take))
        self._attempts.undo.callback(self._epochs.clear)
        self._attempts.undo.callback(self._taken.clear)

    def log_the_rest(self, metrics: Mapping[str, Any]) -> None:
        """Lightning's own result for an epoch is only the sign that the epoch has ended."""
        if (run := self._attempts.run) is None:
            return
        for key in self._epochs.keys() & metrics.keys():
            total, n, reduce = self._epochs.pop(key)
            run.log({key: total / n if reduce == "mean" else total}, n, reduce)
        run.log(self._attempts.numbers_in({key: metrics[key] for key in metrics if key not in self._taken}))

    def _take(self, results: Any, name: str, value: torch.Tensor, options: Mapping[str, Any]) -> None:
        on_step, on_epoch, index = options["on_step"], options["on_epoch"], results.dataloader_idx
        loader = f"/dataloader_idx_{index}" if options["add_dataloader_idx"] and index is not None else ""
        suffixes = ("_step", "_epoch") if on_step and on_epoch else ("", "")
        step_key, epoch_key = (f"{name}{suffix}{loader}" for suffix in suffixes)
        self._taken.update((step_key, epoch_key))
        run = self._attempts.run
        if run is None or (options["rank_zero_only"] and run.rank != 0):
            return
        how = options["reduce_fx"]
        reduce = _REDUCTIONS[getattr(how, "__name__", how).lower()]
        n = options["batch_size"] if options["batch_size"] is not None else _size_of(results.batch)
        n = 1 if n is None else n
        if not results.training:  # all of an evaluation lies within one step
            run.log({epoch_key: value}, n, reduce)
            return
        if on_step:
            run.log({step_key: value}, n, reduce)
        if on_epoch:
            self._add_to_epoch(epoch_key, value, n, reduce)

    def _add_to_epoch(self, key: str, value: torch.Tensor, n: Any, reduce: Reduce) -> None:
        total = value.to(torch.float64 if value.is_cpu or value.is_cuda else torch.float32) * (
            n if reduce == "mean" else 1
        )
        if earlier := self._epochs.get(key):
            total, n = _MERGES[reduce](earlier.total, total), earlier.n + n
        self._epochs[key] = _Epoch(total, n, reduce)


def _size_of(batch: Any) -> int | None:
    """The length of its first tensor. Lightning's own function for this warns or raises if it is unsure."""
    if isinstance(batch, torch.Tensor):
        return len(batch) if batch.ndim else 1
    if dataclasses.is_dataclass(batch):
        batch = [getattr(batch, field.name, None) for field in dataclasses.fields(batch)]
    parts = batch.values() if isinstance(batch, Mapping) else batch if isinstance(batch, list | tuple) else ()
    return next((size for size in map(_size_of, parts) if size is not None), None)
