"""Feeds one sink from a thread of its own, so that a slow or broken sink affects nothing else."""

import time
from collections.abc import Callable

from distlog.record import codec
from distlog.record.entries import Entry
from distlog.sinks import Sink
from distlog.transport.backlog import Backlog
from distlog.transport.threads import start_thread

_BATCH_BYTES = 1 << 20
_RETRY_SECONDS = 0.3
_BLOCKED_SECONDS = 10.0
_decode = codec.decoder(list[Entry])


class Feed:
    """A sink `on_disk` writes all or nothing, so after an OSError it is given the same entries again."""

    def __init__(self, name: str, sink: Sink, complain: Callable[[str, str], None], *, on_disk: bool) -> None:
        self.name = name
        self.backlog = Backlog()
        self._sink = sink
        self._on_disk = on_disk
        self._complain = complain
        self._refused = self._failed = 0
        self._writing_since: float | None = None
        self.thread = start_thread(f"sink-{name}", self._run)

    @property
    def lost(self) -> int:
        """Entries that the sink has not taken, and will not."""
        return self._refused + self._failed

    def put(self, batch: bytes, entries: int) -> None:
        since = self._writing_since
        if not self.backlog.put(batch):
            self._refused += entries
            self.complain("cannot keep up, so entries are being dropped")
        elif since is not None and time.monotonic() - since > _BLOCKED_SECONDS:
            self.complain("is not responding")

    def complain(self, fault: str) -> None:
        # One disk fails several sinks, and is said once.
        self._complain(f"{self.name} {fault}; training goes on", "disk" if self._on_disk else self.name)

    def give_up(self) -> None:
        """Count what is still waiting as lost."""
        if waiting := self.backlog.peek():
            self._refused += sum(len(_decode(batch)) for batch in waiting)
            self.complain("is not responding, and lacks the end of the run")
        self.backlog.end()

    def _run(self) -> None:
        backlog = self.backlog
        while True:
            with backlog.changed:
                backlog.changed.wait_for(lambda: backlog or backlog.ended)
            if backlog.ended:
                break
            batches = backlog.peek(_BATCH_BYTES)
            entries = [entry for batch in batches for entry in _decode(batch)]
            error = self._survive(self._sink.write, entries)
            if self._on_disk and isinstance(error, OSError):
                backlog.failed(pause=_RETRY_SECONDS)
                continue
            self._failed += len(entries) if error else 0
            backlog.done(len(batches))
        self._survive(self._sink.close)

    def _survive(self, method: Callable[..., None], *arguments: object) -> BaseException | None:
        self._writing_since = time.monotonic()
        try:
            method(*arguments)
        except (Exception, SystemExit) as error:  # noqa: BLE001 - a sink may raise anything
            self.complain(f"cannot be written ({type(error).__name__}: {error})")
            return error
        finally:
            self._writing_since = None
        return None
