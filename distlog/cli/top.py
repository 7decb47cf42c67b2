"""The `distlog top` command: its refresh loop and keys. report/top_screen.py draws the screen."""

import os
import select
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING, Annotated

import typer

from distlog.cli.common import RunFolder, exit_on_io_error, get_console, open_run, require_record

if TYPE_CHECKING:
    from rich.console import Console

_REFRESH_SECONDS = 1.0
_RESIZE_POLL_SECONDS = 0.1


def top(
    run: RunFolder,
    once: Annotated[
        bool, typer.Option("--once", help="Print one screen and exit. This is the default in a pipe.")
    ] = False,
) -> None:
    """Watch a run live: its progress, metrics and findings, and each rank's time, worst rank first."""
    from distlog.collector.account import goodput_of
    from distlog.report.top_screen import Screen
    from distlog.report.top_snapshot import Snapshot

    with open_run(run) as history:
        require_record(history)
        goodput_of(history)  # the first call reads the whole run, so it needs the spinner
        snapshot = Snapshot(history, time.time())
    console = get_console()
    if sys.stdout.isatty() and console.is_interactive and not once and not history.ended:
        # SIGTERM is handled like Ctrl-C, so that it also restores the terminal.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        with exit_on_io_error(), suppress(KeyboardInterrupt), _keyboard() as stdin, console.screen() as live:
            while not history.ended:
                live.update(Screen(snapshot, console, "q or Ctrl-C quits" if stdin else "Ctrl-C quits"))
                if _wait_for_quit(stdin, console):
                    break
                history.refresh()
                require_record(history)
                snapshot = Snapshot(history, time.time())
    console.print(Screen(snapshot, console))  # The last screen stays in the terminal.


@contextmanager
def _keyboard() -> Iterator[list[int]]:
    """If standard input is a terminal, make it deliver each key at once, without echo.

    Yield the file descriptors to read keys from: `[0]` for a terminal, and otherwise an empty list.
    """
    import termios
    import tty

    with ExitStack() as restore:
        if os.isatty(0):
            restore.callback(termios.tcsetattr, 0, termios.TCSAFLUSH, termios.tcgetattr(0))
            tty.setcbreak(0)
        yield [0] if os.isatty(0) else []


def _wait_for_quit(stdin: list[int], console: "Console") -> bool:
    """Wait until the next refresh is due or the terminal is resized. Return True if the user quits first."""
    size, deadline = console.size, time.monotonic() + _REFRESH_SECONDS
    while time.monotonic() < deadline and console.size == size:
        for descriptor in select.select(stdin, [], [], _RESIZE_POLL_SECONDS)[0]:
            typed = os.read(descriptor, 256)
            if not typed or b"q" in typed.lower():  # An empty read means that the terminal was closed.
                return True
    return False
