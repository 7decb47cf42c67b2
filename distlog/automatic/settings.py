"""What the command tells the ranks, through their environment."""

import json
import os
from typing import NamedTuple

_SETTINGS, _FIRST_PROCESS = "DISTLOG_RUN_SETTINGS", "DISTLOG_RUN_PID"


class Settings(NamedTuple):
    dir: str
    hang_after: float | None = None
    # A file that stays empty unless some process on this node has opened a run.
    receipt: str = os.devnull

    def export(self) -> None:
        os.environ[_SETTINGS] = json.dumps(self)
        os.environ.pop(_FIRST_PROCESS, None)

    @classmethod
    def inherited(cls) -> "Settings":
        return cls(*json.loads(os.environ[_SETTINGS]))


def first_process() -> int:
    """Of this process and its ancestors, the first to ask. The later ones have only inherited its RANK."""
    return int(os.environ.setdefault(_FIRST_PROCESS, str(os.getpid())))
