"""A histogram of a million float32 values on one CPU thread, against tensorboardX's `add_histogram`.

A round is ten steps with one histogram each, and lasts until they are in the files. For distlog that is
`run.histogram`, `run.step` and a last `run.flush`, so it includes the background threads and the run record.
"""

import contextlib
import io
import itertools
import tempfile
from pathlib import Path

import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboardX import SummaryWriter

import distlog
from benchmarks.harness import Figure, medians
from benchmarks.writing import drain

VALUES, STEPS, ROUNDS = 1_000_000, 10, 15


def measure():
    torch.set_num_threads(1)
    weights = torch.randn(VALUES, generator=torch.Generator().manual_seed(0))
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        theirs, steps = Path(folder, "theirs"), itertools.count()
        with distlog.init(Path(folder, "ours")) as run, SummaryWriter(str(theirs)) as writer:

            def with_distlog():
                for _ in range(STEPS):
                    run.histogram("weights", weights)
                    run.step()
                run.flush()

            def with_tensorboardx():
                for _ in range(STEPS):
                    writer.add_histogram("weights", weights, next(steps))
                drain(writer)

            seconds = medians({"distlog": with_distlog, "tensorboardX": with_tensorboardx}, ROUNDS)
        for events in (run.dir / "tensorboard", theirs):
            stored = EventAccumulator(str(events), {"histograms": 0}).Reload().Histograms("weights")
            assert [sum(event.histogram_value.bucket) for event in stored] == [VALUES] * STEPS * ROUNDS
    yield Figure(
        "histogram of a million values, against add_histogram",
        seconds["tensorboardX"] / seconds["distlog"],
        at_least=3,
        detail=", ".join(f"{name} {time / STEPS * 1e3:.2f} ms" for name, time in seconds.items()),
    )
