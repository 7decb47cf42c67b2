import os
import shlex
import signal
import sys
import time

import psutil
import pytest
import torch
from typer.testing import CliRunner

import distlog
from distlog.cli.main import app
from distlog.demo.launch import DemoOptions, Phase
from distlog.demo.train import BATCH_SIZE, CONTEXT, load_corpus, train
from tests.processes import run_command, run_ranks, started

DEMO = (sys.executable, "-m", "distlog", "demo")
# A short demo, with a delay that is long enough to stand out even on a busy machine.
SHORT = ("--ranks=2", "--steps=45", "--delay=200")


def stragglers(folder):
    return [finding for finding in distlog.read(folder).findings if finding.kind == "straggler"]


def test_the_corpus_takes_one_byte_of_memory_per_character():
    assert {tensor.element_size() for dataset in load_corpus() for tensor in dataset.tensors} == {1}


@pytest.mark.slow
def test_the_demo_learns_names_the_slowed_rank_and_points_to_its_run_folder(tmp_path):
    distlog.init(tmp_path / "my run").close()
    output = run_command(*DEMO, *SHORT, "--dir", "my run", cwd=tmp_path).stdout

    folder = tmp_path / "my run-2"
    [finding] = stragglers(folder)
    assert (finding.ranks, finding.phase) == ((1,), "data")
    assert abs(finding.step - 15) <= 1
    assert "straggler: rank 1" in output

    run = distlog.read(folder)
    loss = run.scalar("loss")
    assert [point.step for point in loss] == list(range(45))
    assert loss[-1].value < 0.7 * loss[0].value
    assert run.scalar("val/loss")[-1].value < 0.7 * loss[0].value
    assert {point.value for point in run.scalar("bytes")} == {2 * BATCH_SIZE * CONTEXT}

    assert (folder / "report.html").as_uri() in output
    assert "<h2>Rank 1 is slow in data</h2>" in (folder / "report.html").read_text(encoding="utf-8")

    analyze, tensorboard = (shlex.split(line) for line in output.splitlines()[-3::2])
    assert "straggler: rank 1" in run_command(*analyze, cwd=tmp_path).stdout
    assert tmp_path / tensorboard[-1] == folder / "tensorboard"
    assert "val/accuracy" in run_command(*tensorboard, "--inspect", cwd=tmp_path).stdout


@pytest.mark.slow
def test_the_demo_slows_the_requested_rank_and_phase(tmp_path):
    run_command(*DEMO, *SHORT, "--dir", tmp_path, "--slow-rank=0", "--slow-phase=optimizer")
    assert [(finding.ranks, finding.phase) for finding in stragglers(tmp_path)] == [((0,), "optimizer")]


def train_demo(rank, options):
    with distlog.init(options.dir) as run:
        train(run, options, torch.device("cpu"))


@pytest.mark.slow
@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_the_demos_fault_lands_in_the_models_phases(tmp_path, phase):
    run_ranks(2, train_demo, DemoOptions(str(tmp_path), 30, 2, 0, Phase(phase), 0.2))
    assert [(finding.ranks, finding.phase) for finding in stragglers(tmp_path)] == [((0,), phase)]


@pytest.mark.slow
@pytest.mark.parametrize("flag", [pytest.param("--no-fault", marks=pytest.mark.exhaustive), "--ranks=1"])
def test_the_demo_can_run_without_a_fault(tmp_path, flag):
    output = run_command(*DEMO, *SHORT, "--dir", tmp_path, flag).stdout
    assert "did not slow down any rank" in output
    assert [finding for finding in stragglers(tmp_path) if finding.phase == "data"] == []


@pytest.mark.slow
def test_ctrl_c_leaves_nothing_running(tmp_path):
    def as_in_a_terminal():
        os.setsid()
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    arguments = ("--ranks=2", "--steps=1000000", "--dir", tmp_path)
    with started(*DEMO, *arguments, preexec_fn=as_in_a_terminal) as demo:
        while not (any(tmp_path.glob("record/*")) and distlog.read(tmp_path).tags):
            assert demo.poll() is None, demo.stderr.read()
            time.sleep(0.2)
        ranks = psutil.Process(demo.pid).children(recursive=True)
        os.killpg(demo.pid, signal.SIGINT)
        demo.wait(60)
        _, alive = psutil.wait_procs(ranks, timeout=5)
        for process in alive:
            process.kill()
        assert len(ranks) >= 2
        assert (demo.returncode, alive) == (130, [])
        assert demo.stderr.read().endswith("distlog: the demo was interrupted\n")


@pytest.mark.slow
def test_a_folder_that_cannot_be_made_ends_the_demo_without_a_traceback(tmp_path):
    (tmp_path / "file").touch()
    result = run_command(*DEMO, "--dir", tmp_path / "file" / "run", check=False)
    assert result.returncode == 1
    assert str(tmp_path / "file") in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize("flags", ["--ranks=2 --slow-rank=2", "--no-fault --slow-rank=0"])
def test_flags_that_contradict_each_other_are_refused(tmp_path, flags):
    result = CliRunner().invoke(app, ["demo", "--dir", str(tmp_path / "run"), *flags.split()])
    assert result.exit_code == 2
    assert "--slow-rank" in result.stderr
    assert not (tmp_path / "run").exists()
