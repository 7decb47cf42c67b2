"""Logging for torch.distributed: every rank logs, rank 0 writes, and the slow rank is named."""

import importlib
from typing import TYPE_CHECKING

from distlog.version import VERSION as __version__  # noqa: F401

# Names load on first use, so that reading a run and the command line do not import torch.
_MODULES = {
    "device": ["prepare_device"],
    "profiling.profiler": ["Profiler"],
    "record.entries": ["Finding"],
    "record.reader": ["read"],
    "run": ["Run", "init"],
    "training.sampler": ["EvalSampler"],
}

if TYPE_CHECKING:
    from distlog.device import prepare_device as prepare_device
    from distlog.profiling.profiler import Profiler as Profiler
    from distlog.record.entries import Finding as Finding
    from distlog.record.reader import read as read
    from distlog.run import Run as Run
    from distlog.run import init as init
    from distlog.training.sampler import EvalSampler as EvalSampler
else:
    __all__ = sorted(name for names in _MODULES.values() for name in names)

    def __getattr__(name: str) -> object:
        for module, names in _MODULES.items():
            if name in names:
                globals()[name] = getattr(importlib.import_module(f"distlog.{module}"), name)
                return globals()[name]
        raise AttributeError(f"module 'distlog' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
