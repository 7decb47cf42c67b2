"""Runs a call when the process ends. There is no signal handler: it could not run during a collective."""

import ast
import atexit
import contextlib
import linecache
import multiprocessing.util
import sys
import threading
from collections.abc import Callable
from types import TracebackType

_UNRESERVED_TOOL_ID = 4
_PRIORITY = 100  # above multiprocessing's own calls, which end its pools, queues and managers


def call_at_exit(call: Callable[[], None]) -> Callable[[], None]:
    """Returns a function that cancels it.

    Unlike atexit, this also runs in a forked child of multiprocessing, and never in a fork of this process.
    """
    _keep_a_workers_error()
    return multiprocessing.util.Finalize(None, call, exitpriority=_PRIORITY).cancel


def come_before_other_exit_handlers() -> None:
    """Make `call_at_exit`'s calls ahead of every atexit handler so far. Those run from last to first."""
    atexit.register(multiprocessing.util._run_finalizers, _PRIORITY)  # type: ignore[attr-defined]


def _keep_a_workers_error() -> None:
    """Leave the exception that ends a multiprocessing worker in `sys.last_value`, as that of a script is.

    Newer Pythons have caught and dropped it before exit handlers run. Only the function that does so is
    monitored, and it runs no line until the worker's target has ended.
    """
    if sys.version_info >= (3, 12) and multiprocessing.parent_process() is not None:
        monitoring, bootstrap = sys.monitoring, multiprocessing.process.BaseProcess._bootstrap
        with contextlib.suppress(ValueError):  # an earlier call has the id, or some other tool
            monitoring.use_tool_id(_UNRESERVED_TOOL_ID, "distlog")
            monitoring.register_callback(_UNRESERVED_TOOL_ID, monitoring.events.LINE, _keep_error)
            monitoring.set_local_events(_UNRESERVED_TOOL_ID, bootstrap.__code__, monitoring.events.LINE)


def _keep_error(*_: object) -> None:
    if (error := sys.exc_info()[1]) is not None:
        sys.last_value = error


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
