"""Tells at once when another rank on this machine exits.

Its link cannot: its DataLoader workers hold the socket open for seconds, and torchrun ends rank 0 sooner.
"""

import os
import select
import threading
from collections.abc import Callable
from pathlib import Path


def process_address() -> str:
    """This process's id, and the kernel and namespace in which that id holds. Empty off Linux."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot}/{os.readlink('/proc/self/ns/pid')}/{os.getpid()}"
    except OSError:
        return ""


class ExitWatch:
    def __init__(self) -> None:
        self._space = process_address().rpartition("/")[0]
        self._watched: dict[int, Callable[[], None]] = {}

    def add(self, address: str, on_exit: Callable[[], None]) -> None:
        space, _, pid = address.rpartition("/")
        if space and space == self._space:
            try:
                self._watched[os.pidfd_open(int(pid))] = on_exit
            except ProcessLookupError:
                on_exit()
            except (OSError, AttributeError):  # a kernel or a Python without pidfd
                pass

    def run(self, stop: threading.Event) -> None:
        while self._space and not stop.is_set():
            poll = select.poll()
            for descriptor in list(self._watched):
                poll.register(descriptor, select.POLLIN)
            for descriptor, _ in poll.poll(100):
                self._watched.pop(descriptor)()
                os.close(descriptor)
        while self._watched:
            os.close(self._watched.popitem()[0])
