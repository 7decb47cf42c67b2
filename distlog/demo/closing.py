"""The demo's last words: what was done to the job, its report, and commands that can be pasted."""

import importlib.util
import shlex
import shutil
import sys
from pathlib import Path

from distlog.demo.options import Options
from distlog.record.history import History
from distlog.record.text import duration
from distlog.report.html.page import FILE_NAME, page


def closing_words(options: Options, folder: Path) -> str:
    """Also writes the report, to which they point."""
    lines = ["", _fault(options), "", *_report(folder), "See where the time went:"]
    lines.append(_shell(*_program("distlog", "distlog"), "analyze", str(folder)))
    lines.append("Open the curves in TensorBoard:")
    if importlib.util.find_spec("tensorboard") is None:
        lines.append(_shell(sys.executable, "-m", "pip", "install", "tensorboard"))
    lines.append(
        _shell(*_program("tensorboard", "tensorboard.main"), "--logdir", str(folder / "tensorboard"))
    )
    return "\n".join(lines)


def _report(folder: Path) -> list[str]:
    path = folder / FILE_NAME
    try:
        path.write_bytes(page(History(folder)))
    except OSError as error:
        return [f"The report could not be written: {error}"]
    return ["Open the report in a browser:", f"  {path.absolute().as_uri()}"]


def _fault(options: Options) -> str:
    if options.slow_rank is None:
        return "The demo slowed no rank down."
    return (
        f"The demo added {duration(options.delay)} to rank {options.slow_rank}'s {options.slow_phase.value} "
        f"phase from step {options.slow_from} on. distlog was not told."
    )


def _program(name: str, module: str) -> list[str]:
    """The shortest way to run a program of this environment, which may not be activated."""
    script = Path(sys.executable).with_name(name)
    if shutil.which(name) == str(script):
        return [name]
    return [str(script)] if script.exists() else [sys.executable, "-m", module]


def _shell(*words: str) -> str:
    return "  " + shlex.join(words)
