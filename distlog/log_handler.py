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
            # distlog's own warnings are about the very way that this one would take.
            if record.name != "distlog" and (recorder := self._run._live()):
                place, text = f"{record.filename}:{record.lineno}", self.format(record).rstrip()
                if self._is_new(hash((place, text))):
                    recorder.courier.add_warning(one_line(place), _shortened(text))
            elif logging.lastResort and logging.root.handlers in ([], [self]):  # as if there were no handler
                logging.lastResort.handle(record)
        except Exception:  # noqa: BLE001 - logging's own rule: a bad format must not end the program
            self.handleError(record)

    def _is_new(self, message: int) -> bool:
        if message in self._sent:
            return False
        self._sent[message] = None
        if len(self._sent) > _REMEMBERED:
            del self._sent[next(iter(self._sent))]
        return True


def _shortened(text: str) -> str:
    """A traceback says most at its end."""
    if len(text) > MAX_LINE_LENGTH:
        text = f"{text[: MAX_LINE_LENGTH // 2]} [cut] {text[-MAX_LINE_LENGTH // 2 :]}"
    return "\n".join(one_line(line.rstrip("\r")) for line in text.split("\n"))
