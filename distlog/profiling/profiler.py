"""The calls that say which phase a rank is in."""

import contextlib
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from typing import Any, Generic, TypeVar

import torch
from torch.compiler import is_dynamo_compiling

from distlog.meters.time_meter import TimeMeter, TimeState
from distlog.profiling.stopwatch import Stopwatch
from distlog.profiling.timeline import Phase, Timeline
from distlog.profiling.watcher import Watcher
from distlog.record.entries import STANDARD_PHASES
from distlog.transport.collective import Group, gather_states

MAX_PHASES = 200
MAX_PHASE_LENGTH = 100
_NOT_COPIED = ("timeline", "watcher", "_phases")
Item = TypeVar("Item")


class Profiler:
    """Splits this rank's time into phases. Time that no phase claims is `other`.

    `run.profiler` is one. One of your own keeps, in `meters`, the last `k` rounds of `tic` and `toc`.
    """

    def __init__(self, k: int = 10) -> None:
        self._stopwatch = Stopwatch(k)
        self.timeline = Timeline()
        self.watcher = Watcher(self.timeline)
        self._phases = {name: Phase(self.timeline, name) for name in STANDARD_PHASES}

    def watch(self, model: torch.nn.Module, optimizer: torch.optim.Optimizer | None = None) -> None:
        """Time `forward`, `backward` and `optimizer`, and under DDP the `wait` for other ranks.

        Call it once for each model or optimizer.
        """
        if not isinstance(model, torch.nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
        # Accelerate and Lightning wrap the optimizer in one that takes no hooks.
        while (
            isinstance(inner := getattr(optimizer, "optimizer", None), torch.optim.Optimizer)
            and inner is not optimizer
        ):
            optimizer = inner
        if not isinstance(optimizer, torch.optim.Optimizer | None):
            raise TypeError(
                f"optimizer must be a torch.optim.Optimizer, not {type(optimizer).__name__}: "
                "call watch once for each optimizer"
            )
        self.watcher.watch_model(model)
        if optimizer is not None:
            self.watcher.watch_optimizer(optimizer)

    def iterate(self, iterable: Iterable[Item]) -> "TimedIterable[Item]":
        """The same items, with the time spent fetching them booked as `data`."""
        return TimedIterable(iterable, self._phases["data"])

    def phase(self, name: str) -> contextlib.AbstractContextManager[None]:
        """Book the time inside a `with` block to `name`, less that of the phases nested in it."""
        if is_dynamo_compiling():  # timing part of a graph would break it
            return contextlib.nullcontext()
        try:
            return self._phases[name]
        except KeyError:
            pass  # outside this block, a bad name's error does not show this one as its context
        return self._new_phase(name)

    @property
    def k(self) -> int:
        return self._stopwatch.k

    @property
    def meters(self) -> OrderedDict[str, TimeMeter]:
        """Each name's total time in each of the last `k` rounds."""
        return self._stopwatch.meters

    @property
    def times(self) -> OrderedDict[str, list[float]]:
        """The seconds of each `toc` in this round, by name."""
        return self._stopwatch.times

    def tic(self) -> None:
        """Set the mark."""
        self._stopwatch.tic()
        self._claim("other")

    def toc(self, name: str) -> None:
        """Book the time since the mark to `name`, and set the mark."""
        self.phase(name)  # checks the name
        self._stopwatch.toc(name)
        self._claim(str.__str__(name))

    def start(self) -> None:
        """Begin a round, dropping one that was not ended."""
        self._stopwatch.start()
        self._claim("other")

    def end(self) -> None:
        """Add this round to `meters`, and begin the next."""
        self._stopwatch.end()
        self._claim("other")

    def __str__(self) -> str:
        return "  ".join(f"{name}: {meter}" for name, meter in self.meters.items())

    def tb_log(self, tb_logger: Any, prefix: str = "", step: int | None = None) -> None:
        for name, meter in self.meters.items():
            meter.tb_log(tb_logger, prefix + name, step=step)

    def all_reduce(self, group: Group = None) -> "Profiler":
        """Wait for every rank of `group`, and return a new profiler whose meters hold the times of all."""
        states = {name: meter.state() for name, meter in self.meters.items()}
        by_rank = gather_states("Profiler", states, dict[str, TimeState], group)
        merged = Profiler(self.k)
        for name in dict.fromkeys(name for states in by_rank for name in states):
            merged.meters[name] = TimeMeter.merged([states[name] for states in by_rank if name in states])
        return merged

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the same rounds, and watches nothing."""
        return {name: value for name, value in vars(self).items() if name not in _NOT_COPIED}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Profiler.__init__(self)
        vars(self).update(state)

    def _claim(self, name: str) -> None:
        if self.timeline.on_training_thread():
            self.timeline.claim(name)

    def _new_phase(self, name: str) -> Phase:
        if not (isinstance(name, str) and 0 < len(name) <= MAX_PHASE_LENGTH and name.isprintable()):
            raise ValueError(f"a phase's name must be 1 to {MAX_PHASE_LENGTH} printable characters: {name!r}")
        if len(self._phases) >= MAX_PHASES:
            raise ValueError(f"{name!r} would pass the limit of {MAX_PHASES} phases: reuse their names")
        return self._phases.setdefault(name, Phase(self.timeline, str.__str__(name)))


class TimedIterable(Generic[Item]):
    """Has the length of what it wraps, and can be iterated as often."""

    def __init__(self, iterable: Iterable[Item], data: Phase) -> None:
        self._iterable = iterable
        self._data = data

    def __iter__(self) -> Iterator[Item]:
        with self._data:  # a DataLoader starts its workers here
            return _TimedIterator(iter(self._iterable), self._data)

    def __len__(self) -> int:
        return len(self._iterable)  # type: ignore[arg-type]


class _TimedIterator(Iterator[Item]):
    """Not a generator, which would keep the last batch alive and end at the first exception."""

    def __init__(self, items: Iterator[Item], data: Phase) -> None:
        self._items = items
        self._data = data

    def __next__(self) -> Item:
        with self._data:
            return next(self._items)
