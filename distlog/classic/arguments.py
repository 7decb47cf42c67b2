"""The classic writers' arguments as plain values. They wait for a tensor that is on a GPU."""

import time
from typing import Any

import torch

from distlog.collector.options import whole_number
from distlog.meters import histogram, inputs
from distlog.record.values import Histogram


def number(name: str, value: Any) -> float:
    """A number or a one-element tensor as a float."""
    checked = inputs.scalar(name, value)
    if isinstance(checked, torch.Tensor):
        inputs.check_readable(name, checked)
        checked = checked.detach()
    return float(checked)


def count(name: str, values: Any) -> Histogram:
    counted = histogram.count(name, values)
    while not counted.arrived():
        time.sleep(0.0005)
    return histogram.histogram_from(counted.values)


def step_number(step: Any, name: str = "step") -> int:
    return 0 if step is None else whole_number(name, number(name, step) // 1, least=-(2**62))


def checked_tag(tag: Any) -> str:
    if not isinstance(tag, str) or not tag:
        raise TypeError(f"a tag must be a string that is not empty, not {tag!r}")
    return str.__str__(tag)
