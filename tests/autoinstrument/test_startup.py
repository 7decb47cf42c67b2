"""Hangs and exceptions before the first step, under `distlog run`."""

import ctypes
import sys
import threading
import time
from multiprocessing import queues

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.optim import SGD

import distlog
from distlog.schema.messages import StallInfo, TrainingStatus
from distlog.worker.startup.status import waits_for_child_process
from tests.autoinstrument.jobs import loader, profiled, train
from tests.faults.side_by_side import line_of, run_side_by_side
from tests.profiling.parts import network
from tests.runs import eventually

HANG_AFTER = 3


def script(rank, folder, culprit, place, fault):
    try:
        if (rank, place) == (culprit, "before the group"):
            fault(folder)
        if rank == culprit or fault is not fail:
            dist.init_process_group("gloo")
            model = DistributedDataParallel(network())
            optimizer = SGD(model.parameters())
            if (rank, place) == (culprit, "before the loop"):
                fault(folder)
            train(model, optimizer, loader(3))
        elif rank == 0:  # the launcher would end it
            eventually((folder / "run/train.log").exists)
    except KeyError as error:
        sys.last_value = error  # as Python does with an exception that ends a script
    except RuntimeError:  # the other rank was ended a moment earlier
        time.sleep(600)


def fail(folder):
    raise KeyError("no such dataset")


def sleep(folder):
    time.sleep(600)


def hold_gil(folder):
    ctypes.PyDLL(None).sleep(600)


def sleep_until_reported(folder):
    while not (folder / "reported").exists():
        time.sleep(1)


def prepare(folder):
    """Take longer than the timeout, with a stack that changes as it does in real work."""
    for _ in range(HANG_AFTER + 2):
        time.sleep(0.5)
        time.sleep(0.5)


def all_ranks_sleep(rank, folder):
    (folder / str(rank)).touch()
    eventually((folder / str(1 - rank)).exists)
    time.sleep(HANG_AFTER + 2)
    script(rank, folder, None, None, None)


def spawned_rank(index):
    time.sleep(2)


def launcher(rank, folder):
    torch.multiprocessing.start_processes(spawned_rank, start_method="fork")
    time.sleep(4)


@pytest.mark.parametrize(
    ("caller", "is_preparing"), [("train.py", True), ("torch/utils/data/dataloader.py", False)]
)
def test_waiting_for_a_queue_is_waiting_for_a_child_unless_a_loader_does_it(caller, is_preparing):
    stack = [f"/job/{caller}:1 in main", f"{queues.__file__}:1 in get"]
    assert waits_for_child_process(TrainingStatus(0, "other", 0, StallInfo(stack, ""))) is is_preparing


def own_run(rank, folder):
    distlog.init(folder / "run")
    sleep(folder)


def job(function, *arguments, ranks=2, hang_after=HANG_AFTER, on_hang="exit", dir="run"):
    options = {"ranks": ranks, "hang_after": hang_after, "on_hang": on_hang, "process_group": False}
    return lambda folder: profiled(folder / dir, function, folder, *arguments, **options)


@pytest.mark.parametrize("culprit", [0, 1])
@pytest.mark.slow
def test_an_exception_before_the_process_group_names_the_rank_and_its_line(tmp_path, culprit):
    profiled(
        tmp_path / "run", script, tmp_path, culprit, "before the group", fail, ranks=2, process_group=False
    )
    (finding,) = distlog.read(tmp_path / "run").findings
    assert (finding.kind, finding.ranks, finding.evidence["line"]) == (
        "lost_rank",
        (culprit,),
        line_of(fail, "raise"),
    )
    assert "no such dataset" in (tmp_path / "run/train.log").read_text()


def recovers(folder):
    def report():
        eventually(lambda: (folder / "run/train.log").exists() and distlog.read(folder / "run").findings, 55)
        (folder / "reported").touch()

    threading.Thread(target=report, daemon=True).start()
    return job(script, 1, "before the group", sleep_until_reported, on_hang="report")(folder)


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    jobs = {
        "recovers": recovers,
        "rank 1 before the loop": job(script, 1, "before the loop", sleep),
        "rank 0 before the loop": job(script, 0, "before the loop", sleep),
        "holds the GIL": job(script, 0, "before the group", hold_gil, ranks=1, hang_after=1),
        "own run": job(own_run, ranks=1, dir="automatic"),
        "rank 1 prepares": job(script, 1, "before the group", prepare),
        "all ranks sleep": job(all_ranks_sleep),
        "launcher": job(launcher, ranks=1, hang_after=0.5),
    }
    return run_side_by_side(tmp_path_factory.mktemp("startup"), jobs)


@pytest.mark.slow
def test_a_rank_that_does_not_reach_the_process_group_is_named_and_the_run_continues(outcome):
    recovered = outcome("recovers")
    assert recovered.verdicts == [
        ("hang", (1,), line_of(sleep_until_reported, "time.sleep")),
        ("recovered", (), None),
    ]
    assert distlog.read(recovered.folder / "run").timings.wall.shape == (3, 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "rank", "line", "exit_codes"),
    [
        ("rank 1 before the loop", 1, line_of(sleep, "time.sleep"), "{0: 124, 1: 124}"),
        ("rank 0 before the loop", 0, line_of(sleep, "time.sleep"), "{0: 124, 1: 124}"),
        ("holds the GIL", 0, line_of(hold_gil, "PyDLL"), ""),
        ("own run", 0, line_of(sleep, "time.sleep"), "{0: 124}"),
    ],
)
def test_a_hang_before_the_first_step_is_explained_and_ends_the_job(outcome, name, rank, line, exit_codes):
    ended = outcome(name)
    assert (ended.verdicts, ended.exit_codes) == ([("hang", (rank,), line)], exit_codes)
    assert [path.name for path in ended.folder.iterdir()] == ["run"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["rank 1 prepares", "all ranks sleep"])
def test_a_slow_start_up_is_no_hang(outcome, name):
    assert (outcome(name).findings, outcome(name).exit_codes) == ([], "")
    assert distlog.read(outcome(name).folder / "run").timings.wall.shape == (3, 2)


@pytest.mark.slow
def test_a_script_that_only_starts_the_ranks_is_not_watched(outcome):
    assert (list(outcome("launcher").folder.iterdir()), outcome("launcher").exit_codes) == ([], "")
