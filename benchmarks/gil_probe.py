"""Measures how long a thread is kept from the GIL, apart from the time that it waits for a core (on Linux).

The thread sleeps a millisecond at a time, and notes how late it wakes. On a busy machine most of that is the
scheduler's doing, in two ways. The thread itself may wait for a core, and that time is subtracted. Or the
GIL's holder may wait for one, so a wait counts only up to the CPU time that the process's other threads used
meanwhile. Some of that CPU time is spent without the GIL, so the result is rather too high than too low.
"""

import ctypes
import os
import sys
import threading
import time

import numpy as np

NAP_SECONDS = 0.001


class GilProbe:
    """Only the thread that creates it may use it."""

    def __init__(self):
        self._libc = ctypes.PyDLL(None)  # `os.pread` would release the GIL, and hide a wait from the probe
        self._schedstat = os.open("/proc/thread-self/schedstat", os.O_RDONLY)
        self._buffer = ctypes.create_string_buffer(128)
        self._for_gil, self._late = [], []

    def sleep(self, seconds):
        end = time.perf_counter() + seconds
        while (nap := min(end - time.perf_counter(), NAP_SECONDS)) > 0:
            before = self._clocks()
            time.sleep(nap)
            wall, queued, others = (now - then for now, then in zip(self._clocks(), before, strict=True))
            self._late.append(wall - nap)
            self._for_gil.append(min(wall - nap - queued, others))

    def take(self):
        """Return the seconds of waiting for the GIL, and of lateness, of each nap since the last call."""
        result, self._for_gil, self._late = (np.array(self._for_gil), np.array(self._late)), [], []
        return result

    def _clocks(self):
        size = self._libc.pread(self._schedstat, self._buffer, len(self._buffer), ctypes.c_long(0))
        queued = int(self._buffer.raw[:size].split()[1]) / 1e9
        return time.perf_counter(), queued, time.process_time() - time.thread_time()


def measure_planted_hold(seconds):
    """Let another thread keep the GIL for this much CPU time. Return the longest wait that a probe sees."""

    def hold():
        time.sleep(seconds)
        end = time.thread_time() + seconds
        while time.thread_time() < end:
            pass

    probe, holder, interval = GilProbe(), threading.Thread(target=hold), sys.getswitchinterval()
    sys.setswitchinterval(1)
    holder.start()
    while holder.is_alive():
        probe.sleep(NAP_SECONDS)
    sys.setswitchinterval(interval)
    return probe.take()[0].max()
