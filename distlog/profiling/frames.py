"""Looks at another thread's stack, and tells the user's code in it from the libraries'."""

import functools
import gc
import itertools
import operator
import os
import sys
import sysconfig
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any, TypeVar, cast

import torch

TORCH = os.path.dirname(torch.__file__) + os.sep
DISTLOG = str(Path(__file__).parent.parent) + os.sep
_STANDARD = (sysconfig.get_path("stdlib"), "<frozen")
Result = TypeVar("Result")


def frames_of(thread: threading.Thread) -> list[FrameType]:
    """Innermost first. Let go of them before anything that blocks: they keep the tensors of their calls."""
    # A variable for the innermost would make a cycle when a thread looks at itself.
    outwards: Iterator[Any] = itertools.accumulate(
        itertools.repeat("f_back"),
        getattr,
        initial=_without_collection(sys._current_frames).get(thread.ident or 0, False),
    )
    return _without_collection(functools.partial(list, itertools.takewhile(bool, outwards)))


def _without_collection(call: Callable[[], Result]) -> Result:
    """Python 3.11 may collect garbage while it makes a frame's object, and so let the frame's thread run on.

    It then deadlocks (CPython's gh-106883) or reads freed memory. `call` must be pure C, as all else here is,
    so that no other thread ever sees the collector paused.
    """
    if sys.version_info[:2] != (3, 11) or not gc.isenabled():
        return call()
    # In no variable: it can hold this very frame, and the cycle would keep every thread's locals alive.
    return cast(Result, [*map(operator.methodcaller("__call__"), (gc.disable, call, gc.enable))][1])


def is_standard(file: str) -> bool:
    return file.startswith(_STANDARD) and "-packages" not in file


@functools.lru_cache(maxsize=4096)
def is_library(file: str) -> bool:
    return is_standard(file) or (file.startswith((TORCH, DISTLOG)) and not file.startswith(f"{DISTLOG}demo"))
