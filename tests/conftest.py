"""How the tests share the machine under pytest-xdist, with `--dist=loadgroup`."""

import fcntl
import os

import pytest


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A file's tests share a worker, and so its fixtures. The longest start first, and the `alone` last."""
    for item in items:
        group = "alone" if item.get_closest_marker("alone") else f"{item.path.parent.name}-{item.path.stem}"
        item.add_marker(pytest.mark.xdist_group(group))
    items.sort(
        key=lambda item: (bool(item.get_closest_marker("alone")), not item.get_closest_marker("system"))
    )


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_protocol(item):
    """Before its time limit starts, an `alone` test waits until the other workers have nothing running."""
    if "PYTEST_XDIST_WORKER" not in os.environ:
        return (yield)
    with open(os.path.join(os.path.dirname(item.config.option.basetemp), "machine.lock"), "a+") as lock:
        # Not flock, which a forked child would go on holding.
        fcntl.lockf(lock, fcntl.LOCK_EX if item.get_closest_marker("alone") else fcntl.LOCK_SH)
        return (yield)
