"""Watches the training thread from the side: whether it gets anywhere, and if not, where it stands."""

import os
import re
import threading
import time
from collections.abc import Callable
from pathlib import Path
from types import FrameType

from distlog import torch_internals
from distlog.profiling.frames import DISTLOG, TORCH, frames_of, is_library, is_standard
from distlog.record.messages import Halt

_STILL_SECONDS = 0.9
_MAX_FRAMES = 60
# Reading or writing this much between two looks is progress, as a checkpoint makes. A chatty log is not.
_PROGRESS_BYTES = 64 << 10
_LONGEST_COMPILATION_SECONDS = 1800

MODULE_CALL = os.path.join(TORCH, "nn", "modules", "module.py")
_COMPILING = re.compile(
    re.escape(TORCH) + r"(_dynamo/convert_frame|_inductor/(compile_fx|async_compile)|utils/cpp_extension)"
)
_WAITING = re.compile(
    re.escape(TORCH) + r"(distributed/(?!elastic|checkpoint/filesystem)|nn/parallel/|autograd/|cuda/)"
    f"|{re.escape(DISTLOG)}(transport|collector)/"
)
Frame = tuple[str, int, str]  # file, line, function


class Pulse:
    def __init__(self, activity: Callable[[], int]) -> None:
        self.thread = threading.current_thread()
        self._activity = activity
        self._seen = activity()
        self._active_at = time.monotonic()
        self._extra = 0
        self._stack: list[Frame] = []
        self._bytes = 0

    def take(self) -> tuple[int, Halt | None]:
        """A count that rises with any progress, and the thread's place once it stops calling distlog."""
        now, activity = time.monotonic(), self._activity()
        if activity != self._seen:
            self._seen, self._active_at, self._stack = activity, now, []
        if now - self._active_at < _STILL_SECONDS:
            return activity + self._extra, None
        earlier_stack, earlier_bytes = self._stack, self._bytes
        self._stack, new_module_call = _look(frames_of(self.thread))
        self._bytes = self._bytes_moved()
        if earlier_stack:
            compiling = now - self._active_at < _LONGEST_COMPILATION_SECONDS and any(
                _COMPILING.match(file) for file, _, _ in self._stack
            )
            self._extra += new_module_call or compiling or self._bytes - earlier_bytes >= _PROGRESS_BYTES
        return activity + self._extra, _halt(self._stack, moving=earlier_stack not in ([], self._stack))

    def _bytes_moved(self) -> int:
        """psutil counts by process, which would include distlog's own writing."""
        try:
            counters = Path(f"/proc/self/task/{self.thread.native_id}/io").read_text().split()
            return int(counters[1]) + int(counters[3])
        except (OSError, IndexError):
            return 0


def _look(frames: list[FrameType]) -> tuple[list[Frame], bool]:
    """The stack, innermost first, and whether it has a call of a module that no earlier look saw.

    No source text: reading it could block on the very disk that the job hangs on.
    """
    stack, new_module_call = [], False
    for frame in frames:
        stack.append((frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name))
        if frame.f_code.co_filename == MODULE_CALL:
            # A flag that only debuggers read serves as the mark. Keeping the frame would keep its tensors.
            new_module_call |= frame.f_trace_lines
            frame.f_trace_lines = False
    return stack, new_module_call


def place_in(frames: list[Frame]) -> str:
    """The innermost of these that is the user's code, or failing that, the innermost."""
    own = [frame for frame in frames if not is_library(frame[0])]
    file, line, function = (own or frames or [("?", 0, "?")])[0]
    return f"{os.path.basename(file)}:{line} in {function}"


def _halt(stack: list[Frame], *, moving: bool) -> Halt:
    innermost = next((file for file, _, _ in stack if not is_standard(file)), "")
    frames = [f"{file}:{line} in {function}" for file, line, function in reversed(stack[:_MAX_FRAMES])]
    waiting = bool(_WAITING.match(innermost))
    return Halt(frames, place_in(stack), waiting, moving, torch_internals.collectives_issued())
