"""The classic event writers that can also read back what they wrote."""

from typing import Any, TypeVar

from distlog.classic.arguments import checked_tag, count, number
from distlog.classic.event_writer import open_writer
from distlog.record.event_files import read_run
from distlog.sinks.tensorboard import histogram_summary, scalar_summary
from distlog.training.writing import PathName, as_path

Self = TypeVar("Self", bound="Summary")


class Summary:
    """Writes events under `<log_dir>/<app_name>`, on global rank 0."""

    _subfolder = ""

    def __init__(self, log_dir: PathName, app_name: str) -> None:
        self._folder = (
            as_path("log_dir", log_dir) / as_path("app_name", app_name) / self._subfolder
        ).absolute()
        self.writer = open_writer(self._folder)

    def add_scalar(self: Self, tag: str, value: Any, step: Any) -> Self:
        self.writer.add_scalar(tag, value, step)
        return self

    def add_histogram(self: Self, tag: str, value: Any, step: Any) -> Self:
        self.writer.add_histogram(tag, value, step)
        return self

    def read_scalar(self, tag: str) -> list[tuple[int, float, float]]:
        """Every `(step, value, wall_time)` of that tag in the folder, in step order."""
        self.writer.flush()
        return read_run(sorted(self._folder.glob("*tfevents*"))).get(tag, [])

    def close(self) -> None:
        self.writer.close()

    @staticmethod
    def scalar(tag: str, value: Any) -> Any:
        """A `Summary` protocol buffer."""
        return scalar_summary({checked_tag(tag): number(tag, value)})

    @staticmethod
    def histogram(tag: str, values: Any) -> Any:
        """A `Summary` protocol buffer, of the finite values."""
        return histogram_summary(checked_tag(tag), count(tag, values))


class TrainSummary(Summary):
    _subfolder = "train"


class ValidationSummary(Summary):
    _subfolder = "validation"
