"""Says in which phase slow ranks lose their time, and what that costs."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from distlog.diagnosis.stats import lower_median, quantile
from distlog.diagnosis.suspects import LONGEST_WINDOW, Suspect
from distlog.diagnosis.work import Work
from distlog.record.entries import Finding
from distlog.record.text import duration, name_ranks
from distlog.record.timings import Floats, Timings

# Faults that began within this many steps of each other are taken to have one cause.
TOGETHER = 32

_ADVICE = {
    "data": "Look at its DataLoader: the workers, the storage that it reads, and its share of the data.",
    "forward": "Check whether it gets larger inputs, and whether its device is shared or throttled.",
    "other": "That is code outside every timed phase: narrow it down with run.phase(...).",
}
_ADVICE["backward"] = _ADVICE["optimizer"] = _ADVICE["forward"]


class _Measured(NamedTuple):
    suspect: Suspect
    phase: str
    seconds: float  # in that phase, in one of its slow steps
    peer_seconds: float
    rate: float  # of slow steps


def explain_stragglers(work: Work, suspects: list[Suspect], others: list[Suspect]) -> Iterator[Finding]:
    """Ranks that are slow alike share a finding. `others` have been explained before."""
    groups: list[list[_Measured]] = []
    for suspect in sorted(suspects, key=lambda suspect: suspect.step):
        one = _measure(work.between(suspect.step, suspect.until)[-LONGEST_WINDOW:], suspect)
        if group := next((group for group in groups if _alike(group[0], one)), None):
            group.append(one)
        else:
            groups.append([one])
    for group in groups:
        first = group[0].suspect
        lasted = work.between(first.step, first.until)
        # With the other slow ranks mended, since two would hide each other's cost.
        ours = [one.suspect for one in group]
        before = _mended(
            lasted, lasted.own, [suspect for suspect in suspects + others if suspect not in ours]
        )
        yield _finding(lasted, group, lasted.saving(_mended(lasted, before, ours), before))


def explain_recoveries(suspects: list[Suspect]) -> Iterator[Finding]:
    while ended := [(suspect.until, suspect) for suspect in suspects if suspect.until is not None]:
        step = min(until for until, _ in ended)
        group = [suspect for until, suspect in ended if until <= step + TOGETHER]
        suspects = [suspect for suspect in suspects if suspect not in group]
        ranks, began = sorted({suspect.rank for suspect in group}), min(suspect.step for suspect in group)
        keeps = "keeps up with its" if len(ranks) == 1 else "keep up with their"
        message = f"{name_ranks(ranks)}, slow from step {began}, {keeps} peers again since step {step}."
        yield Finding("recovered", (), None, step, 0.0, message, {"from": "straggler", "ranks": ranks})


def _alike(first: _Measured, second: _Measured) -> bool:
    one, other = first.suspect, second.suspect
    same = (first.phase, one.steady, one.until is None) == (second.phase, other.steady, other.until is None)
    return same and max(other.step - one.step, abs((other.until or 0) - (one.until or 0))) <= TOGETHER


def _measure(work: Work, suspect: Suspect) -> _Measured:
    column = work.timings.ranks.index(suspect.rank)
    stage = next(stage for stage in work.stages if column < stage.stop)
    peers = slice(stage.start, stage.stop, 1 + (stage.stop - stage.start) // 256)
    slow = suspect.slow_steps(work)
    rows = slice(None) if suspect.steady else slow
    pairs = [(seconds[rows, column], lower_median(seconds[rows, peers])) for seconds in work.by_phase]
    # Among a few stalls, the steps of one burst could outvote them in a median.
    usual = quantile if suspect.steady else lambda extra: np.nansum(np.minimum(extra, 4 * suspect.seconds))
    phase = int(np.argmax([usual(ours - theirs) for ours, theirs in pairs]))
    rate = slow.sum() / max(np.count_nonzero(~np.isnan(work.own[:, column])), 1)
    ours, theirs = map(quantile, pairs[phase])
    return _Measured(suspect, work.timings.phases[phase], ours, theirs, float(rate))


def _mended(work: Work, own: Floats, suspects: list[Suspect]) -> Floats:
    """Own work without the faults. The chance delays that any rank has stay in."""
    own, steps = own.copy(), np.array(work.timings.steps)
    for suspect in suspects:
        column = work.timings.ranks.index(suspect.rank)
        rows = (steps >= suspect.step) & (steps < (np.inf if suspect.until is None else suspect.until))
        if not suspect.steady:
            rows &= suspect.slow_steps(work)
        extra = work.extra[rows, column]
        usual = quantile(extra)
        # A small fault is about as large as the noise on it, so its usual size is the better guess.
        small = usual < 0.25 * quantile(work.healthy)
        own[rows, column] -= usual if small else np.clip(extra, 0, 1.5 * quantile(extra, 0.75))
    return own


def _finding(work: Work, group: list[_Measured], cost: float) -> Finding:
    ranks, phase = sorted({one.suspect.rank for one in group}), group[0].phase
    ours, theirs, rate = np.mean(
        [(one.seconds, one.peer_seconds, one.rate) for one in group], axis=0
    ).tolist()
    who, hosts, whole = _who(work.timings, ranks)
    spends, its = ("spends", "its") if len(ranks) == 1 or whole else ("spend", "their")
    what = f"{who} {spends} {duration(ours)} in {phase} against {duration(theirs)} on {its} peers"
    advice = _ADVICE.get(phase, "Look at the code in that phase.")
    if whole:
        advice = "All of its ranks are slow: check its cooling, its storage and what else runs on it."
    evidence = {"seconds": ours, "peer_seconds": theirs, "hosts": hosts, "whole_host": whole}
    if not group[0].suspect.steady:
        what += f" in {rate:.0%} of {its} steps"
        evidence |= {"seconds": theirs + rate * (ours - theirs), "stall_seconds": ours - theirs, "rate": rate}
    if cost < 0.02 and not work.later:
        advice += " For now, delays on other ranks hide most of its cost."
    return replace(work.finding("straggler", phase, cost, what, advice, **evidence), ranks=tuple(ranks))


def _who(timings: Timings, ranks: list[int]) -> tuple[str, list[str], bool]:
    hosts = sorted({timings.info[rank].host for rank in ranks if rank in timings.info} - {""})
    residents = sorted(rank for rank, info in timings.info.items() if info.host in hosts)
    if len(hosts) == 1 < len(ranks) and residents == ranks:
        return f"host {hosts[0]} ({name_ranks(ranks)})", hosts, True
    return name_ranks(ranks) + (f" ({', '.join(hosts)})" if 0 < len(hosts) <= 4 else ""), hosts, False
