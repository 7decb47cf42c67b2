"""The tracker, in one job of two ranks that trains several times."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import distlog
from tests.integrations.parts import PAUSE, Collate, bits, needs, offline, verdicts, weighted_mean
from tests.processes import run_ranks
from tests.runs import points

pytestmark = needs("accelerate")
STEPS, MICRO_BATCHES = 20, 2


def train(tracker, *, pause=0.0, steps=STEPS, save=None, resume=None):
    from accelerate import Accelerator

    torch.manual_seed(0)
    accelerator = Accelerator(cpu=True, log_with=tracker, gradient_accumulation_steps=MICRO_BATCHES)
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 1))
    samples = torch.randn(steps * MICRO_BATCHES * 6, 4)
    loader = DataLoader(samples, batch_size=3, shuffle=True, collate_fn=Collate(pause / MICRO_BATCHES))
    model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), loader)
    if tracker:
        tracker.watch(model, optimizer)
        accelerator.register_for_checkpointing(tracker)
    accelerator.init_trackers("project", config={"lr": 0.001})
    if resume:
        accelerator.load_state(resume)
    losses = []
    for x in loader:
        with accelerator.accumulate(model):
            loss = model(x).square().mean()
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
        losses.append((loss.item(), len(x)))
        if tracker:
            tracker.log({"loss": loss}, n=len(x))
        accelerator.log({"rank": accelerator.process_index, "note": "text", "group": {"a": 2}}, step=7)
        if save and len(losses) == 3 * MICRO_BATCHES:
            accelerator.save_state(save)
    return accelerator, losses, bits(model)


class Subclass(torch.optim.SGD):
    def step(self):
        super().step()  # runs the hooks a second time


def without_a_loader(tracker):
    weight = nn.Parameter(torch.ones(1))
    optimizers = Subclass([weight]), torch.optim.SGD([weight])
    for step in range(3):
        for optimizer in optimizers:
            optimizer.step()
        tracker.log({"step": step})


def job(rank, folder):
    from distlog.integrations.accelerate import DistlogTracker

    plain = train(None)[2]
    tracker = DistlogTracker(folder / "slow")
    _, losses, weights = train(tracker, pause=PAUSE)
    tracker.finish()
    for options in ({}, {"steps": 5, "save": folder / "state"}, {"steps": 1, "resume": folder / "state"}):
        tracker = DistlogTracker(folder / "resumed")
        train(tracker, **{"steps": 2, **options})
        tracker.finish()
    tracker = DistlogTracker(folder / "bare")
    without_a_loader(tracker)
    with pytest.raises(TypeError, match="positional"):
        tracker.log({"loss": 1}, 32)  # to `Run.log` that is `n`, and to other trackers the step
    tracker.finish()
    with pytest.raises(RuntimeError, match="has finished"):
        tracker.log({"late": 1})
    train(DistlogTracker(folder / "ended"), steps=2)[0].end_training()
    return {"losses": losses, "same weights": weights == plain}


@pytest.fixture(scope="module")
def done(tmp_path_factory):
    folder = tmp_path_factory.mktemp("accelerate")
    return folder, run_ranks(2, job, folder, env=offline, timeout=110)


def test_the_weights_do_not_change(done):
    assert [result["same weights"] for result in done[1]] == [True, True]


def test_a_point_is_the_weighted_mean_of_all_micro_batches(done):
    folder, results = done
    expected = [
        weighted_mean(pair for result in results for pair in result["losses"][first : first + MICRO_BATCHES])
        for first in range(0, STEPS * MICRO_BATCHES, MICRO_BATCHES)
    ]
    assert points(folder / "slow")["loss"] == list(enumerate(map(pytest.approx, expected)))


def test_the_slow_rank_is_named(done):
    assert verdicts(done[0] / "slow") == {("straggler", (1,), "data")}
    assert distlog.read(done[0] / "slow").timings.phase("wait")[2:, 0].mean() > PAUSE / 2


def test_the_accelerator_gives_rank_0s_numbers_and_config(done):
    found = points(done[0] / "slow")
    assert set(found) == {"loss", "rank", "group/a"}
    assert found["rank"] == [(step, 0) for step in range(STEPS)]
    assert distlog.read(done[0] / "slow").config == {"lr": 0.001}


def test_a_resume_continues_the_folder_that_the_checkpoint_came_from(done):
    assert [step for step, _ in points(done[0] / "resumed")["loss"]] == [0, 1]
    assert [step for step, _ in points(done[0] / "resumed-2")["loss"]] == [0, 1, 2, 3]


def test_two_optimizers_and_no_loader_make_one_step(done):
    assert points(done[0] / "bare") == {"step": [(0, 0), (1, 1), (2, 2)]}


def test_the_rank_that_end_training_does_not_reach_delivers_its_last_step(done):
    run = distlog.read(done[0] / "ended")
    assert list(run.ranks_at(1)) == [0, 1]
    assert (run.timings.wall > 0).all()
