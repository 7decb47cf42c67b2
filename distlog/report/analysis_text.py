"""Renders the text or the JSON that `distlog analyze` prints.

Strings that come from the user are wrapped in `Text`, so that rich does not read them as markup.
"""

import json
from collections.abc import Iterator

import msgspec
import numpy as np
from rich.console import Group
from rich.table import Table
from rich.text import Text

from distlog.collector.verdict import Verdict
from distlog.diagnosis.goodput import Goodput
from distlog.diagnosis.group_waits import Waiting
from distlog.diagnosis.own_work import own_work_of
from distlog.diagnosis.stats import mean
from distlog.diagnosis.straggler import SHORTEST_WINDOW
from distlog.diagnosis.wording import CANNOT_TELL
from distlog.report.analysis import Analysis
from distlog.report.clocks import IDLE_TIME_NOTE, kind_and_side
from distlog.report.goodput import describe_attempts, goodput_rows, summarize_goodput
from distlog.report.waiting import waiting_phrase, waiting_table
from distlog.schema.rows import Floats
from distlog.schema.timings import Timings, without_startup
from distlog.utils.text import duration, milliseconds, one_line

# These limits keep the table on one screen, however many ranks and phases the job has.
_MAX_RANKS, _MAX_PHASES = 12, 7
_VERDICT_STYLES = {"healthy": "green", "stopped": "red", "failed": "red"}


def as_json(analysis: Analysis) -> str:
    findings = [msgspec.structs.asdict(finding) for finding in analysis.findings]
    result = {"slowdown": analysis.slowdown, "findings": findings}
    result["waiting"] = [row._asdict() for row in analysis.waiting]
    if analysis.goodput:
        result["goodput"] = summarize_goodput(analysis.goodput)
    if analysis.downsampled_before is not None:
        result["thinned_before"] = analysis.downsampled_before
    if analysis.timings.steps and analysis.timings.host_seconds is not None:
        timings = analysis.timings
        gpu, host = (
            _mean_by_rank(clock).mean(axis=0).tolist() for clock in (timings, timings.on_host_clock())
        )
        result["phases"] = [
            {"phase": phase, "seconds": seconds, "host_seconds": host_seconds}
            for phase, seconds, host_seconds in zip(timings.phases, gpu, host, strict=True)
            if seconds or host_seconds
        ]
    # msgspec writes NaN and inf, which JSON lacks, as null. The second pass escapes non-ASCII characters.
    return json.dumps(json.loads(msgspec.json.encode(result)), indent=2)


def render(analysis: Analysis) -> Group:
    lines: list[Text | Table] = [
        *_verdict(analysis.verdict),
        *_summary(analysis),
        *_goodput(analysis.goodput),
    ]
    for finding in analysis.findings:
        label = f"{one_line(kind_and_side(finding))}: "
        lines += [Text(), Text.assemble((label, "bold red"), one_line(finding.message))]
    if not analysis.timings.steps:
        return Group(*lines)
    if len(waiting := analysis.waiting) > 1:
        lines += [
            Text(),
            Text("Waiting by group, in milliseconds per step and rank"),
            _waiting_table(waiting),
        ]
    elif waiting:
        lines += [Text(), Text(f"Waiting per step and rank: {waiting_phrase(waiting[0])}")]
    blamed = {rank for finding in analysis.findings for rank in finding.ranks}
    timings, rows = analysis.timings, _rows_to_show(analysis.timings, blamed)
    if timings.host_seconds is None:
        return Group(*lines, Text(), _phase_table(timings, rows, blamed))
    gpu = _phase_table(timings, rows, blamed, " on the GPU")
    host = _phase_table(timings.on_host_clock(), rows, blamed, " on the host")
    return Group(*lines, Text(), gpu, Text(), host, Text(), Text(IDLE_TIME_NOTE))


def _verdict(verdict: Verdict | None) -> Iterator[Text]:
    if verdict and verdict.status != "findings":
        yield Text(verdict.sentences, _VERDICT_STYLES.get(verdict.status, "yellow"))


def _goodput(goodput: Goodput | None) -> Iterator[Text]:
    if goodput and goodput.wall_seconds:
        parts = ", ".join(f"{name} {time} ({share:.1%})" for name, time, share in goodput_rows(goodput))
        text = f"{duration(goodput.wall_seconds)} in all: {parts}. {describe_attempts(goodput)}"
        yield Text.assemble(
            (f"Goodput {goodput.share(goodput.productive_seconds):.0%}. ", "bold"), text.rstrip()
        )


def _summary(analysis: Analysis) -> Iterator[Text]:
    steps, ranks = analysis.timings.steps, analysis.timings.ranks
    if analysis.downsampled_before is not None:
        reason = "were downsampled"
        if analysis.limit:
            reason = f"are over the limit of {analysis.limit:,} values"
        yield Text(
            f"Step times before step {analysis.downsampled_before} {reason} and cannot be analyzed "
            "again, so findings are shown as they were reported during training."
        )
    elif not steps:
        yield Text("No step finished.")
    if not steps:
        return
    if analysis.folded_steps:
        yield Text(
            f"{analysis.folded_steps:,} steps were folded into later ones because logging fell behind, "
            f"and have no times. The figures below cover the other {len(steps):,}."
        )
    if len(ranks) == 1:
        yield Text(f"Steps {steps[0]}-{steps[-1]} on one rank, which has no peer to be compared with.")
        return
    yield Text(
        f"Steps {steps[0]}-{steps[-1]} on {len(ranks)} ranks: {analysis.uneven_work_share:.0%} of the time "
        f"was lost to uneven work between ranks (a slowdown of {analysis.slowdown:.2f}x)."
    )
    if missing := int(np.isnan(analysis.timings.wall).sum()):
        total = len(steps) * len(ranks)
        yield Text(f"Left out: {missing} of the ranks' {total} steps, whose times are missing or incomplete.")
    if analysis.verdict and analysis.verdict.status in ("healthy", "unknown"):
        return  # the verdict has said what follows
    if any(finding.kind == "straggler" for finding in analysis.findings):
        return
    if len(steps) <= SHORTEST_WINDOW:
        yield Text(f"Too few steps to rule out a slow rank: at least {SHORTEST_WINDOW + 1} are needed.")
    elif analysis.timings.has_hidden_waits:
        yield Text(f"{CANNOT_TELL}.", "yellow")
    elif not analysis.findings and not analysis.verdict:
        yield Text("No findings: no rank is slower than its peers, and the job has not slowed down.", "green")


def _waiting_table(waiting: list[Waiting]) -> Table:
    header, *rows = waiting_table(waiting)
    table = Table(box=None, pad_edge=False)
    for index, name in enumerate(header):
        table.add_column(name, justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(Text, row))
    return table


def _mean_by_rank(timings: Timings) -> Floats:
    """Return the mean seconds per step after start-up, by rank and phase."""
    means = mean(without_startup(timings).seconds, axis=0)
    return np.where(np.isnan(means), np.nan_to_num(timings.seconds[0]), means)  # for ranks with one step


def _rows_to_show(timings: Timings, blamed: set[int]) -> list[int]:
    """Return positions in `timings.ranks`. If not all ranks fit, prefer `blamed` ranks, then the busiest."""
    rows = list(range(len(timings.ranks)))
    if len(rows) > _MAX_RANKS:
        work = np.nan_to_num(mean(own_work_of(without_startup(timings)), axis=0))
        rows.sort(key=lambda row: (timings.ranks[row] not in blamed, -work[row]))
    return sorted(rows[:_MAX_RANKS])


def _phase_table(timings: Timings, rows: list[int], blamed: set[int], clock: str = "") -> Group:
    """Tabulate the mean phase times of the ranks at the positions `rows`."""
    names, columns = _columns(timings.phases, _mean_by_rank(timings))
    table = Table(box=None, pad_edge=False, collapse_padding=True)
    table.add_column("rank", no_wrap=True, overflow="crop")
    for name in names:
        table.add_column(Text(name), justify="right", overflow="fold")
    table.add_column("host" if any(info.host for info in timings.info.values()) else "", overflow="fold")
    for row in rows:
        rank = timings.ranks[row]
        host = Text(one_line(timings.info[rank].host) if rank in timings.info else "")
        label, style = (f"{rank} *", "bold") if rank in blamed else (str(rank), None)
        table.add_row(label, *map(milliseconds, columns[row]), host, style=style)

    title = f"Mean milliseconds per step{clock}" + (" (* = named in a finding)" if blamed else "")
    if len(columns) > _MAX_RANKS:
        title += f": the {_MAX_RANKS} named or busiest ranks, then statistics over all {len(columns)}"
        for label, share in (("min", 0.0), ("median", 0.5), ("max", 1.0)):
            table.add_row(label, *map(milliseconds, np.quantile(columns, share, axis=0)))
    return Group(Text(title), table)


def _columns(phases: tuple[str, ...], means: Floats) -> tuple[list[str], Floats]:
    """Return the column names and values: the whole step, the longest phases, and the sum of the rest."""
    longest = means.max(axis=0)
    used = [index for index in np.argsort(-longest) if longest[index] > 0]
    shown, rest = sorted(used[:_MAX_PHASES]), used[_MAX_PHASES:]
    columns = [("whole step" if "step" in phases else "step", means.sum(axis=1))]
    columns += [(one_line(phases[index]), means[:, index]) for index in shown]
    if rest:
        columns.append((f"{len(rest)} more", means[:, rest].sum(axis=1)))
    return [name for name, _ in columns], np.column_stack([values for _, values in columns])
