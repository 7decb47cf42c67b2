"""Shares gloo devices among a process's links. Each has a thread that wakes 100 times a second."""

import ctypes
import os
import threading
from collections import Counter
from typing import Any

from distlog import torch_internals


def pin(value: object) -> None:
    """Until `unpin`, nothing destroys it. At exit or in a forked child, gloo's destructors can hang."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


def unpin(value: object) -> None:
    ctypes.pythonapi.Py_DecRef(ctypes.py_object(value))


class _Devices:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._by_address: dict[str | None, Any] = {}
        self._users: Counter[str | None] = Counter()

    def borrow(self, address: str | None) -> Any:
        with self._lock:
            if not self._users[address]:
                self._by_address[address] = torch_internals.gloo_device(address)
                pin(self._by_address[address])
            self._users[address] += 1
            return self._by_address[address]

    def give_back(self, address: str | None) -> None:
        with self._lock:
            self._users[address] -= 1
            if not self._users[address]:
                unpin(self._by_address.pop(address))


_by_process: dict[int, _Devices] = {}


def devices() -> _Devices:
    """This process's. Those that a forked child inherits have no threads."""
    return _by_process.setdefault(os.getpid(), _Devices())
