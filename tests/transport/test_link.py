"""Tests a real gloo link, with both of its ends in one process."""

import gc
import os
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist

from distlog.transport import link
from tests.runs import eventually


@pytest.fixture
def ends():
    store = dist.HashStore()
    with ThreadPoolExecutor(2) as pool:
        parent, child = pool.map(lambda side: link.Link(store, side, "127.0.0.1"), (link.PARENT, link.CHILD))
        yield parent, child, pool
        parent.interrupt()
        child.interrupt()
    parent.release()
    child.release()


@pytest.mark.parametrize(
    ("sent", "replied"), [(0, 0), (1, 0), (0, 5), (30, 61), (31, 60), (3_000_000, 7), (7, 500), (7, 40_000)]
)
def test_bytes_of_any_length_pass_both_ways(ends, sent, replied):
    parent, child, pool = ends
    message, reply, received = b"a\0" * sent, (b"\0b" * replied)[:replied], []
    served = pool.submit(parent.serve, lambda request: received.append(request) or reply)
    assert child.exchange(message) == reply
    assert received == [served.result(10)] == [message]


def test_both_ends_reject_an_oversized_message_before_it_is_sent(ends, monkeypatch):
    parent, child, pool = ends
    monkeypatch.setattr(link, "MAX_MESSAGE_BYTES", 100)
    served = pool.submit(parent.serve, lambda *_: b"")
    for call in (lambda: child.exchange(bytes(101)), lambda: served.result(10)):
        with pytest.raises(RuntimeError, match="101 bytes exceeds a link's limit of 100"):
            call()


def test_links_share_a_device_until_the_last_is_released():
    store = dist.HashStore()
    with ThreadPoolExecutor(1) as pool:
        connecting = pool.submit(link.Link, store, link.PARENT, "127.0.0.1")
        eventually(lambda: link._devices.get((os.getpid(), "127.0.0.1")))
        child, parent = link.Link(store, link.CHILD, "127.0.0.1"), connecting.result(10)
    assert parent._device is child._device
    device = weakref.ref(parent._device)

    parent.release()
    unreleased = weakref.ref(child)
    del child
    gc.collect()
    assert device() is not None  # destroying an open link could hang, so it is leaked

    unreleased().release()
    assert device() is unreleased() is None


def test_an_interrupt_ends_the_wait_for_an_unresponsive_peer(ends):
    parent, _, pool = ends
    served = pool.submit(parent.serve, lambda *_: b"")
    parent.interrupt()
    assert isinstance(served.exception(10), RuntimeError)
