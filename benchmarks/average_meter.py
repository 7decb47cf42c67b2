"""`AverageMeter.update` with floats against a bare meter. Fails if it costs more than twice as much."""

import statistics
import sys
import time

from distlog import AverageMeter

LIMIT = 2.0
ROUNDS = 301
VALUES = [index / 7 for index in range(5_000)]


class BareMeter:
    def __init__(self):
        self.val = self.sum = self.count = 0

    def update(self, val, n=1):
        self.val = val
        self.sum += val * n
        self.count += n


def nanoseconds_per_update(meter):
    update = meter.update
    start = time.perf_counter_ns()
    for value in VALUES:
        update(value, 32)
    return (time.perf_counter_ns() - start) / len(VALUES)


def main():
    times = {BareMeter: [], AverageMeter: []}
    for turn in range(ROUNDS):
        # Short rounds in alternating order, so that other load on the machine falls on both alike.
        for kind in reversed(times) if turn % 2 else times:
            times[kind].append(nanoseconds_per_update(kind()))
    bare, ours = (statistics.median(samples) for samples in times.values())
    print(f"bare {bare:.0f} ns, AverageMeter {ours:.0f} ns: {ours / bare:.2f}x (limit {LIMIT:g}x)")
    return int(ours / bare > LIMIT)


if __name__ == "__main__":
    sys.exit(main())
