import os
import random
from pathlib import Path

import pytest

from tests.cli.test_analyze import analyze, verdict


def write_csv(path, ranks, slow, lost):
    """The slow rank's backward takes 30 ms more, for which the others wait."""
    rng, rows = random.Random(0), ["step,rank,phase,seconds"]
    for step in range(200):
        for rank in range(ranks):
            backward, wait = 0.03 * (rank == slow), 0.03 * (slow not in (None, rank))
            for phase, seconds in ("forward", 0.02), ("backward", 0.04 + backward), ("wait", 0.001 + wait):
                if not lost(rng, step, rank, phase):
                    rows.append(f"{step},{rank},{phase},{seconds * rng.uniform(0.99, 1.01):.6f}")
    path.write_text("\n".join(rows))
    return path


LOSSES = {
    "none": lambda rng, step, rank, phase: False,
    "scattered": lambda rng, step, rank, phase: rng.random() < 0.03,
    "a stretch of one phase": lambda rng, step, rank, phase: (rank, phase) == (0, "backward") and step > 140,
}


@pytest.mark.parametrize("ranks", [2, 8])
@pytest.mark.parametrize("loss", LOSSES)
def test_missing_rows_neither_make_nor_hide_a_straggler(tmp_path, ranks, loss):
    healthy = write_csv(tmp_path / "healthy.csv", ranks, None, LOSSES[loss])
    assert verdict(healthy) == {"slowdown": pytest.approx(1, abs=0.02), "findings": []}
    assert ("Left out" in analyze(healthy).stdout) == (loss != "none" and ranks > 2)
    [found] = verdict(write_csv(tmp_path / "slow.csv", ranks, 1, LOSSES[loss]))["findings"]
    assert (found["kind"], found["ranks"], found["phase"]) == ("straggler", [1], "backward")
    assert "()" not in found["message"]


@pytest.mark.skipif("DISTLOG_TRACES" not in os.environ, reason="DISTLOG_TRACES names no folder of traces")
@pytest.mark.parametrize(
    ("name", "named", "slowdown"), [("slow-worker.csv", {0}, 2.03), ("long-last-stage.csv", set(), 1.18)]
)
def test_real_jobs(name, named, slowdown):
    result = verdict(Path(os.environ["DISTLOG_TRACES"], name))
    stragglers = [found for found in result["findings"] if found["kind"] == "straggler"]
    assert {rank for found in stragglers for rank in found["ranks"]} == named
    assert result["slowdown"] == pytest.approx(slowdown, rel=0.1)
