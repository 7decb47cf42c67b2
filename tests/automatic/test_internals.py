"""Pins what distlog/automatic/internals.py assumes of torch."""

import pytest
import torch

from distlog.automatic import internals
from distlog.profiling.profiler import Profiler
from tests.automatic.jobs import loader
from tests.profiling.parts import needs_torchscript, network


def calls_to(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda first, *rest: calls.append(first) or original(first, *rest))
    return calls


@pytest.mark.parametrize("workers", [0, 1])
def test_every_batch_comes_through_one_method(monkeypatch, workers):
    calls = calls_to(monkeypatch, *internals.NEXT_BATCH)
    assert len(list(loader(3, num_workers=workers))) == 3
    assert len(calls) == 4


@needs_torchscript
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_watched_model_can_be_scripted_while_its_hooks_are_hidden(monkeypatch):
    calls = calls_to(monkeypatch, *internals.SCRIPT_MODULE)
    profiler, model = Profiler(), network()
    profiler.watch(model)
    with internals.our_hooks_hidden(model):
        torch.jit.script(model)
    assert calls == [model]
    model(torch.ones(4))
    assert "forward" in profiler.timeline.end_lap().seconds


def test_only_our_hooks_are_left_out():
    model = network()
    model.register_forward_hook(print, always_call=True)
    before = {name: dict(table) for name, table in vars(model).items() if "hooks" in name}
    Profiler().watch(model)
    cleaned = vars(model) | internals.without_our_hooks(vars(model))
    assert {name: cleaned[name] for name in before} == before


def test_a_change_to_the_weights_is_counted():
    model = network()
    optimizer = torch.optim.SGD(model.parameters())
    before = internals.updates_so_far(optimizer)
    model(torch.ones(4)).sum().backward()
    assert internals.updates_so_far(optimizer) == before
    optimizer.step()
    assert internals.updates_so_far(optimizer) > before


def test_nested_optimizer_steps_are_counted():
    counts = []
    inner, outer = (torch.optim.SGD(network().parameters()) for _ in range(2))
    for optimizer in (inner, outer):
        optimizer.register_step_post_hook(lambda *_: counts.append(internals.optimizer_steps_running()))
    outer.step(inner.step)
    assert [*counts, internals.optimizer_steps_running()] == [2, 1, 0]
