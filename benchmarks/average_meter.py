"""`AverageMeter.update` with floats against a bare three-line meter, in turns of 500 updates."""

from functools import partial

from benchmarks.harness import Figure, medians
from distlog import AverageMeter

VALUES = [index / 7 for index in range(500)]


class BareMeter:
    def __init__(self):
        self.val = self.sum = self.count = 0

    def update(self, val, n=1):
        self.val = val
        self.sum += val * n
        self.count += n


def feed(meter):
    for value in VALUES:
        meter.update(value, 32)


def measure(rounds=3001):
    ours, bare = AverageMeter(), BareMeter()
    seconds = medians({"ours": partial(feed, ours), "bare": partial(feed, bare)}, rounds)
    assert (ours.sum, ours.count) == (bare.sum, bare.count)
    ns = {name: 1e9 * turn / len(VALUES) for name, turn in seconds.items()}
    detail = f"{ns['ours']:.0f} ns against {ns['bare']:.0f}"
    yield Figure("AverageMeter.update over a bare meter", ns["ours"] / ns["bare"], at_most=2, detail=detail)
