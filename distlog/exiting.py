"""Runs a call when the process ends. There is no signal handler: it could not run during a collective."""

import ast
import linecache
import multiprocessing.util
import sys
import threading
from collections.abc import Callable
from types import TracebackType


def call_at_exit(call: Callable[[], None]) -> Callable[[], None]:
    """Returns a function that cancels it.

    Unlike atexit, this also runs in a forked child of multiprocessing, and never in a fork of this process.
    """
    return multiprocessing.util.Finalize(None, call, exitpriority=0).cancel


def current_error() -> BaseException | None:
    """The exception that is on its way up, or that has just ended the script."""
    error = sys.exc_info()[1]
    if error is not None and error.__traceback__ is not None and not _is_caught(error.__traceback__):
        return error
    script_ended = not threading.main_thread().is_alive() and not hasattr(sys, "ps1")
    return getattr(sys, "last_value", None) if script_ended else None


def _is_caught(latest: TracebackType) -> bool:
    """Whether the exception is in an `except` block that will not raise again.

    To the interpreter that looks the same as a `finally` or a `with` on the way up, so ask the source.
    """
    frame = latest.tb_frame
    try:
        tree = ast.parse("".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals)))
    except (SyntaxError, ValueError):  # the file has been edited since
        return False
    return any(
        not any(isinstance(node, ast.Raise) and node.lineno >= frame.f_lineno for node in ast.walk(handler))
        for block in ast.walk(tree)
        if isinstance(block, ast.Try) and any(_holds(line, latest.tb_lineno) for line in block.body)
        for handler in block.handlers
        if _holds(handler, frame.f_lineno)
    )


def _holds(node: ast.stmt | ast.ExceptHandler, line: int) -> bool:
    return node.lineno <= line <= (node.end_lineno or 0)
