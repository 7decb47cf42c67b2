"""Where the automatic run differs from one that a script opens, and `init` has no argument for it."""

import contextlib
import functools
import logging
import sys
from collections.abc import Callable
from typing import Any
from unittest import mock

from distlog import courier
from distlog.automatic.settings import Settings
from distlog.collector.options import Options
from distlog.profiling.profiler import Profiler
from distlog.recorder import Recorder
from distlog.run import Run, init
from distlog.sinks.console import ConsoleSink
from distlog.world import World

_open_recorder, _open_console = Recorder.__init__, ConsoleSink.__init__
_STANDARD_ERROR = logging.StreamHandler(sys.__stderr__)


def open_run(settings: Settings, name: str) -> Run:
    """Its console is standard error, and its ranks meet under `name`.

    A script's runs meet by their numbers, which one that only some ranks have opened would shift.
    """
    with (
        mock.patch.object(Recorder, "__init__", _open_recorder),
        mock.patch.object(ConsoleSink, "__init__", _console_on_standard_error),
        mock.patch.dict(courier._run_numbers, run=iter([name])),
    ):
        return init(settings.dir, hang_after=settings.hang_after)


def guard_hooks(profiler: Profiler, on_error: Callable[[Exception], None]) -> None:
    """An error in the hooks that it puts on models and optimizers goes to `on_error`, not to the script."""
    make_hook = profiler.watcher._hook

    def guarded(action: Callable[..., None], *arguments: object) -> None:
        try:
            action(*arguments)
        except Exception as error:  # noqa: BLE001 - the script did not ask for the hook
            on_error(error)

    vars(profiler.watcher)["_hook"] = lambda action: make_hook(functools.partial(guarded, action))


def before_each_run(call: Callable[[Profiler | None], None]) -> None:
    """Call with the profiler of each run that the script opens, and with None for a classic Logger."""

    @functools.wraps(_open_recorder)
    def announced(recorder: Recorder, options: Options, world: World, profiler: Profiler) -> None:
        call(None if options.classic else profiler)
        _open_recorder(recorder, options, world, profiler)

    Recorder.__init__ = announced  # type: ignore[assignment,method-assign]


def keep_warnings_apart(apart: bool) -> None:
    """The script's own logging may go to standard output."""
    log = logging.getLogger("distlog")
    if apart != (_STANDARD_ERROR in log.handlers):
        (log.addHandler if apart else log.removeHandler)(_STANDARD_ERROR)
        log.propagate = not apart


def abandon(run: Run) -> None:
    """Close as after Ctrl-C, with no wait for ranks that have opened no such run, and no word of them."""
    with (
        mock.patch.object(logging.getLogger("distlog"), "disabled", True),
        mock.patch("distlog.run.current_error", KeyboardInterrupt),
    ):
        run.close()


def _console_on_standard_error(console: ConsoleSink, **options: Any) -> None:
    with contextlib.redirect_stdout(sys.__stderr__):
        _open_console(console, **options)
