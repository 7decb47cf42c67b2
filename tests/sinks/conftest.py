import sys

import pytest

from tests.sinks.trackers import local_environment


@pytest.fixture
def local_trackers(tmp_path, monkeypatch):
    for name, value in local_environment(tmp_path).items():
        monkeypatch.setenv(name, value)
    yield
    if wandb := sys.modules.get("wandb"):
        wandb.teardown()
