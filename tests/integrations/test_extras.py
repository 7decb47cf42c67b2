"""Each optional package is imported only when it is used, and its extra is named if it is missing."""

import importlib
import sys

import pytest

from distlog.sinks import MLflowSink, WandbSink
from tests.processes import python

PACKAGES = ("lightning", "pytorch_lightning", "transformers", "accelerate", "mlflow", "wandb")


@pytest.fixture
def nothing_installed(monkeypatch):
    for package in PACKAGES:
        monkeypatch.setitem(sys.modules, package, None)
        monkeypatch.delitem(sys.modules, f"distlog.integrations.{package}", raising=False)


@pytest.mark.parametrize("extra", ["lightning", "transformers", "accelerate"])
def test_a_missing_framework_names_its_extra(nothing_installed, extra):
    with pytest.raises(ImportError, match=rf"{extra} is not installed.*\[{extra}\]"):
        importlib.import_module(f"distlog.integrations.{extra}")


@pytest.mark.parametrize(("sink", "extra"), [(MLflowSink, "mlflow"), (WandbSink, "wandb")])
def test_a_sink_names_its_extra_when_it_is_made(nothing_installed, sink, extra):
    with pytest.raises(ImportError, match=rf"{extra} is not installed.*\[{extra}\]"):
        sink()


def test_importing_the_sinks_imports_no_optional_package():
    loaded = python("-c", "import sys, distlog.sinks, distlog.integrations; print(*sys.modules)").stdout
    assert not {*PACKAGES, "torch"} & set(loaded.split())
