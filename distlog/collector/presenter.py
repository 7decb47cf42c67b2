"""Makes curves, progress lines and verdicts of the steps that have been put together."""

from collections.abc import Callable, Iterator, KeysView

from distlog.collector.monitor import Monitor
from distlog.collector.progress import ProgressMeter
from distlog.collector.roster import Roster
from distlog.collector.series import Series
from distlog.collector.summary import Summary
from distlog.collector.throughput import rates_of
from distlog.collector.watchdog import Watchdog
from distlog.record.entries import Entry, Sample, Start, Step
from distlog.record.text import name_ranks
from distlog.record.timings import timings_of


class Presenter:
    def __init__(
        self,
        start: Start,
        roster: Roster,
        watchdog: Watchdog,
        user_keys: KeysView[str],
        peak_flops: float | None,
        complain: Callable[[str, str], None],
    ) -> None:
        self.monitor = Monitor(start.world_size)
        self.summary = Summary()
        self._roster = roster
        self._watchdog = watchdog
        self._peak_flops = peak_flops
        self._complain = complain
        self._series = Series(start, user_keys)
        self._progress = ProgressMeter(start)
        self._shown_below = start.start_step
        self._started = False

    def add(self, released: list[Step]) -> Iterator[Entry]:
        steps = []
        for step in released:
            if step.step >= self._shown_below:
                self._shown_below = step.step + 1
                steps.append(step)
            else:
                yield from self._series.add_late(step)
                self._complain(
                    f"step {step.step} came too late from {name_ranks(step.ranks)} for TensorBoard, whose "
                    "points then cover fewer ranks; distlog.read merges them all",
                    "late",
                )
        if steps:
            yield from self._show(steps)

    def add_sample(self, sample: Sample) -> Iterator[Entry]:
        self.monitor.add_sample(sample)
        return self._series.add_sample(sample)

    def due(self, *, final: bool) -> Iterator[Entry]:
        if final:
            yield from self._series.finish()
        yield from self._progress.due(final=final)
        try:
            yield from self.monitor.slow_ranks(final=final)
        except Exception as error:  # noqa: BLE001 - a verdict must cost neither the points nor `close`
            self._complain(f"the diagnosis failed: {error!r}", "diagnosis")

    def _show(self, steps: list[Step]) -> Iterator[Entry]:
        timings = every_step = timings_of(steps, self._roster.info)
        if timings.steps and not self._started:
            # The first step also holds whatever the script did between `init` and its loop.
            timings, self._started = timings[1:], True
        rates = rates_of(steps, timings, self._peak_flops)
        yield from self._series.add(steps, every_step, rates)
        self._progress.add(steps, timings, rates)
        if timings.steps:
            for reader in (self.monitor, self._watchdog, self.summary):
                reader.add(timings)
