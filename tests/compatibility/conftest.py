import shutil

import pytest

from tests.compatibility.released import OFFLINE, SAMPLES


@pytest.fixture(autouse=True)
def _offline(monkeypatch):
    for name, value in OFFLINE.items():
        monkeypatch.setenv(name, value)


@pytest.fixture(params=sorted(SAMPLES.parent.iterdir()), ids=lambda folder: folder.name)
def samples(request):
    """The samples of each release in turn."""
    return request.param


@pytest.fixture
def sample_run(samples, tmp_path):
    """A copy, so that no test changes the sample."""
    return shutil.copytree(samples / "run", tmp_path / "sample")
