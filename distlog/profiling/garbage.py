"""Times Python's garbage collector, which stops every thread of the process."""

import gc
import time

from distlog.torch_internals import never_compiled_alone


class CollectionTimer:
    def __init__(self) -> None:
        self._seconds = 0.0
        self._began: float | None = None
        gc.callbacks.append(self._on_collection)

    def take(self) -> float:
        """The seconds of collecting since the last call."""
        seconds, self._seconds = self._seconds, 0.0
        return seconds

    def close(self) -> None:
        if self._on_collection in gc.callbacks:
            gc.callbacks.remove(self._on_collection)

    @never_compiled_alone
    def _on_collection(self, phase: str, _: object) -> None:
        if phase == "start":
            self._began = time.perf_counter()
        elif self._began is not None:
            self._seconds += time.perf_counter() - self._began
