"""Takes the effect of uneven batches out of the times, where the user has said how much work each held."""

import numpy as np

from distlog.diagnosis.stats import mean, quantile
from distlog.record.timings import Floats

_MAX_PAIRS = 2048
# Time grows at most with the square of the tokens, as attention's does. The rest is a slower rank.
_MAX_POWER = 2


def levelled(phases: list[Floats], tokens: Floats, stages: list[slice]) -> list[Floats]:
    """The seconds in each phase if every rank had been given its stage's mean number of tokens."""
    phases = [seconds.copy() for seconds in phases]
    for stage in stages:
        given = np.where(tokens[:, stage] > 0, tokens[:, stage], np.nan)
        surplus = np.nan_to_num(given - mean(given)[:, None])
        if surplus.any():
            for seconds in phases:
                seconds[:, stage] -= _seconds_per_token(seconds[:, stage], given) * surplus
    return phases


def _seconds_per_token(seconds: Floats, tokens: Floats) -> float:
    """The median slope between neighbours in one step, which neither spikes nor a slow rank can tilt."""
    rows = slice(None, None, 1 + tokens.size // _MAX_PAIRS)
    seconds, tokens = seconds[rows], tokens[rows]
    rise, run = np.diff(seconds), np.diff(tokens)
    telling = abs(run) >= max(quantile(abs(run)), 1e-9)
    steepest = _MAX_POWER * quantile(seconds / tokens)
    return min(max(quantile(rise[telling] / run[telling]), 0), steepest)
