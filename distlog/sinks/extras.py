"""Imports the packages that come with an extra."""

import importlib
import importlib.util
import random
from typing import Any


def require(module: str, *, extra: str) -> Any:
    """Call it on the user's thread: some imports draw random numbers, which only there can be undone."""
    package = module.partition(".")[0]
    if importlib.util.find_spec(package) is None:
        raise ModuleNotFoundError(
            f"{package} is not installed: install distlog with its extra, as in pip install '.[{extra}]'",
            name=package,
        )
    state = random.getstate()
    try:
        return importlib.import_module(module)
    finally:
        random.setstate(state)
