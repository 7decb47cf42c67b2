"""A folder that any release wrote opens in this one. The samples are never written again."""

import math
from pathlib import Path

import distlog
from distlog.record.files import FORMAT_VERSION
from tests.runs import points

SAMPLES = Path(__file__).parent / "samples"


def test_every_format_version_has_a_sample():
    assert {path.name for path in SAMPLES.iterdir()} == {f"version-{n + 1}" for n in range(FORMAT_VERSION)}


def test_version_1_opens_whole():
    """Two ranks with every=2, run to step 6 and then resumed from step 4."""
    run = distlog.read(SAMPLES / "version-1")
    assert points(SAMPLES / "version-1") == {
        "bad": [(1, math.inf)],
        "flops": [(step, 4 * 10**21) for step in (1, 3, 5, 7)],
        "loss": [(1, 1.25), (3, 3.25), (5, 105.25), (7, 107.25)],
    }
    assert run.config == {"lr": 0.1}
    assert [(finding.kind, finding.ranks, finding.step) for finding in run.findings] == [
        ("nonfinite", (1,), 1)
    ]
    assert (run.timings.steps, run.timings.ranks) == (tuple(range(8)), (0, 1))
    assert (run.timings.phase("data") > 0).all()
    assert {sample.rank for sample in run.samples} == {0, 1}
