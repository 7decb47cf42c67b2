"""The released interface and samples, and helpers that reach distlog only by its documented names."""

import contextlib
import io
import pickle
import runpy
import sys
from pathlib import Path
from unittest import mock

import yaml

HERE = Path(__file__).parent
SAMPLES = HERE / "samples" / "0.1.0"
INTERFACE = yaml.safe_load((HERE / "interface.yaml").read_text(encoding="utf-8"))
OFFLINE = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


def unpickle(name, samples=SAMPLES):
    return pickle.loads((samples / "pickles" / f"{name}.pickle").read_bytes())


def command(*arguments, status=0):
    """The standard output of `python -m distlog`, which runs in this process to save the start-up time."""
    output = io.TextIOWrapper(io.BytesIO(), encoding="utf-8", write_through=True)
    argv, code = ["distlog", *map(str, arguments)], 0
    with mock.patch.object(sys, "argv", argv), contextlib.redirect_stdout(output):
        try:
            runpy.run_module("distlog", run_name="__main__")
        except SystemExit as stop:
            code = stop.code or 0
    assert code == status
    return output.buffer.getvalue().decode()


def missing(expected, actual):
    """The expected names that `actual` lacks. A later release may add names, so extra ones are fine."""
    return sorted({*expected} - {*actual})
