"""Runs the benchmarks, each in a new process, and exits with status 1 if one misses its target."""

import argparse
import importlib
import subprocess
import sys

from benchmarks.harness import Figure

NAMES = [
    "calls",
    "average_meter",
    "job",
    "step_time",
    "waits",
    "launches",
    "writing",
    "histogram",
    "reading",
    "scale",
    "delay",
    "report",
]
# These need a GPU or take long.
ONLY_BY_NAME = ["load", "gpu", "two_clocks", "parallelism", "readers", "spikes"]


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument(
        "names", nargs="*", metavar="NAME", help=f"some of: {', '.join(NAMES + ONLY_BY_NAME)}"
    )
    names = parser.parse_args().names or NAMES
    if unknown := set(names) - {*NAMES, *ONLY_BY_NAME}:
        parser.error(f"there is no benchmark named {min(unknown)}")
    if len(names) > 1:
        return max(bool(subprocess.call([sys.executable, "-m", "benchmarks", name])) for name in names)
    missed = False
    for figure in importlib.import_module(f"benchmarks.{names[0]}").measure():
        print(_line(figure), flush=True)
        missed |= figure.missed
    return missed


def _line(figure: Figure) -> str:
    limits = (("at least", figure.at_least), ("at most", figure.at_most))
    target = " and ".join(f"{words} {limit:g}" for words, limit in limits if limit is not None)
    verdict = f"{'MISSES' if figure.missed else 'meets'} {target}" if target else ""
    value = f"{figure.value:,.0f}" if figure.value >= 1000 else f"{figure.value:.3g}"
    return f"{figure.what:<62} {value:>7} {figure.unit:<3} {verdict:<20} {figure.detail}".rstrip()


if __name__ == "__main__":
    sys.exit(main())
