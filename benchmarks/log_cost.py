"""What `run.log` of 20 tensors costs the training thread, against updating 20 torchmetrics MeanMetrics."""

import argparse
import statistics
import sys
import tempfile
import time

import torch
from torchmetrics import MeanMetric

import distlog

KEYS = [f"metric_{index}" for index in range(20)]
WARM_UP = 100


def measure(run: distlog.Run, steps: int) -> dict[str, list[float]]:
    """Both run in every step, so they meet the same machine and the same background thread."""
    metrics = {key: MeanMetric() for key in KEYS}
    weight = torch.ones((), requires_grad=True)

    def update(values: dict[str, torch.Tensor]) -> None:
        for key, value in values.items():
            metrics[key].update(value, 32)

    calls = {
        "torchmetrics": update,
        "run.log": lambda values: run.log(values, n=32),
        "run.step": lambda _: run.step(),
    }
    seconds: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(WARM_UP + steps):
        # New tensors with a graph behind them, as losses are.
        values = {key: weight * number for key, number in zip(KEYS, torch.rand(len(KEYS)), strict=True)}
        for name, call in calls.items():
            start = time.perf_counter()
            call(values)
            seconds[name].append(time.perf_counter() - start)
    return {name: times[WARM_UP:] for name, times in seconds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--least", type=float, default=20, help="fail below this ratio of medians")
    args = parser.parse_args()

    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        with distlog.init(folder) as run:
            seconds = measure(run, args.steps)
        stored = distlog.read(run.dir)
        if any(len(stored.scalar(key)) != WARM_UP + args.steps for key in KEYS):
            sys.exit("points were lost, so the times mean nothing")

    medians = {name: statistics.median(times) for name, times in seconds.items()}
    for name, times in seconds.items():
        print(
            f"{name:<13} median {medians[name] * 1e6:7.1f} us   mean {statistics.mean(times) * 1e6:7.1f} us"
        )
    ratio = medians["torchmetrics"] / medians["run.log"]
    print(f"torchmetrics takes {ratio:.1f}x as long as run.log")
    if ratio < args.least:
        sys.exit(f"that is below the required {args.least:g}x")


if __name__ == "__main__":
    main()
