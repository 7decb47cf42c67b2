"""Tests the parent's end of real links in a wide job, with all ends in one process."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch.distributed as dist

from distlog.transport import link, rendezvous, server
from distlog.transport.envelopes import Ack, Envelope, EnvelopeDecoder, EnvelopeEncoder, decode_ack
from distlog.transport.tree import Tree
from distlog.utils.gil import MANY_RANKS

LONG_MESSAGE = EnvelopeEncoder().encode(Envelope(disconnected=[*range(100)]))


class Receiver:
    """Keeps rank 1 waiting until `has_result` is set, as the collector does for an all_reduce."""

    training_started = False

    def __init__(self):
        self.lock = threading.Condition()
        self.has_result, self.is_waiting, self.lost = True, threading.Event(), threading.Event()

    def serve(self, rank, envelope):
        with self.lock:
            if rank == 1:
                self.is_waiting.set()
                self.lock.wait_for(lambda: self.has_result, 10)
            return Ack(must_resend=envelope.disconnected)

    def disconnected(self, rank):
        self.lost.set()


@pytest.fixture
def job(monkeypatch):
    monkeypatch.setattr(server, "MAX_FAILOVER_LINKS", 0)
    store, receiver, stop = dist.HashStore(), Receiver(), threading.Event()
    stores = SimpleNamespace(connect=lambda **_: store, reset=lambda: None)
    links = server.LinkServer(0, Tree(MANY_RANKS), stores, lambda: b"run", receiver, receiver.lock)

    def connect(rank):
        polling = rendezvous.polling(stop, 0, lambda: True)
        token, _ = rendezvous.request_link(store, 0, rank, "127.0.0.1", polling)
        return link.Link(rendezvous.LinkStore(store, token, stop), link.CHILD, "127.0.0.1")

    with ThreadPoolExecutor(2) as pool:
        children = []
        try:
            children += pool.map(connect, (1, 2), timeout=20)
            yield SimpleNamespace(receiver=receiver, first=children[0], second=children[1], pool=pool)
        finally:
            stop.set()
            for child in children:
                child.interrupt()
            links.close()
    for child in children:
        child.release()


def is_served(job, child):
    reply = job.pool.submit(child.exchange, LONG_MESSAGE).result(5)
    return decode_ack(reply).must_resend == [*range(100)]


def test_a_message_is_decoded_under_the_receivers_lock(job, monkeypatch):
    decode, was_held = EnvelopeDecoder.decode, []

    def noting_decode(decoder, message):
        was_held.append(job.receiver.lock._is_owned())
        return decode(decoder, message)

    monkeypatch.setattr(EnvelopeDecoder, "decode", noting_decode)
    assert is_served(job, job.first)
    assert was_held == [True]


def test_a_child_that_freezes_before_its_reply_and_then_dies_delays_no_other_link(job):
    job.pool.submit(job.first._transfer, LONG_MESSAGE, to=link.PARENT).result(5)
    assert job.receiver.is_waiting.wait(5)
    assert is_served(job, job.second)

    job.first.interrupt()
    assert job.receiver.lost.wait(5)
    assert is_served(job, job.second)


def test_a_delayed_acknowledgement_delays_no_other_link(job):
    job.receiver.has_result = False
    delayed = job.pool.submit(job.first.exchange, LONG_MESSAGE)
    assert job.receiver.is_waiting.wait(5)
    assert is_served(job, job.second)
    assert not delayed.done()

    with job.receiver.lock:
        job.receiver.has_result = True
        job.receiver.lock.notify_all()
    assert delayed.result(5)
