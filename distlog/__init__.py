"""Logging for torch.distributed: every rank logs, rank 0 writes, and the slow rank is named."""

import importlib
from typing import TYPE_CHECKING

from distlog.version import VERSION as __version__  # noqa: F401

# Names load on first use, so that reading a run and the command line do not import torch.
_MODULES = {
    "classic.average_meter": ["AverageMeter"],
    "classic.log_collector": ["LogCollector"],
    "classic.logger": ["Logger"],
    "classic.metric_tracker": ["MetricTracker"],
    "classic.statistic_meter": ["StatisticMeter"],
    "classic.summary": ["Summary", "TrainSummary", "ValidationSummary"],
    "classic.tbx_wrapper": ["TBXWrapper"],
    "device": ["prepare_device"],
    "log_handler": ["LogHandler"],
    "meters.time_meter": ["TimeMeter"],
    "profiling.profiler": ["Profiler"],
    "record.entries": ["Finding"],
    "record.reader": ["read"],
    "run": ["Run", "init"],
    "training.checkpoint": ["SaveCheckpoint"],
    "training.data": ["collate_variable_size", "inf_loop", "set_device"],
    "training.files": ["read_json", "read_yaml", "write_json", "write_yaml"],
    "training.functional": ["accuracy", "masked_softmax"],
    "training.options": ["DictWrapper"],
    "training.rates": ["adjust_learning_rate", "adjust_learning_rate_multi", "adjust_lr", "base_lr"],
    "training.sampler": ["EvalSampler"],
    "training.writing": ["ensure_dir"],
}

if TYPE_CHECKING:
    from distlog.classic.average_meter import AverageMeter as AverageMeter
    from distlog.classic.log_collector import LogCollector as LogCollector
    from distlog.classic.logger import Logger as Logger
    from distlog.classic.metric_tracker import MetricTracker as MetricTracker
    from distlog.classic.statistic_meter import StatisticMeter as StatisticMeter
    from distlog.classic.summary import Summary as Summary
    from distlog.classic.summary import TrainSummary as TrainSummary
    from distlog.classic.summary import ValidationSummary as ValidationSummary
    from distlog.classic.tbx_wrapper import TBXWrapper as TBXWrapper
    from distlog.device import prepare_device as prepare_device
    from distlog.log_handler import LogHandler as LogHandler
    from distlog.meters.time_meter import TimeMeter as TimeMeter
    from distlog.profiling.profiler import Profiler as Profiler
    from distlog.record.entries import Finding as Finding
    from distlog.record.reader import read as read
    from distlog.run import Run as Run
    from distlog.run import init as init
    from distlog.training.checkpoint import SaveCheckpoint as SaveCheckpoint
    from distlog.training.data import collate_variable_size as collate_variable_size
    from distlog.training.data import inf_loop as inf_loop
    from distlog.training.data import set_device as set_device
    from distlog.training.files import read_json as read_json
    from distlog.training.files import read_yaml as read_yaml
    from distlog.training.files import write_json as write_json
    from distlog.training.files import write_yaml as write_yaml
    from distlog.training.functional import accuracy as accuracy
    from distlog.training.functional import masked_softmax as masked_softmax
    from distlog.training.options import DictWrapper as DictWrapper
    from distlog.training.rates import adjust_learning_rate as adjust_learning_rate
    from distlog.training.rates import adjust_learning_rate_multi as adjust_learning_rate_multi
    from distlog.training.rates import adjust_lr as adjust_lr
    from distlog.training.rates import base_lr as base_lr
    from distlog.training.sampler import EvalSampler as EvalSampler
    from distlog.training.writing import ensure_dir as ensure_dir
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
