"""Watches the training thread from the side: whether it gets anywhere, and if not, where it stands."""

import itertools
import os
import re
import sys
import sysconfig
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path

import torch

from distlog import torch_internals
from distlog.record.messages import Halt

_STILL_SECONDS = 0.9
_MAX_FRAMES = 60
# Reading or writing this much is progress, as a checkpoint makes. A chatty log is not.
_PROGRESS_BYTES = 256 << 10
_LONGEST_COMPILATION_SECONDS = 1800

_TORCH = os.path.dirname(torch.__file__) + os.sep
_DISTLOG = str(Path(__file__).parent.parent) + os.sep
_COMPILING = re.compile(r"_dynamo/convert_frame|_inductor/(compile_fx|async_compile)|utils/cpp_extension")
_WAITING = re.compile(r"distributed/(?!elastic|checkpoint/filesystem)|nn/parallel/|autograd/|cuda/")


class Pulse:
    def __init__(self, activity: Callable[[], int]) -> None:
        self.thread = threading.current_thread()
        self._activity = activity
        self._seen = activity()
        self._active_at = time.monotonic()
        self._extra = 0
        self._stack: list[tuple[str, int, str]] = []
        self._bytes = 0

    def take(self) -> tuple[int, Halt | None]:
        """A count that rises with any progress, and the thread's place once it stops calling distlog."""
        now, activity = time.monotonic(), self._activity()
        if activity != self._seen:
            self._seen, self._active_at, self._stack = activity, now, []
        if now - self._active_at < _STILL_SECONDS:
            return activity + self._extra, None
        earlier, self._stack = self._stack, self._read_stack()
        moving = bool(earlier) and earlier != self._stack
        inside_torch = [file.removeprefix(_TORCH) for file, _, _ in self._stack if file.startswith(_TORCH)]
        evaluating = moving and any(file.startswith("nn") for file in inside_torch)
        compiling = now - self._active_at < _LONGEST_COMPILATION_SECONDS and any(
            map(_COMPILING.match, inside_torch)
        )
        self._extra += self._moved_bytes() or evaluating or compiling
        return activity + self._extra, _halt(self._stack, moving)

    def _read_stack(self) -> list[tuple[str, int, str]]:
        """Innermost first. No source text: reading it could block on the very disk that the job hangs on."""
        frame = sys._current_frames().get(self.thread.ident or 0)
        frames = itertools.islice(traceback.walk_stack(frame), _MAX_FRAMES) if frame else ()
        return [(frame.f_code.co_filename, line or 0, frame.f_code.co_name) for frame, line in frames]

    def _moved_bytes(self) -> bool:
        """psutil counts by process, which would include distlog's own writing."""
        try:
            counters = Path(f"/proc/self/task/{self.thread.native_id}/io").read_text().split()
        except OSError:
            return False
        total = int(counters[1]) + int(counters[3])
        if abs(total - self._bytes) < _PROGRESS_BYTES:
            return False
        first_look, self._bytes = not self._bytes, total
        return not first_look


def place_in(frames: list[tuple[str, int, str]]) -> str:
    """The innermost of these that is the user's code, or failing that, the innermost."""
    own = [frame for frame in frames if not _is_library(frame[0])]
    file, line, function = (own or frames or [("?", 0, "?")])[0]
    return f"{os.path.basename(file)}:{line} in {function}"


def _is_library(file: str) -> bool:
    standard = file.startswith(sysconfig.get_path("stdlib")) and "-packages" not in file
    return standard or (
        file.startswith((_TORCH, _DISTLOG, "<frozen")) and not file.startswith(f"{_DISTLOG}demo")
    )


def _halt(stack: list[tuple[str, int, str]], moving: bool) -> Halt:
    innermost = stack[0][0] if stack else ""
    waiting = innermost.startswith(_TORCH) and bool(_WAITING.match(innermost.removeprefix(_TORCH)))
    frames = [f"{file}:{line} in {function}" for file, line, function in reversed(stack)]
    return Halt(frames, place_in(stack), waiting, moving, torch_internals.collectives_issued())
