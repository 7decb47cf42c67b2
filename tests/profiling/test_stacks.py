import gc
import threading
import weakref

import pytest
import torch

from distlog.profiling import stacks
from distlog.profiling.stacks import thread_frames
from distlog.schema.messages import RankReport, TrainingStatus
from distlog.transport.remote_channel import RemoteChannel
from distlog.transport.rendezvous import StoreFinder
from distlog.transport.tree import Tree
from distlog.utils.threads import Deadline, waits_for_other_ranks
from tests.processes import python
from tests.runs import eventually

# Every allocation starts a collection, and every collection lets the other thread return from its calls.
SAMPLE_DURING_COLLECTIONS = """
import gc, sys, threading, time
from distlog.profiling.stacks import StackSampler

def down(depth, *padding):
    return down(depth - 1, *range(depth % 5)) if depth else time.sleep(0)

def wide(a=1, b=2, c=print, d=down, e=5, f=6, g=7, depth=0):
    return wide(depth=depth - 1) if depth else time.sleep(0)

for function in down, wide:
    function.__code__ = function.__code__.replace(co_filename=threading.__file__)  # as library code

def train():
    while time.monotonic() < end:
        down(30), wide(depth=20)

end = time.monotonic() + 1
(thread := threading.Thread(target=train)).start()
sampler = StackSampler(lambda: thread, lambda: (0, ""))
gc.freeze()
gc.callbacks.append(lambda *_: threading.get_ident() == thread.ident or time.sleep(0))
gc.set_threshold(1)
seen = set()
while thread.is_alive():
    seen.add((sampler._user_frame() or "???")[2])
sampler.close()
print("train" in seen, gc.isenabled())
"""


@pytest.mark.slow
def test_reading_a_stack_is_safe_during_garbage_collections():
    result = python("-c", SAMPLE_DURING_COLLECTIONS)
    assert (result.stdout, result.stderr) == ("True True\n", "")


def test_a_thread_that_is_not_running_has_no_frames():
    assert thread_frames(threading.Thread()) == []


def test_reading_a_stack_creates_no_cycle_that_keeps_tensors_alive():
    def hold_a_tensor():
        tensor = torch.ones(1)
        inspector = threading.Thread(target=lambda: thread_frames(threading.main_thread()))
        inspector.start()
        inspector.join()
        thread_frames(threading.current_thread())  # as when the training thread flushes
        return weakref.ref(tensor)

    gc.collect()  # so that no collection is due
    assert hold_a_tensor()() is None


def stall_in(call, unblock, monkeypatch):
    """Run `call` on a thread until it blocks on a condition, and return the probe's view of that stall."""
    monkeypatch.setattr(stacks, "_STALL_SECONDS", 0)
    probe = stacks.ProgressProbe(lambda: 0)
    probe.thread = threading.Thread(target=call)
    probe.thread.start()

    def blocked():
        _, stall = probe.check()
        return stall if stall.stack and stall.stack[-1].endswith((" in wait", " in wait_handled")) else None

    try:
        return eventually(blocked)
    finally:
        unblock()
        probe.thread.join()


@pytest.mark.parametrize("marked", [False, True])
def test_a_thread_is_waiting_if_any_function_on_its_stack_is_marked(marked, monkeypatch):
    done = threading.Event()

    def inner():
        done.wait()

    @waits_for_other_ranks
    def outer():
        inner()

    assert stall_in(outer if marked else inner, done.set, monkeypatch).waiting == marked


@pytest.mark.parametrize("call", ["dir", "wait_for_result", "flush", "close"])
def test_a_rank_that_is_blocked_on_its_channel_to_rank_0_is_waiting(call, monkeypatch):
    monkeypatch.delenv("MASTER_ADDR", raising=False)  # so that rank 0 can never be reached
    channel = RemoteChannel(1, Tree(2), StoreFinder("test"))
    channel.post(RankReport(0, TrainingStatus(0, "other", 0)))
    channel.expect_result(0)

    def read_dir():
        with pytest.raises(TimeoutError, match="rank 0"):
            channel.dir  # noqa: B018

    calls = {
        "dir": read_dir,
        "wait_for_result": lambda: channel.wait_for_result(Deadline(60)),
        "flush": lambda: channel.flush(Deadline(60)),
        "close": lambda: channel.close(60, failing=False),
    }
    assert stall_in(calls[call], lambda: channel.close(0, failing=True), monkeypatch).waiting
