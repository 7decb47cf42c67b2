"""Runs a call when the process ends. There is no signal handler: it could not run during a collective."""

import multiprocessing.util
import sys
import threading
from collections.abc import Callable


def call_at_exit(call: Callable[[], None]) -> Callable[[], None]:
    """Returns a function that cancels it.

    Unlike atexit, this also runs in a forked child of multiprocessing, and never in a fork of this process.
    """
    return multiprocessing.util.Finalize(None, call, exitpriority=0).cancel


def current_error() -> BaseException | None:
    """The exception that is on its way up, or that has just ended the script."""
    script_ended = not threading.main_thread().is_alive() and not hasattr(sys, "ps1")
    return sys.exc_info()[1] or (getattr(sys, "last_value", None) if script_ended else None)
