"""Writes the entries by which the run record shows that rank 0 is alive, and when it was suspended."""

import time
from collections.abc import Callable, Mapping

from distlog.collector.ranks import RankTable
from distlog.diagnosis.goodput import named_loss
from distlog.record import writer
from distlog.schema.entries import Finding, Heartbeat, RankStatus, Suspension
from distlog.sinks.manager import SinkWorker
from distlog.utils.threads import Deadline

_MIN_SUSPENSION_SECONDS = 5.0  # one pass of the collector can take a second in a wide job
_MAX_SUSPENDED_CPU_SHARE = 0.2


class HeartbeatWriter:
    """The collector calls `write` in each of its passes."""

    def __init__(
        self, record: SinkWorker, start_step: int, open_step: Callable[[], Mapping[str, float]]
    ) -> None:
        """`open_step` returns rank 0's seconds by phase since its last step ended."""
        self._record = record
        self._open_step = open_step
        self._next_heartbeat = Deadline(0)
        self._last_pass = time.monotonic(), time.process_time(), start_step
        self._stored_state: tuple[list[RankStatus], Finding | None, dict[str, float]] = [], None, {}

    def write(self, ranks: RankTable, suspected_hang: Finding | None) -> None:
        """Write a heartbeat if one is due. Skip it if the disk lags."""
        self._note_suspension(ranks.states[0].status.step if 0 in ranks.states else 0)
        if not self._next_heartbeat.left and not self._record.queue:
            self._next_heartbeat = Deadline(writer.HEARTBEAT_SECONDS * 0.9)
            previous = self._stored_state
            self._stored_state = ranks.statuses(), suspected_hang, self._open_pauses()
            unchanged = self._stored_state == previous
            heartbeat = Heartbeat(time.time()) if unchanged else Heartbeat(time.time(), *self._stored_state)
            self._record.put([heartbeat])

    def last_heartbeat(self, *, interrupted: bool) -> Heartbeat:
        return Heartbeat(time.time(), *self._stored_state[:2], self._open_pauses(), interrupted)

    def _note_suspension(self, step: int) -> None:
        """A call that holds the GIL also stops the collector, but it uses the CPU."""
        began, cpu_before, first_step = self._last_pass
        now, cpu_now = time.monotonic(), time.process_time()
        self._last_pass, seconds = (now, cpu_now, step), now - began
        if seconds > _MIN_SUSPENSION_SECONDS and cpu_now - cpu_before < _MAX_SUSPENDED_CPU_SHARE * seconds:
            self._record.put([Suspension(first_step, step, seconds)])

    def _open_pauses(self) -> dict[str, float]:
        """A step that never ends has no stored times, but it may hold the last checkpoint or evaluation."""
        return {phase: seconds for phase, seconds in self._open_step().items() if named_loss(phase)}
