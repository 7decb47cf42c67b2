"""Inspects the training thread's stack from another thread, to find slow lines and to explain hangs."""

import functools
import gc
import itertools
import linecache
import operator
import os
import random
import re
import sys
import sysconfig
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any, TypeVar, cast

import torch

from distlog.profiling.other_threads import PROGRESS_BYTES, SaveProbe, ThreadClocks, io_counters
from distlog.schema.messages import StackSample, StallInfo
from distlog.schema.timings import PAUSE_PHASES
from distlog.utils import torch_internals
from distlog.utils.threads import WAITING_CODE, start_thread

# The ranges of the intervals. A sparse one is shorter than any rare pause that the diagnosis reports.
_DENSE_SECONDS, _SPARSE_SECONDS = (0.02, 0.06), (0.16, 0.24)
# A sample is this late if the sampler has waited for the GIL, which its holder keeps for at least 5 ms.
_GIL_WAIT_SECONDS = 0.003
_STALL_SECONDS = 0.9
_MAX_FRAMES = 60
_LONGEST_COMPILATION_SECONDS = 1800

_TORCH_DIR = os.path.dirname(torch.__file__) + os.sep
_DISTLOG_DIR = str(Path(__file__).parent.parent) + os.sep
_STDLIB_PREFIXES = (sysconfig.get_path("stdlib"), "<frozen")
MODULE_CALL_FILE = os.path.join(_TORCH_DIR, "nn", "modules", "module.py")
_TORCH_COMPILER_FILES = re.compile(
    re.escape(_TORCH_DIR)
    + r"(_dynamo/convert_frame|_inductor/(compile_fx|async_compile)|utils/cpp_extension)"
)
# A thread that is blocked in one of these files is assumed to be waiting for other ranks.
_TORCH_COMMUNICATION_FILES = re.compile(
    re.escape(_TORCH_DIR) + r"distributed/(?!elastic|checkpoint/filesystem)"
)
# So is a thread in one of these, although it may also be computing, or waiting for its own GPU.
_TORCH_WAITING_FILES = re.compile(re.escape(_TORCH_DIR) + r"(nn/parallel/|autograd/|cuda/)")
_SYNC_CALL = re.compile(r"\.(item|tolist|cpu|synchronize)\(")

Frame = tuple[str, int, str]  # file, line, function
Result = TypeVar("Result")


class StackSampler:
    """A sampling profiler that finds the lines of the user's code on which the training thread spends time.

    Each stack sample is weighted by the time since the previous sample, because a call that holds the GIL
    delays the sampling. It takes a fifth as many while `is_sparse()`.
    """

    def __init__(
        self,
        thread: Callable[[], threading.Thread],
        step_and_phase: Callable[[], tuple[int, str]],
        is_sparse: Callable[[], bool] = lambda: False,
    ) -> None:
        self._training_thread = thread
        self._step_and_phase = step_and_phase
        self._is_sparse = is_sparse
        self._samples: deque[tuple[int, str, str, bool, str, bool, float]] = deque(maxlen=1000)
        self._running = threading.Lock()  # waiting on an Event instead takes twice the CPU
        self._running.acquire()
        self._thread = start_thread("stacks", self._run)

    def take(self) -> list[StackSample]:
        """Return the seconds spent on each line since the previous call, by step and phase."""
        totals: defaultdict[tuple[int, str, str, bool, str, bool], float] = defaultdict(float)
        for _ in range(len(self._samples)):
            sample = self._samples.popleft()
            totals[sample[:-1]] += sample[-1]
        return [StackSample(*key[:3], seconds, *key[3:]) for key, seconds in totals.items()]

    def close(self) -> None:
        if self._running.locked():
            self._running.release()
        self._thread.join(1)

    def _run(self) -> None:
        now, clocks = time.monotonic(), ThreadClocks()
        generator = random.Random()  # the module's own generator is the user's
        while True:
            is_sparse = self._is_sparse()
            if self._running.acquire(timeout=(interval := draw_interval(generator, is_sparse=is_sparse))):
                return
            previous, now = now, time.monotonic()
            (step, phase), seconds = self._step_and_phase(), now - previous
            own_frame = self._user_frame(phase in PAUSE_PHASES)
            busy = clocks.busiest_other(self._training_thread(), seconds)
            if busy and seconds > interval + _GIL_WAIT_SECONDS and (stack := _stack_of(busy)):
                line = user_location(stack)
                self._samples.append((step, phase, line, False, busy.name, is_sparse, seconds))
            self._samples.append((step, phase, *_describe(own_frame), "", is_sparse, seconds))

    def _user_frame(self, prefer_script: bool = False) -> Frame | None:
        """With `prefer_script`, skip installed packages too, such as those that a compiler calls."""
        innermost = None
        for frame in thread_frames(self._training_thread()):
            if not _is_library(file := frame.f_code.co_filename):
                found = file, frame.f_lineno or 0, frame.f_code.co_name
                if not (prefer_script and ("-packages" in file or file.startswith("<"))):
                    return found
                innermost = innermost or found
        return innermost


def draw_interval(generator: random.Random, *, is_sparse: bool) -> float:
    """A fixed cycle of intervals would keep hitting the same points of a step whose time divides it."""
    return generator.uniform(*(_SPARSE_SECONDS if is_sparse else _DENSE_SECONDS))


def _stack_of(thread: threading.Thread) -> list[Frame]:
    frames = _frames_by_id(thread.ident or 0)
    return [(frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name) for frame in frames]


@functools.lru_cache(4096)
def _describe(frame: Frame | None) -> tuple[str, bool]:
    """Return a frame's location, and whether its line would wait for a GPU."""
    if frame is None:
        return "", False
    return _format_location(*frame), bool(_SYNC_CALL.search(linecache.getline(*frame[:2])))


class ProgressProbe:
    """Tells whether the training thread makes progress, and where it is once it stalls.

    A thread is stalled while the count that `activity` returns stays the same. A stalled thread still makes
    progress if it calls new modules, compiles, reads or writes a lot of data, or waits while a checkpoint
    is being written in the background.
    """

    def __init__(self, activity: Callable[[], int]) -> None:
        self.thread = threading.current_thread()
        self._activity = activity
        self._last_activity = activity()
        self._active_at = time.monotonic()
        self._other_progress = 0
        self._stack: list[Frame] = []
        self._io_bytes = 0
        self._saves = SaveProbe(lambda thread: [file for file, _, _ in _stack_of(thread)])

    def check(self) -> tuple[int, StallInfo | None]:
        """Return a count that rises with any progress, and a description of the stall if there is one."""
        now, activity = time.monotonic(), self._activity()
        if activity != self._last_activity:
            self._last_activity, self._active_at, self._stack = activity, now, []
        if now - self._active_at < _STALL_SECONDS:
            return activity + self._other_progress, None
        previous_stack, previous_bytes = self._stack, self._io_bytes
        self._stack, new_module_call, waiting, communicating = _inspect_stack(thread_frames(self.thread))
        self._io_bytes = sum(io_counters(f"self/task/{self.thread.native_id}"))  # psutil counts all threads
        is_saving = self._saves.has_written(self.thread)
        if previous_stack:
            in_compiler = any(_TORCH_COMPILER_FILES.match(file) for file, _, _ in self._stack)
            compiling = in_compiler and now - self._active_at < _LONGEST_COMPILATION_SECONDS
            if new_module_call or compiling or is_saving or self._io_bytes - previous_bytes >= PROGRESS_BYTES:
                self._other_progress += 1
        lines = [f"{file}:{line} in {function}" for file, line, function in self._stack[:_MAX_FRAMES]]
        stack_changed = previous_stack not in ([], self._stack)
        collectives = torch_internals.collectives_issued()
        location = user_location(self._stack)
        stall = StallInfo(lines[::-1], location, waiting, stack_changed, collectives, communicating)
        return activity + self._other_progress, stall


def user_location(frames: list[Frame]) -> str:
    """Format the innermost frame that is in the user's code. `frames` is innermost first.

    If all frames are in libraries, format the innermost frame.
    """
    user_frames = [frame for frame in frames if not _is_library(frame[0])]
    return _format_location(*(user_frames or frames or [("?", 0, "?")])[0])


def thread_frames(thread: threading.Thread) -> list[FrameType]:
    """Return a thread's frames, innermost first. They keep tensors alive, so drop them before blocking.

    On CUDA, a thread that calls `backward` waits while one of autograd's threads runs the pass. The frames of
    that thread come first, as they would on the CPU.
    """
    if thread is threading.current_thread():  # a variable for its own frames would be a reference cycle
        return _frames_by_id(threading.get_ident())
    innermost = _with_gc_paused(sys._current_frames)
    del innermost[threading.get_ident()]  # likewise
    frames = _outwards_from(innermost.get(thread.ident or 0))
    is_in_backward = any(frame.f_code is torch_internals.RUN_BACKWARD for frame in frames)
    if is_in_backward and (native_threads := innermost.keys() - _python_thread_ids()):
        frames[:0] = _outwards_from(innermost[min(native_threads)])
    return frames


def _python_thread_ids() -> set[int | None]:
    """Return the ids of the threads that Python started. It represents the others by dummy objects."""
    return {
        thread.ident for thread in threading.enumerate() if not isinstance(thread, threading._DummyThread)
    }


def _frames_by_id(thread_id: int) -> list[FrameType]:
    # A variable for the innermost frame would create a reference cycle when a thread inspects itself.
    return _outwards_from(_with_gc_paused(sys._current_frames).get(thread_id))


def _outwards_from(frame: FrameType | None) -> list[FrameType]:
    outwards: Iterator[Any] = itertools.accumulate(
        itertools.repeat("f_back"), getattr, initial=frame or False
    )
    return _with_gc_paused(functools.partial(list, itertools.takewhile(bool, outwards)))


def _with_gc_paused(call: Callable[[], Result]) -> Result:
    """Run `call`, which must run no Python code, with the garbage collector paused on Python 3.11.

    Python 3.11 may collect garbage while it creates a frame object, which lets the inspected thread keep
    running. Python then deadlocks (CPython's gh-106883) or reads freed memory. Pausing, calling and resuming
    all happen in C, so no other thread ever sees the collector paused.
    """
    if sys.version_info[:2] != (3, 11) or not gc.isenabled():
        return call()
    # The result can contain this function's own frame. Storing the result in a variable would create a
    # reference cycle that keeps every thread's locals alive.
    return cast(Result, [*map(operator.methodcaller("__call__"), (gc.disable, call, gc.enable))][1])


def _inspect_stack(frames: list[FrameType]) -> tuple[list[Frame], bool, bool, bool]:
    """Return the stack, whether it is in a new call of an nn.Module, and `waiting` and `communicating`.

    This reads no source code, because that could block on the very disk that the job hangs on.
    """
    stack, new_module_call, communicating = [], False, False
    for frame in frames:
        stack.append((frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name))
        communicating |= frame.f_code in WAITING_CODE
        if frame.f_code.co_filename == MODULE_CALL_FILE:
            # Mark the call as seen by clearing a flag that only debuggers read. Storing the frame instead
            # would keep its tensors alive.
            new_module_call |= frame.f_trace_lines
            frame.f_trace_lines = False
    innermost_file = next((file for file, _, _ in stack if not _is_stdlib(file)), "")
    communicating |= bool(_TORCH_COMMUNICATION_FILES.match(innermost_file))
    waiting = communicating or bool(_TORCH_WAITING_FILES.match(innermost_file))
    return stack, new_module_call, waiting, communicating


def _format_location(file: str, line: int, function: str) -> str:
    return f"{os.path.basename(file)}:{line} in {function}"


def _is_stdlib(file: str) -> bool:
    return file.startswith(_STDLIB_PREFIXES) and "-packages" not in file


@functools.lru_cache(maxsize=4096)
def _is_library(file: str) -> bool:
    """Whether the file belongs to Python, torch or distlog. The demo counts as the user's code."""
    if file.startswith(f"{_DISTLOG_DIR}demo"):
        return False
    return _is_stdlib(file) or file.startswith((_TORCH_DIR, _DISTLOG_DIR))
