"""Takes Python's `logging` on every rank to rank 0."""

import logging

from distlog.record.text import one_line
from distlog.run import MAX_LINE_LENGTH, Run

_REMEMBERED = 10_000


class LogHandler(logging.Handler):
    """Puts each message into rank 0's log and on its console: once, with the ranks that gave it."""

    def __init__(self, run: Run, level: int | str = logging.WARNING) -> None:
        if not isinstance(run, Run):
            raise TypeError(f"LogHandler takes the Run that distlog.init returns, not {type(run).__name__}")
        super().__init__(level)
        self.setFormatter(logging.Formatter("%(levelname)s %(filename)s:%(lineno)d: %(message)s"))
        self._run = run
        self._sent: dict[int, None] = {}

    def emit(self, record: logging.LogRecord) -> None:
        try:
            sent = self._send(record)
            # An error may be the process's last word, and rank 0 would get it too late.
            if (not sent or record.levelno >= logging.ERROR) and logging.lastResort and self._stands_in():
                logging.lastResort.handle(record)
        except Exception:  # noqa: BLE001 - logging's own rule: a bad format must not end the program
            self.handleError(record)

    def _send(self, record: logging.LogRecord) -> bool:
        # distlog's own warnings are about the very way that this one would take.
        if record.name == "distlog" or (recorder := self._run._live()) is None:
            return False
        place, text = f"{record.filename}:{record.lineno}", self.format(record).rstrip()
        if (message := hash((place, text))) in self._sent:
            return True
        self._sent[message] = None
        if len(self._sent) > _REMEMBERED:
            del self._sent[next(iter(self._sent))]
        return recorder.courier.add_warning(one_line(place), _shortened(text))

    def _stands_in(self) -> bool:
        """Whether `logging` would use standard error but for handlers like this, of which it is the last."""
        handlers = logging.root.handlers or [self]
        return handlers[-1] is self and all(isinstance(handler, LogHandler) for handler in handlers)


def _shortened(text: str) -> str:
    """A traceback says most at its end."""
    if len(text) > MAX_LINE_LENGTH:
        text = f"{text[: MAX_LINE_LENGTH // 2]} [cut] {text[-MAX_LINE_LENGTH // 2 :]}"
    return "\n".join(one_line(line.rstrip("\r")) for line in text.split("\n"))
