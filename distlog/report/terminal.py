"""An analysis for the terminal. Users' text goes in as `Text`, in which rich reads no markup."""

from collections.abc import Iterator

import numpy as np
from rich.console import Group
from rich.text import Text

from distlog.diagnosis.suspects import SHORTEST_WINDOW
from distlog.record.text import one_line
from distlog.report.analysis import Analysis
from distlog.report.time_table import time_table


def render(analysis: Analysis) -> Group:
    if not analysis.timings.steps:
        return Group(*(_thinning(analysis) or [Text("No step finished.")]), *_findings(analysis))
    blamed = {rank for finding in analysis.findings for rank in finding.ranks}
    table = time_table(analysis.timings, blamed)
    return Group(*_thinning(analysis), *_summary(analysis), *_findings(analysis), Text(), table)


def _thinning(analysis: Analysis) -> list[Text]:
    if (cut := analysis.thinned_before) is None:
        return []
    return [Text(f"The ranks' times before step {cut} are thinned, so findings stand as they were reported.")]


def _summary(analysis: Analysis) -> Iterator[Text]:
    steps, ranks = analysis.timings.steps, analysis.timings.ranks
    if len(ranks) == 1:
        yield Text(f"Steps {steps[0]}-{steps[-1]} on one rank, which has no peer to be compared with.")
        return
    yield Text(
        f"Steps {steps[0]}-{steps[-1]} on {len(ranks)} ranks took {analysis.slowdown:.2f}x "
        "the time of evenly spread work."
    )
    if unknown := int(np.isnan(analysis.timings.wall).sum()):
        total = len(steps) * len(ranks)
        yield Text(f"Left out: {unknown} of the ranks' {total} steps, whose times are missing or incomplete.")
    if len(steps) <= SHORTEST_WINDOW:
        yield Text(f"Too few steps to look for a slow rank: that takes {SHORTEST_WINDOW} after the first.")
    elif not analysis.findings:
        yield Text("No findings: no rank is slower than its peers, and the job keeps its pace.", "green")


def _findings(analysis: Analysis) -> Iterator[Text]:
    for finding in analysis.findings:
        yield Text()
        yield Text.assemble((f"{one_line(finding.kind)}: ", "bold red"), one_line(finding.message))
