"""Scripts that open a run themselves under `distlog run`, and errors inside distlog's hooks."""

import contextlib
import io
from unittest import mock

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim import SGD, Adam

import distlog
from distlog.collector.account import goodput_of
from distlog.profiling.timeline import Timeline
from distlog.record.history import History
from tests.autoinstrument.jobs import loader, phases_of_step, profiled, train
from tests.profiling.parts import network
from tests.runs import points

STOPPED = "distlog: an error stopped profiling, but the script continues: KeyError: 'a bug'\n"


def with_init(rank, folder, watches, warm_up):
    model = DistributedDataParallel(network())
    optimizer = SGD(model.parameters())
    if warm_up == "all ranks":
        train(model, optimizer, loader(3))
    elif warm_up == "rank 1" and rank == 1:
        next(iter(loader(1)))
    run = distlog.init(folder)
    if watches:
        run.watch(model, optimizer)
    for x in run.iterate(loader(4)) if watches else loader(4):
        train(model, optimizer, [x, x])
        run.log({"rank": rank})
        run.step()
    run.close()
    train(model, optimizer, loader(2))


@pytest.mark.slow
@pytest.mark.parametrize(("watches", "warm_up"), [(False, "all ranks"), (True, None), (False, "rank 1")])
def test_a_scripts_own_run_is_the_only_one_and_gets_the_phases(tmp_path, watches, warm_up):
    profiled(tmp_path / "automatic", with_init, tmp_path / "own", watches, warm_up, ranks=2)
    assert [path.name for path in tmp_path.iterdir()] == ["own"]
    assert points(tmp_path / "own") == {"rank": [(step, 0.5) for step in range(4)]}
    phases = phases_of_step(distlog.read(tmp_path / "own"), 3)
    assert phases == {"data", "forward", "backward", "wait", "optimizer"}


def saves_then_inits(rank, automatic, own):
    model = network()
    train(model, SGD(model.parameters()), loader(2))
    (automatic / "weights.pt").write_text("precious")
    distlog.init(own).close()


def test_a_folder_that_the_script_has_written_to_is_not_removed(tmp_path):
    profiled(tmp_path / "automatic", saves_then_inits, tmp_path / "automatic", tmp_path / "own")
    assert (tmp_path / "automatic/weights.pt").read_text() == "precious"


def evaluates_then_saves(rank, folder):
    folder.mkdir()
    model = network()
    for x in loader(3):
        model(x)
    optimizer = SGD(model.parameters())
    (folder / "config.json").write_text("{}")
    train(model, optimizer, loader(2))


def test_a_folder_that_the_script_created_is_kept_after_an_initial_evaluation(tmp_path):
    profiled(tmp_path / "out", evaluates_then_saves, tmp_path / "out")
    assert (tmp_path / "out/config.json").exists()
    assert distlog.read(tmp_path / "out").timings.wall.shape == (2, 1)


def with_logger(rank, folder):
    model = network()
    optimizer = SGD(model.parameters())
    train(model, optimizer, loader(2))
    distlog.Logger(folder, "classic")
    train(model, optimizer, loader(2))


@pytest.mark.slow
def test_a_classic_logger_is_the_only_run(tmp_path):
    profiled(tmp_path / "automatic", with_logger, tmp_path / "own")
    assert [path.name for path in tmp_path.iterdir()] == ["own"]


def train_with_fault(rank, broken):
    model, fault = network(), mock.patch(broken, side_effect=KeyError("a bug")) if broken else None
    with contextlib.redirect_stderr(io.StringIO()) as errors, fault or contextlib.nullcontext():
        train(model, SGD(model.parameters()), loader(4))
    return errors.getvalue()


def test_an_unwritable_folder_prints_one_line_and_the_script_continues(tmp_path):
    (tmp_path / "file").touch()
    (errors,) = profiled(tmp_path / "file/run", train_with_fault, None)
    assert len(errors.splitlines()) == 1
    assert "cannot write the run folder" in errors


@pytest.mark.slow
@pytest.mark.parametrize(
    "broken",
    [
        "run.Run.step",
        "profiling.model_hooks.ModelHooks._after_forward",
        "profiling.model_hooks.ModelHooks._after_optimizer",
    ],
)
def test_an_error_in_distlog_prints_one_line_and_the_script_continues(tmp_path, broken):
    assert profiled(tmp_path, train_with_fault, f"distlog.{broken}") == [STOPPED]


def train_with_fault_in_backward(rank, broken):
    model = DistributedDataParallel(network())
    optimizer = SGD(model.parameters())
    train(model, optimizer, loader(2))
    loss = model(torch.ones(4)).sum()
    fault = mock.patch.object(
        Timeline, "leave" if broken == "callback" else "enter", side_effect=KeyError("a bug")
    )
    with contextlib.redirect_stderr(io.StringIO()) as errors, fault:
        loss.backward()
    hooked = any(parameter._backward_hooks for parameter in model.parameters())
    train(model, optimizer, loader(2))
    return errors.getvalue(), hooked


@pytest.mark.slow
@pytest.mark.parametrize("broken", ["output", "callback"])
def test_an_error_during_backward_prints_one_line_and_removes_the_hooks(tmp_path, broken):
    assert profiled(tmp_path, train_with_fault_in_backward, broken) == [(STOPPED, False)]


def train_with_fault_in_ddps_wait(rank):
    model = DistributedDataParallel(network())
    optimizer = SGD(model.parameters())
    train(model, optimizer, loader(2))
    fault = mock.patch.object(Timeline, "begin_wait", side_effect=KeyError("a bug"))
    with fault, mock.patch("distlog.profiling.waits.warn") as warn:
        train(model, optimizer, loader(2))
    return warn.call_count


@pytest.mark.slow
def test_an_error_in_ddps_gradient_hook_gives_one_warning_and_the_steps_are_still_timed(tmp_path):
    assert profiled(tmp_path, train_with_fault_in_ddps_wait) == [1]
    assert distlog.read(tmp_path).timings.phase("backward")[3, 0] > 0


def resumes(rank, folder, first):
    model = network()
    optimizer = Adam(model.parameters())
    if first:
        optimizer.load_state_dict(torch.load(folder / f"{first}.pt"))
    for step in range(first, 7):
        train(model, optimizer, loader(1))
        torch.save(optimizer.state_dict(), folder / f"{step + 1}.pt")


def test_the_loaded_optimizer_state_tells_which_steps_a_restart_redoes(tmp_path):
    for restarts, first in enumerate([0, 2]):
        requeued = {"SLURM_JOB_ID": "1", "SLURM_RESTART_COUNT": str(restarts)}
        profiled(tmp_path / "run", resumes, tmp_path, first, env=lambda _, requeued=requeued: requeued)
    assert goodput_of(History(tmp_path / "run")).redone_steps == 5
    assert list(distlog.read(tmp_path / "run-2").timings.steps) == [0, 1, 2, 3, 4]
