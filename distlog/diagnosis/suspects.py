"""Names the few ranks that may soon be in a finding, so that only they need to sample their stacks densely.

The rules are looser and quicker forms of those for stragglers, stalls and input-bound jobs. They run at
every report, so they keep running sums instead of a window of steps.
"""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from distlog.diagnosis.own_work import MIN_EXTRA_SECONDS, MIN_PAUSE_SECONDS, MIN_STALL_SECONDS
from distlog.diagnosis.stats import quantile, slowest, subset_of_ranks
from distlog.schema.entries import RankInfo
from distlog.schema.rows import Floats
from distlog.schema.timings import Timings, pause_kind
from distlog.utils.gil import share_gil, sharing_gil

MAX_SUSPECTS = 32  # including the peers
_RANKS_PER_RULE, _PEERS = 8, 4
_USUAL_STEPS = 256  # over which a usual time is averaged
# The rules for a small delay, a large delay and intermittent stalls, in this order. A step is slow if its
# extra time exceeds both that share of a step and those seconds. The straggler rule for a large delay
# needs 0.25 s in 16 steps, so it cannot report less than 15 ms.
_SLOW_SHARES = np.array([0.025, 0.4, 0.2])
_SLOW_SECONDS = np.array([MIN_EXTRA_SECONDS, 0.015, MIN_STALL_SECONDS])
_RATE_STEPS = 64, 8, 256  # over which the rate of slow steps is averaged
_MAX_RATE_SECONDS, _MIN_RATE_STEPS = 10.0, 4  # long steps shorten the first two
# A suspect's rate is at least `base + factor * the median rank's rate`.
_BASE_RATES, _PEER_FACTORS = np.array([[0.5], [0.5], [3.5 / 256]]), np.array([[0.5], [0.5], [3]])
_KEPT_RATE = 0.8  # a suspect stays one at this share of that rate, or it would change with every report
_MIN_SHARE_OVER_PAST = 0.1  # a rank's speed drifts more over time than it differs from its peers'
# A rank stays a suspect until its pauses are down to this share of the time, which is too little for a stall.
# After that many seconds of them, sparse samples are enough.
_PAUSE_SHARE, _MAX_PAUSE_SECONDS = 0.04, 1.0
_INPUT_SHARE = 0.2


class SuspectFinder:
    """Follows a job whose steps must be given in order. `ranks` has the suspects and some of their peers."""

    def __init__(self) -> None:
        self.ranks: tuple[int, ...] = ()
        self._step_count, self._usual_step = 0, 0.0  # the usual step is without any extra time
        self._all_ranks: tuple[int, ...] = ()
        self._info: Mapping[int, RankInfo] = {}
        self._stages: list[NDArray[np.intp]] = []  # the columns of each group of peers
        self._has_hidden_waits = False
        self._reset(0)

    def add(self, timings: Timings) -> None:
        if not timings.seconds.size:
            return
        if (timings.ranks, timings.info) != (self._all_ranks, self._info):
            self._find_stages(timings)
        self._step_count += len(timings.steps)
        weight = min(len(timings.steps) / min(self._step_count, _USUAL_STEPS), 1)
        # Where waiting is hidden, the peers wait in the later phases.
        early = _sum_of(timings, {"data", "forward"})
        work = early if self._has_hidden_waits else _sum_of(timings, {*timings.phases} - {"wait"})
        extra, wall = self._extra_time(work, weight), slowest(subset_of_ranks(timings.seconds).sum(axis=2))
        if len(self._stages) == 1:  # a collective that is not timed hides waiting too, and no rank reports it
            extra = np.fmax(extra, early - _typical(early))
        if (healthy := quantile(wall - slowest(extra))) > 0:
            self._usual_step += weight * (healthy - self._usual_step) if self._usual_step else healthy

        elapsed, columns = float(wall.sum(where=wall > 0)), self._slow_ranks(extra)
        columns += self._pausing_ranks(timings, work, elapsed)
        if _waits_for_data(timings, elapsed):  # all ranks do, so any few can show why
            columns += range(min(_PEERS, len(timings.ranks)))
        columns += self._peers(columns)
        self.ranks = tuple(timings.ranks[column] for column in dict.fromkeys(columns))[:MAX_SUSPECTS]

    def _reset(self, count: int) -> None:
        """Start the arrays by rank again."""
        self._rates, self._is_slow = np.zeros((len(_RATE_STEPS), count)), np.zeros(count, bool)
        self._pause_seconds, self._usual_work = np.zeros(count), np.zeros(count)

    def _find_stages(self, timings: Timings) -> None:
        if timings.ranks != self._all_ranks:
            self._reset(len(timings.ranks))
        stages = defaultdict(list)
        for column, rank in enumerate(sharing_gil(timings.ranks)):
            stages[timings.stage(rank)].append(column)
        self._stages = [np.array(columns) for columns in stages.values()]
        self._all_ranks, self._info = timings.ranks, timings.info
        self._has_hidden_waits = timings.has_hidden_waits

    def _extra_time(self, work: Floats, weight: float) -> Floats:
        """Return the work beyond the peers', or for a rank that is alone in its stage, beyond its past."""
        share_gil(len(self._all_ranks))
        if len(self._stages) == 1:
            return work - _typical(work)
        extra = np.empty_like(work)
        for stage in self._stages:
            share_gil(len(self._all_ranks))
            own = work[:, stage]
            if len(stage) > 1:
                extra[:, stage] = own - _typical(own)
            else:
                usual = self._usual_work[stage[0]] or quantile(own)
                self._usual_work[stage] = usual + weight * (quantile(own) - usual)
                extra[:, stage] = (own - usual) * (own - usual > _MIN_SHARE_OVER_PAST * self._usual_step)
        return extra

    def _slow_ranks(self, extra: Floats) -> list[int]:
        """Update the moving averages of slow steps, and return the columns in which one is too high."""
        share_gil(len(self._all_ranks))
        most = max(_MAX_RATE_SECONDS / (self._usual_step or 1), _MIN_RATE_STEPS)
        small, large, stalls = _RATE_STEPS
        decay = np.array([[1 - 1 / steps] for steps in (min(small, most), min(large, most), stalls)])
        is_slow = extra > np.maximum(_SLOW_SHARES * self._usual_step, _SLOW_SECONDS)[:, None, None]
        powers = decay ** np.arange(len(extra), -1, -1)
        added = np.einsum("ts,tsr->tr", (1 - decay) * powers[:, 1:], is_slow)
        self._rates = self._rates * powers[:, :1] + added
        scores = self._rates / (_BASE_RATES + _PEER_FACTORS * _typical(self._rates))
        best = scores.max(axis=0)
        self._is_slow = best >= np.where(self._is_slow, _KEPT_RATE, 1)
        if not self._is_slow.any():
            return []
        # Each rule names its own ranks, so that the random stalls of a wide job cannot crowd a straggler out.
        return [column for own in scores for column in _highest(own * (self._is_slow & (own >= _KEPT_RATE)))]

    def _pausing_ranks(self, timings: Timings, work: Floats, elapsed: float) -> list[int]:
        """Return the columns that have paused lately. All ranks may pause together, so peers do not count."""
        share_gil(len(self._all_ranks))
        limit = self._usual_step + 0.8 * max(MIN_PAUSE_SECONDS, self._usual_step)
        paused = work.sum(axis=0, where=work > limit)
        for phase in filter(pause_kind, timings.phases):
            paused = np.maximum(paused, np.nansum(timings.phase(phase), axis=0))
        if not (paused.any() or self._pause_seconds.any()):
            return []
        balance = self._pause_seconds + paused - _PAUSE_SHARE * elapsed
        self._pause_seconds = np.clip(balance, 0, _MAX_PAUSE_SECONDS)
        return _highest(balance)

    def _peers(self, suspects: list[int]) -> list[int]:
        """Return the last few other columns of each suspect's stage, because rank 0 is the least typical."""
        peers: list[int] = []
        for stage in self._stages if suspects else ():
            share_gil(len(self._all_ranks))
            if not {*suspects}.isdisjoint(columns := stage.tolist()):
                peers += [column for column in columns[-MAX_SUSPECTS:] if column not in suspects][-_PEERS:]
        return peers


def _sum_of(timings: Timings, phases: set[str]) -> Floats:
    """Return the seconds in these phases, by step and rank."""
    weights = [float(phase in phases) for phase in timings.phases]
    return np.asarray(np.einsum("srp,p->sr", timings.seconds, weights))


def _typical(values: Floats) -> Floats:
    """Return each row's lower median over some of the ranks, as a column."""
    ordered = np.sort(subset_of_ranks(values), axis=1)
    return ordered[:, (ordered.shape[1] - 1) // 2, None]


def _waits_for_data(timings: Timings, elapsed: float) -> bool:
    if "data" not in timings.phases:
        return False
    return quantile(subset_of_ranks(timings.phase("data")).sum(axis=0)) > _INPUT_SHARE * elapsed


def _highest(scores: Floats) -> list[int]:
    """Return the columns of the few highest scores above 0."""
    columns = np.flatnonzero(scores > 0)
    return list(columns[np.argsort(-scores[columns], kind="stable")[:_RANKS_PER_RULE]].tolist())
