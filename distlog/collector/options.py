"""The arguments of `init`, checked on every rank."""

import math
import numbers
import os
from collections.abc import Iterable
from pathlib import Path

from distlog import environment
from distlog.collector.setup import flatten_config
from distlog.record.text import one_line
from distlog.sinks import Sink


class Options:
    # The classic Logger has text files of its own, and is numbered apart from other runs.
    classic = False
    # Of a run that `distlog run` opens. Its ranks meet under this name, and it keeps off standard output.
    automatic_name: str | None = None
    verbosity = "normal"
    disabled = False

    def __init__(
        self,
        dir: str | os.PathLike[str],
        config: object = None,
        every: int = 1,
        start_step: int | None = None,
        total_steps: int | None = None,
        stage: int | str | None = None,
        hang_after: float | None = None,
        sinks: Iterable[Sink] = (),
        peak_flops: float | None = None,
    ) -> None:
        if not isinstance(dir, str | os.PathLike) or not os.fspath(dir) or "://" in os.fspath(dir):
            raise ValueError(f"dir must be the path of a local or mounted folder, not {dir!r}")
        # Absolute, so that it holds after a change of directory, and on the other ranks.
        self.dir = Path(os.path.abspath(os.path.expanduser(dir)))
        self.config = flatten_config(config)
        self.every = whole_number("every", every, least=1)
        self.start_step = None if start_step is None else whole_number("start_step", start_step, least=0)
        self.total_steps = None if total_steps is None else whole_number("total_steps", total_steps, least=0)
        self.stage = None if stage is None else one_line(str(stage))
        self.hang_after = None if hang_after is None else seconds("hang_after", hang_after, endless=True)
        if peak_flops is not None and not (
            isinstance(peak_flops, numbers.Real) and 0 < float(peak_flops) < math.inf
        ):
            raise ValueError(f"peak_flops must be one device's FLOP/s, such as 989e12, not {peak_flops!r}")
        self.peak_flops = peak_flops and float(peak_flops)
        self.sinks = list(sinks) if isinstance(sinks, Iterable) else [sinks]
        for sink in self.sinks:
            if not isinstance(sink, Sink) or isinstance(sink, type):
                raise TypeError(f"each of sinks must be an object with write and close methods, not {sink!r}")

    def from_environment(self) -> "Options":
        self.dir = environment.moved(self.dir)
        self.verbosity, self.disabled = environment.verbosity(), environment.disabled()
        return self


def whole_number(name: str, value: object, *, least: int) -> int:
    if not isinstance(value, numbers.Real) or value % 1 != 0 or not least <= int(float(value)) < 2**62:
        raise ValueError(f"{name} must be a whole number of {least} or more, not {value!r}")
    return int(float(value))


def seconds(name: str, value: object, *, endless: bool = False) -> float:
    if not isinstance(value, numbers.Real) or not (
        0 <= float(value) < math.inf or (endless and value == math.inf)
    ):
        raise ValueError(f"{name} must be a finite number of seconds, 0 or more, not {value!r}")
    return float(value)
