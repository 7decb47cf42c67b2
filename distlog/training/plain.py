"""Rebuilds a value from built-in types, which any reader can load."""

import argparse
import dataclasses
import enum
import os
import types
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from distlog.training.options import DictWrapper, all_options


def plain(value: Any, convert: Callable[[Any], Any]) -> Any:
    """A copy of `value`. What has no built-in form, such as a tensor, is replaced by `convert` of it."""
    is_dataclass = dataclasses.is_dataclass(type(value))
    if is_dataclass or isinstance(value, DictWrapper | argparse.Namespace | types.SimpleNamespace):
        value = all_options(value)
    if isinstance(value, Mapping):
        return {plain(key, convert): plain(item, convert) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [plain(item, convert) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, enum.Enum):
        return plain(value.value, convert)
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    for kind in (bool, int, float, str):
        if isinstance(value, kind):
            return kind(value)
    return None if value is None else convert(value)
