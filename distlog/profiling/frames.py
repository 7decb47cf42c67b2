"""Looks at another thread's stack, and tells the user's code in it from the libraries'."""

import functools
import gc
import os
import sys
import sysconfig
import threading
from pathlib import Path
from types import FrameType

import torch

TORCH = os.path.dirname(torch.__file__) + os.sep
DISTLOG = str(Path(__file__).parent.parent) + os.sep
_STANDARD = (sysconfig.get_path("stdlib"), "<frozen")
# There a garbage collection inside `_current_frames` can deadlock the process (CPython's gh-106883).
_COLLECTION_DEADLOCKS = (3, 11) <= sys.version_info < (3, 11, 9)


def innermost_frame(thread: threading.Thread) -> FrameType | None:
    """Let go of it before anything that blocks: it would keep the tensors of a call that returns."""
    pause_collector = _COLLECTION_DEADLOCKS and gc.isenabled()
    if pause_collector:
        gc.disable()
    try:
        return sys._current_frames().get(thread.ident or 0)
    finally:
        if pause_collector:
            gc.enable()


def is_standard(file: str) -> bool:
    return file.startswith(_STANDARD) and "-packages" not in file


@functools.lru_cache(maxsize=4096)
def is_library(file: str) -> bool:
    return is_standard(file) or (file.startswith((TORCH, DISTLOG)) and not file.startswith(f"{DISTLOG}demo"))
