"""The scripts that the docs tell people to run."""

import os
import sys
from pathlib import Path

import pytest

import distlog
from tests.processes import ROOT, python, run_command

EXAMPLE = ROOT / "examples/train.py"


def on_two_ranks(*arguments):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return run_command(ROOT / "launch/cpu.sh", *arguments, env={"PATH": path, "RANKS": "2"})


@pytest.mark.slow
@pytest.mark.parametrize(("launch", "ranks"), [(python, (0,)), (on_two_ranks, (0, 1))])
def test_the_example_learns(tmp_path, monkeypatch, launch, ranks):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # on busy cores, threads spin while they wait for each other
    output = launch(EXAMPLE, "--epochs=1", "--dir", tmp_path / "my run").stdout
    run = distlog.read(tmp_path / "my run")
    [validation] = run.scalar("val/loss")
    assert validation.value < 0.6 * run.scalar("loss")[0].value
    assert output.count(f"epoch 0: validation loss {validation.value:.3f}") == 1
    assert run.timings.ranks == ranks


@pytest.mark.slow
def test_the_benchmark_of_calls_runs_and_finds_its_values_in_the_record():
    pytest.importorskip("torchmetrics")
    script = "from benchmarks import calls; print(*(figure.value for figure in calls.measure(rounds=10)))"
    ratios = python("-c", script, cwd=ROOT).stdout.split()
    assert [float(ratio) > 0 for ratio in ratios] == [True] * 5
