"""Finds stragglers, the ranks that are slower than their peers more often than chance explains."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import numpy as np
from msgspec import structs

from distlog.diagnosis.own_work import MIN_STALL_SECONDS, NOT_ENDED, Work
from distlog.diagnosis.stats import (
    Mask,
    level_onset,
    quantile,
    rate_onset,
    significance,
)
from distlog.diagnosis.wording import SIDE_SENTENCES, in_phase, phase_advice
from distlog.schema.entries import Finding
from distlog.schema.findings import RecoveryEvidence, Side, StragglerEvidence
from distlog.schema.rows import Floats
from distlog.schema.timings import Timings
from distlog.utils.gil import sharing_gil
from distlog.utils.text import duration, format_ranks


class _Rule(NamedTuple):
    """A test that makes a rank a straggler if enough of its latest steps are slow.

    A steady rule needs `(slow - expected) / (steps - expected) >= share`, where `expected` is the number of
    slow steps of an average peer. If peers are slow in 16 of 64 steps, a share of 0.75 needs 16 + 0.75 * 48
    = 52 slow steps. The other rules need `share * steps` separate stalls, however long each one lasts.
    """

    steps: int
    share: float
    severities: range  # the thresholds to try: a step is slow if its `Work.severity` reaches the threshold
    steady: bool = True
    min_seconds: float = 0.5  # of extra time in all the steps; less can come from the OS scheduler
    min_significance: float = 12.0  # p = 6e-6, before the correction for the number of ranks
    skip_if_bursty: bool = False
    must_last: bool = False  # the window is too short to rule out a burst, unless its steps are long


_RULES = (
    _Rule(16, 0.88, range(5, 6), min_seconds=0.25, min_significance=-math.inf),
    _Rule(64, 0.75, range(1, 6), skip_if_bursty=True),
    _Rule(128, 0.6, range(1, 6)),
    _Rule(256, 0.5, range(1, 6)),
    *(_Rule(steps, 12 / steps, range(4, 7), steady=False) for steps in (64, 128, 192, 256)),
    *(_Rule(steps, 0.88, range(2, 6), must_last=True) for steps in (4, 8, 16, 32)),
)
SHORTEST_WINDOW, LONGEST_WINDOW = _RULES[0].steps, max(rule.steps for rule in _RULES)
LARGE_DELAY_SEVERITY = _RULES[0].severities.start
# For a rank that is compared with its own past: how often it is assumed to be slow by chance, and the least
# `share` of a rule that applies. Other stages cannot show which of its stalls are normal.
_CHANCE_RATE, _MIN_SHARE_OVER_PAST = 0.2, 0.75
SAME_CAUSE_STEPS = 32  # faults that begin within this many steps of each other are assumed to share a cause
_MIN_COST = 0.02
# On GPUs, the last rank's random delays all count, while its peers' leads hide theirs.
_MIN_HOST_COST = 0.07


@dataclass
class Straggler:
    """A rank that passed one of the rules, with the figures that are needed to see when it recovers."""

    rank: int
    step: int  # when it became slow
    steady: bool  # slow in most steps, as opposed to stalling now and then
    severity: int  # a step of this rank counts as slow at this `Work.severity` or above
    rate: float  # the share of its steps that are slow
    peer_rate: float
    recovery_window: int  # how many steps it takes to tell these two rates apart
    seconds: float  # its extra time in a slow step
    certain: bool  # which of the `Views` shows it
    until: int = NOT_ENDED  # the step at which it recovered, or was reported again as worse

    def slow_steps(self, work: Work) -> Mask:
        return work.severity[:, work.column(self.rank)] >= self.severity


def find_stragglers(work: Work, known_ranks: set[int]) -> list[Straggler]:
    found: dict[int, Straggler] = {}
    recent = work[-LONGEST_WINDOW:]
    eligible = np.array([rank not in known_ranks for rank in sharing_gil(work.timings.ranks)])
    if not (rules := _possible_rules(recent, eligible)):
        return []
    finished = ~np.isnan(recent.extra)
    # A stall starts in a step that has enough extra time, and whose severity is at least 2 above the previous
    # step's, which means over twice the extra time.
    stall_starts = recent.severity * (recent.extra > MIN_STALL_SECONDS)
    stall_starts[1:] *= recent.severity[1:] > recent.severity[:-1] + 1
    for rule in rules:
        severity = recent.severity if rule.steady else stall_starts
        slow = severity[-rule.steps :] >= np.array(rule.severities, np.uint8)[:, None, None]
        for straggler in _apply_rule(rule, work, slow, finished[-rule.steps :], eligible):
            found.setdefault(straggler.rank, straggler)
    return list(found.values())


def _possible_rules(work: Work, eligible: Mask) -> list[_Rule]:
    """Return the rules for which some rank has enough slow steps.

    In a healthy job that is seldom any, and counting is much cheaper than applying a rule.
    """

    @cache
    def most_slow_steps(severity: int, steps: int = LONGEST_WINDOW) -> int:
        return int(((work.severity[-steps:] >= severity).sum(axis=0, dtype=np.uint16) * eligible).max())

    @cache
    def most_unfinished_steps() -> int:
        return int(np.isnan(work.extra).sum(axis=0, dtype=np.uint16).max())

    def has_enough(rule: _Rule) -> bool:
        """The first test is enough in a quiet job, and many rules share its count."""
        if most_slow_steps(severity := rule.severities.start) < rule.share * rule.steps / 2:
            return False
        return most_slow_steps(severity, rule.steps) >= rule.share * (rule.steps - most_unfinished_steps())

    return [
        rule
        for rule in _RULES
        if has_enough(rule) and (work.lasts(rule.steps) if rule.must_last else rule.steps <= len(work))
    ]


def find_recovery(work: Work, straggler: Straggler) -> int | None:
    """Return the step at which a straggler recovered, or None if it has not.

    Its recent rate of slow steps must be at most `(3 * peer_rate + rate) / 4`. For example, a rank that was
    always slow, among peers that are slow in 20% of their steps, has recovered when it is down to 40%.
    """
    extra = work.extra[:, work.column(straggler.rank)]
    # A fault whose size is right at a severity threshold has not ended just because it dips below that.
    slow = straggler.slow_steps(work) | (extra > 0.75 * straggler.seconds)
    rows = np.flatnonzero(~np.isnan(extra) & (np.array(work.timings.steps) >= straggler.step))
    recent = slow[rows[-straggler.recovery_window :]]
    max_rate = (3 * straggler.peer_rate + straggler.rate) / 4
    if len(recent) < straggler.recovery_window or recent.mean() > max_rate:
        return None
    return work.timings.steps[int(rows[rate_onset(slow[rows], straggler.rate, straggler.peer_rate)])]


def find_worsening(work: Work, straggler: Straggler) -> Straggler | None:
    """Return an updated straggler if its extra time has more than doubled in 80% of the last 64 steps."""
    extra = work.extra[:, work.column(straggler.rank)]
    if quantile(extra[-64:], 0.2) <= 2 * straggler.seconds:
        return None
    seconds = quantile(extra[-64:])
    step = work.timings.steps[level_onset(extra - straggler.seconds, seconds - straggler.seconds)]
    return replace(straggler, step=step, seconds=seconds, steady=True)


def find_new_phase(work: Work, straggler: Straggler) -> Straggler | None:
    """Return an updated straggler if one fault has ended and another has begun, in a different phase."""
    work, column = work.between(straggler.step), work.column(straggler.rank)
    first, last = slice(SHORTEST_WINDOW), slice(-SHORTEST_WINDOW, None)
    if len(work) < 2 * SHORTEST_WINDOW or not straggler.slow_steps(work)[last].all():
        return None
    stage = work.stage_of(column)
    extras = [seconds[:, column] - work.typical(name, stage) for name, seconds in work.by_phase.items()]
    old, new = (max(extras, key=lambda extra: quantile(extra[rows])) for rows in (first, last))
    if old is new or max(quantile(old[last], 0.9), quantile(new[first], 0.9)) > straggler.seconds / 4:
        return None
    step = work.timings.steps[max(level_onset(new, quantile(new[last])), 1)]
    return replace(straggler, step=step, seconds=quantile(work.extra[last, column]), steady=True)


def _apply_rule(rule: _Rule, work: Work, slow: Mask, finished: Mask, eligible: Mask) -> Iterator[Straggler]:
    """Yield the eligible ranks that pass a rule. The axes of `slow` are severity, step and rank."""
    quarters, quarter_steps = _count_by_quarter(slow), _count_by_quarter(finished[None])[0]
    counts = quarters.sum(axis=1, dtype=float)
    frequent = (counts >= rule.share * np.maximum(quarter_steps.sum(axis=0), rule.steps / 2)) & eligible
    if rule.skip_if_bursty and frequent.any() and _has_long_bursts(work):
        return
    min_score = rule.min_significance + math.log(len(work.timings.ranks))
    for stage in work.stages:
        if not frequent[:, stage].any():
            continue
        if stage.stop - stage.start > 1:
            peer_counts, scores = _compare_with_peers(counts[:, stage])
        elif work.uses_past(stage) and rule.share >= _MIN_SHARE_OVER_PAST:
            peer_counts = np.zeros_like(counts[:, stage])
            scores = significance(counts[:, stage], rule.steps - counts[:, stage], _CHANCE_RATE)
        else:
            continue
        peer_rates = peer_counts / rule.steps
        passed = frequent[:, stage] & (scores >= min_score)
        passed &= _persists(rule, quarters[:, :, stage], quarter_steps[:, stage], peer_rates)
        for index in np.flatnonzero(passed.any(axis=0)):
            best = max(np.flatnonzero(passed[:, index]), key=lambda row: (scores[row, index], row))
            for column in _expand_to_host(work, stage, stage.start + int(index), counts[best] * eligible):
                yield from _confirm(work, rule, column, rule.severities[best], peer_rates[best, index])


def _count_by_quarter(mask: Mask) -> np.ndarray:
    quarters = mask.view(np.uint8).reshape(len(mask), 4, -1, mask.shape[2])
    return np.asarray(quarters.sum(axis=2, dtype=np.uint8))


def _has_long_bursts(work: Work) -> bool:
    """Return whether any rank was slow for 24 steps and then recovered.

    In such a job, a rank that is slow now may only be in a longer burst.
    """
    slow = work.severity[len(work) % 8 :] >= 2
    blocks = slow.reshape(-1, 8, slow.shape[1]).sum(axis=1) >= 7
    bursts = blocks[:-2] & blocks[1:-1] & blocks[2:]
    return bool((bursts.any(axis=0) & (slow[-16:].sum(axis=0) <= 2)).any())


def _compare_with_peers(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each rank, return its peers' mean count of slow steps, and how significantly it exceeds that."""
    ranks = counts.shape[1]
    median = np.sort(counts, axis=1)[:, (ranks - 1) // 2, None]
    # Without the cap, several slow ranks would raise the mean enough to hide each other.
    peers = np.minimum((counts.sum(axis=1, keepdims=True) - counts) / (ranks - 1), 1.5 * median + 2)
    return peers, significance(counts, peers * (ranks - 1), 1 / ranks)


def _persists(rule: _Rule, quarters: np.ndarray, quarter_steps: np.ndarray, peer_rates: np.ndarray) -> Mask:
    """Return which ranks are slow in every quarter of the window, which rules out a single burst."""
    if not rule.steady:
        return np.asarray(quarters.all(axis=1))
    # The whole window must meet the formula in `_Rule`, and each quarter must meet it with `0.75 * share`.
    expected = peer_rates[:, None] * quarter_steps
    excess, possible = quarters - expected, quarter_steps - expected
    in_every_quarter = (excess >= 0.75 * rule.share * possible).all(axis=1)
    return np.asarray(in_every_quarter & (excess.sum(axis=1) >= rule.share * possible.sum(axis=1)))


def _expand_to_host(work: Work, stage: slice, column: int, counts: np.ndarray) -> list[int]:
    """Return the columns to blame: the slow rank's whole host if all its ranks are nearly as slow.

    Otherwise, return only the slow rank's `column`.
    """
    ranks, info = work.timings.ranks, work.timings.info
    peers = sharing_gil(range(stage.start, stage.stop))
    hosts = {peer: info[ranks[peer]].host for peer in peers if ranks[peer] in info}
    same_host = [peer for peer, host in sharing_gil(hosts.items()) if host == hosts.get(column)]
    all_slow = 0 < len(same_host) < len(hosts) and counts[same_host].min() >= 0.7 * counts[column]
    return same_host if all_slow else [column]


def _confirm(work: Work, rule: _Rule, column: int, severity: int, peer_rate: float) -> Iterator[Straggler]:
    """Find the onset and the size of a rank's fault, and yield a straggler if the fault costs enough."""
    rows = np.flatnonzero(~np.isnan(work.extra[:, column]))
    slow = work.severity[rows, column] >= severity
    if rule.steady:
        start = level_onset(work.extra[rows, column], quantile(work.extra[rows[-rule.steps :], column]))
        # With two ranks, the peer of a slow rank never counts as slow, which understates the normal rate.
        peer_rate = max(peer_rate, _CHANCE_RATE)
    else:
        start = rate_onset(slow, peer_rate, slow[-rule.steps :].mean())
    rate, rows = float(slow[start:].mean()), rows[start:]
    seconds = quantile(work.extra[rows[slow[start:]], column])
    # Assume that no other rank is ever late: in a large job, random delays elsewhere would hide the cost.
    typical = work.normalized - work.extra
    with_fault = np.where(np.arange(typical.shape[1]) == column, work.normalized, typical)
    lost = (work.step_seconds(with_fault) - work.step_seconds(typical))[rows]
    by_host = (
        work.timings.gauges["host_extra"][rows, column].sum() if "host_extra" in work.timings.gauges else 0
    )
    min_cost = _MIN_HOST_COST if rule.steady and by_host > np.nansum(lost) / 2 else _MIN_COST
    costly = np.clip(lost, 0, 2 * seconds).sum() >= min_cost * work.healthy[rows].sum()
    if costly and seconds * slow[-rule.steps :].sum() >= rule.min_seconds:
        window = max(rule.steps, 32) if rule.steady else LONGEST_WINDOW
        rank, step = work.timings.ranks[column], work.timings.steps[rows[0]]
        yield Straggler(rank, step, rule.steady, severity, rate, peer_rate, window, seconds, work.certain)


class _SlowPhase(NamedTuple):
    """The phase in which a straggler loses most time, with its figures for the finding."""

    straggler: Straggler
    name: str
    seconds: float  # in this phase, in a slow step
    peer_seconds: float
    rate: float  # the share of steps that are slow
    uses_past: bool  # whether `peer_seconds` is the rank's own earlier time


def describe_stragglers(work: Work, new: list[Straggler], current: list[Straggler]) -> Iterator[Finding]:
    """Yield findings for the `new` stragglers that were found in the same one of the `Views` as `work`.

    Similar stragglers share a finding.
    """
    new = [straggler for straggler in new if straggler.certain == work.certain]
    older = [straggler for straggler in current if straggler.certain == work.certain and straggler not in new]
    groups: list[list[_SlowPhase]] = []
    for straggler in sorted(new, key=lambda straggler: straggler.step):
        phase = _find_slow_phase(work.between(straggler.step, straggler.until)[-LONGEST_WINDOW:], straggler)
        if group := next((group for group in groups if _are_similar(group[0], phase)), None):
            group.append(phase)
        else:
            groups.append([phase])
    for group in groups:
        members = [phase.straggler for phase in group]
        period = work.between(members[0].step, members[0].until)
        # The other stragglers' faults are removed first, because two faults would hide each other's cost.
        before = _without_faults(period, period.own, [other for other in new + older if other not in members])
        after = _without_faults(period, before, members)
        yield _build_finding(
            period, group, period.cost(period.step_seconds(before) - period.step_seconds(after))
        )


def describe_recoveries(stragglers: list[Straggler]) -> Iterator[Finding]:
    """Yield one finding for each group of stragglers that recovered at about the same step."""
    while stragglers:
        step = min(straggler.until for straggler in stragglers)
        group = [straggler for straggler in stragglers if straggler.until <= step + SAME_CAUSE_STEPS]
        stragglers = [straggler for straggler in stragglers if straggler not in group]
        ranks, began = sorted({member.rank for member in group}), min(member.step for member in group)
        who = format_ranks(ranks)
        message = f"{who} returned to normal speed at step {step}, after slowing down at step {began}."
        evidence: RecoveryEvidence = {"from": "straggler", "ranks": ranks}
        yield Finding("recovered", (), None, step, 0.0, message, evidence)


def _find_slow_phase(work: Work, straggler: Straggler) -> _SlowPhase:
    column = work.column(straggler.rank)
    stage = work.stage_of(column)
    slow = straggler.slow_steps(work)
    rows = ~np.isnan(work.extra[:, column]) if straggler.steady else slow
    own = [seconds[rows, column] for seconds in work.by_phase.values()]
    peers = [work.typical(phase, stage)[rows] for phase in work.by_phase]
    if straggler.steady:
        losses = [quantile(extra) for extra in np.subtract(own, peers)]
    else:  # a clipped sum, because the steps of one burst could outnumber a few stalls in a median
        losses = [np.nansum(np.minimum(extra, 4 * straggler.seconds)) for extra in np.subtract(own, peers)]
    worst = int(np.argmax(losses))
    rate = float(slow.sum() / max(np.count_nonzero(~np.isnan(work.own[:, column])), 1))
    seconds = quantile(own[worst]), quantile(peers[worst])
    return _SlowPhase(straggler, work.timings.phases[worst], *seconds, rate, work.uses_past(stage))


def _are_similar(earlier: _SlowPhase, later: _SlowPhase) -> bool:
    """Return whether two ranks are slow in the same phase and the same way, over about the same steps."""
    a, b = earlier.straggler, later.straggler
    same_fault = (earlier.name, a.steady, earlier.uses_past) == (later.name, b.steady, later.uses_past)
    return same_fault and max(b.step - a.step, abs(b.until - a.until)) <= SAME_CAUSE_STEPS


def _without_faults(work: Work, own: Floats, stragglers: list[Straggler]) -> Floats:
    """Return `own` without these stragglers' extra time. The random delays that every rank has remain."""
    own, steps = own.copy(), np.array(work.timings.steps)
    for straggler in stragglers:
        column = work.column(straggler.rank)
        rows = (steps >= straggler.step) & (steps < straggler.until)
        if not straggler.steady:
            rows &= straggler.slow_steps(work)
        extra = work.extra[rows, column]
        median = quantile(extra)
        # A small fault is no larger than the noise, so its median estimates it better than each step does.
        is_small = median < 0.25 * quantile(work.healthy)
        own[rows, column] -= median if is_small else np.clip(extra, 0, 1.5 * quantile(extra, 0.75))
    return own


def _build_finding(work: Work, group: list[_SlowPhase], cost: float) -> Finding:
    ranks, phase = sorted({member.straggler.rank for member in group}), group[0].name
    figures = [(member.seconds, member.peer_seconds, member.rate) for member in group]
    seconds, peer_seconds, rate = np.mean(figures, axis=0).tolist()
    who, hosts, whole_host = _name_ranks(work.timings, ranks)
    evidence = StragglerEvidence(
        seconds=seconds, peer_seconds=peer_seconds, hosts=hosts, whole_host=whole_host
    )
    spends, its = ("spends", "its") if len(ranks) == 1 or whole_host else ("spend", "their")
    when = "in a typical step"
    if not group[0].straggler.steady:
        when, stall = f"in {rate:.0%} of {its} steps", seconds - peer_seconds
        evidence.update({"seconds": peer_seconds + rate * stall, "stall_seconds": stall, "rate": rate})
    what = f"{who} {spends} {duration(seconds)} {in_phase(phase)} {when}"
    if group[0].uses_past:
        evidence["past_seconds"] = peer_seconds
        what += f", up from {duration(peer_seconds)} earlier in the run"
    else:
        what += f", while {its} peers spend {duration(peer_seconds)}"
    advice = phase_advice(phase)
    if side := _find_slow_side(work, [member.straggler for member in group]):
        evidence["side"], advice = side, phase_advice(phase, side)
        what += f". {SIDE_SENTENCES[side]}"
    if whole_host:
        advice = "All ranks on that host are slow: check its cooling, its storage and what else runs on it."
    if work.seconds_after:  # `cost` is a share of all the time since the fault began
        share = evidence["cost_while_slow"] = min(
            cost * (1 + work.seconds_after / float(work.wall.sum())), 1.0
        )
        steps = work.timings.steps
        advice = f"It took {share:.0%} of steps {steps[0]}-{steps[-1]}, in which it occurred. {advice}"
    elif cost < _MIN_COST:
        advice += " Fixing only this will save little for now, because other ranks also have delays."
    return structs.replace(work.finding("straggler", phase, cost, what, advice, evidence), ranks=tuple(ranks))


def _find_slow_side(work: Work, stragglers: list[Straggler]) -> Side | None:
    """Return the side that accounts for most of the stragglers' extra time, and twice the other's share."""
    if "host_extra" not in work.timings.gauges:
        return None
    slow = np.zeros(work.extra.shape, bool)
    for straggler in stragglers:
        slow[:, work.column(straggler.rank)] = straggler.slow_steps(work)
    host, gpu = (work.timings.gauges[name][slow].sum() for name in ("host_extra", "gpu_extra"))
    if max(host, gpu) < max(work.extra[slow].sum() / 2, 2 * min(host, gpu)):
        return None
    return "host" if host > gpu else "gpu"


def _name_ranks(timings: Timings, ranks: list[int]) -> tuple[str, list[str], bool]:
    """Return (a phrase for these ranks, their hosts, whether they are exactly the ranks of one host)."""
    hosts = sorted({timings.info[rank].host for rank in ranks if rank in timings.info} - {""})
    ranks_on_hosts = sorted(rank for rank, info in timings.info.items() if info.host in hosts)
    if len(hosts) == 1 and len(ranks) > 1 and ranks_on_hosts == ranks:
        return f"host {hosts[0]} ({format_ranks(ranks)})", hosts, True
    return format_ranks(ranks) + (f" ({', '.join(hosts)})" if 0 < len(hosts) <= 4 else ""), hosts, False
