"""Progress, findings and printed lines on standard output."""

import contextlib
import sys
from collections.abc import Sequence
from typing import TextIO

from rich.console import Console
from rich.style import Style

from distlog.record.entries import Entry, Finding
from distlog.sinks.wording import line_for

_ALARM = Style(color="yellow", bold=True)


class ConsoleSink:
    def write(self, entries: Sequence[Entry]) -> None:
        lines = [(entry, line) for entry in entries if (line := line_for(entry)) is not None]
        if not lines:
            return
        stream = sys.stdout
        console = Console(file=stream)
        coloured = console.color_system is not None and not console.no_color
        text = "".join(
            f"{_ALARM.render(line) if coloured and isinstance(entry, Finding) else line}\n"
            for entry, line in lines
        )
        tqdm = getattr(sys.modules.get("tqdm"), "tqdm", None)
        with tqdm.external_write_mode(stream) if tqdm else contextlib.nullcontext():
            _write(stream, text.encode(console.encoding, "backslashreplace"), console.encoding)

    def close(self) -> None:
        """Standard output is the program's."""


def _write(stream: TextIO, data: bytes, encoding: str) -> None:
    if stream is not sys.__stdout__:
        print(data.decode(encoding), end="", file=stream, flush=True)
        return
    # Past the stream's own buffer: if a full pipe blocked this thread inside it, Python would abort at exit.
    stream.flush()
    with open(stream.fileno(), "wb", closefd=False) as direct:
        direct.write(data)
