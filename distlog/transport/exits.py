"""Tells at once when another rank on this machine exits.

Its link cannot: its DataLoader workers hold the socket open for seconds, and torchrun ends the others sooner.
"""

import contextlib
import os
import select
import socket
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
        self._known: set[str] = set()
        self._watched: dict[int, Callable[[], None]] = {}
        self._bell, self._ringing = socket.socketpair()
        self._stopped = False

    def add(self, address: str, on_exit: Callable[[], None]) -> None:
        space, _, pid = address.rpartition("/")
        if space and space == self._space and pid not in self._known:
            self._known.add(pid)
            try:
                self._watched[os.pidfd_open(int(pid))] = on_exit
                self._bell.send(b".")
            except ProcessLookupError:
                on_exit()
            except (OSError, AttributeError):  # a kernel or a Python without pidfd
                pass

    def stop(self) -> None:
        with self._bell, contextlib.suppress(OSError):  # off Linux `run` has already ended
            self._stopped = True
            self._bell.send(b".")

    def run(self) -> None:
        with self._ringing:
            while self._space and not self._stopped:
                poll = select.poll()
                for descriptor in (self._ringing.fileno(), *self._watched):
                    poll.register(descriptor, select.POLLIN)
                for descriptor, _ in poll.poll():
                    if descriptor in self._watched:
                        self._watched.pop(descriptor)()
                        os.close(descriptor)
                    else:
                        self._ringing.recv(1)
        while self._watched:
            os.close(self._watched.popitem()[0])
