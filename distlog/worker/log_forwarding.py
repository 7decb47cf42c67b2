"""Sends the messages of Python's `logging` to rank 0."""

import logging
from collections.abc import Callable

from distlog.collector.deduplication import RecentSet
from distlog.utils.text import one_line
from distlog.worker.recorder import Recorder

MAX_LINE_LENGTH = 10_000  # of a printed line too


class ForwardingHandler(logging.Handler):
    """Sends each distinct message once. `recorder()` returns None while the run cannot send any."""

    def __init__(self, recorder: Callable[[], Recorder | None], level: int | str) -> None:
        super().__init__(level)
        self.setFormatter(logging.Formatter("%(levelname)s %(filename)s:%(lineno)d: %(message)s"))
        self._recorder = recorder
        self._sent = RecentSet()

    def emit(self, record: logging.LogRecord) -> None:
        try:
            sent = self._send(record)
            # Errors also go to standard error, because the process may exit before they reach rank 0.
            needs_stderr = not sent or record.levelno >= logging.ERROR
            if needs_stderr and logging.lastResort and self._replaces_last_resort():
                logging.lastResort.handle(record)
        except Exception:  # noqa: BLE001 - as in every handler, a bad format must not end the program
            self.handleError(record)

    def _send(self, record: logging.LogRecord) -> bool:
        # distlog's own warnings report failures of the path to rank 0, so they cannot use that path.
        if record.name == "distlog" or (recorder := self._recorder()) is None:
            return False
        location, text = f"{record.filename}:{record.lineno}", self.format(record).rstrip()
        if (location, text) in self._sent:
            return True
        self._sent.add((location, text))
        return recorder.reporter.add_log_message(one_line(location), _shortened(text))

    def _replaces_last_resort(self) -> bool:
        """Whether this handler must write to standard error in place of `logging.lastResort`.

        It must if the root logger has only handlers of this kind. If there are several, only the last
        returns True, so that a message is written once.
        """
        handlers = logging.root.handlers or [self]
        return handlers[-1] is self and all(isinstance(handler, ForwardingHandler) for handler in handlers)


def _shortened(text: str) -> str:
    """Cut a long message in the middle, because the end of a traceback matters most."""
    if len(text) > MAX_LINE_LENGTH:
        text = f"{text[: MAX_LINE_LENGTH // 2]} [cut] {text[-MAX_LINE_LENGTH // 2 :]}"
    return "\n".join(one_line(line.rstrip("\r")) for line in text.split("\n"))
