"""The classic module-level TensorBoard logger."""

import time
from pathlib import Path
from typing import Any

import torch

from distlog.classic.arguments import checked_tag, number, step_number
from distlog.classic.event_writer import InertWriter, open_writer
from distlog.training.options import option
from distlog.training.writing import PathName, as_path, is_writer, replacing


class TBXWrapper:
    """Opens nothing until `configure`. Every rank keeps its own `logobj`, and global rank 0 alone writes."""

    def __init__(self) -> None:
        self.writer: Any = None
        self.logger_name: PathName | None = None
        self.logobj: dict[str, list[tuple[float, int, float]]] = {}
        self.opt: Any = None

    def configure(self, logger_name: PathName, flush_secs: float = 5, opt: Any = None) -> None:
        """`flush_secs` has no effect, since events are written at once."""
        writer = open_writer(as_path("logger_name", logger_name))
        self.close()
        self.writer, self.logger_name, self.logobj, self.opt = writer, logger_name, {}, opt

    def log_value(self, name: str, val: Any, step: Any = None) -> None:
        wall_time, step, value = time.time(), step_number(step), number(name, val)
        self._configured().add_scalar(name, value, step, wall_time)
        self.logobj.setdefault(checked_tag(name), []).append((wall_time, step, value))

    add_scalar = log_value

    def log_histogram(self, name: str, val: Any, step: Any = None) -> None:
        self._configured().add_histogram(name, val, step)

    def save_log(self, filename: PathName = "log.pth.tar") -> None:
        if self._configured().writes:
            folder = option(self.opt, "logger_name") or self.logger_name
            with replacing(Path(as_path("opt.logger_name", folder), filename)) as file:
                torch.save(dict(self.logobj), file)

    def close(self) -> None:
        if self.writer is not None:
            self.writer.close()

    def _configured(self) -> Any:
        """Scripts often configure on rank 0 alone, and log on every rank."""
        if self.writer is None and is_writer():
            raise RuntimeError("this TBXWrapper has no folder yet: call configure(logger_name) first")
        return self.writer or InertWriter()
