"""Work a second, from what the ranks count."""

from distlog.diagnosis.stats import mean
from distlog.record.entries import Step
from distlog.record.timings import Timings
from distlog.record.values import Total

_RATES = {counted: f"throughput/{counted}_per_s" for counted in ("samples", "tokens", "flops")}


def rates_of(steps: list[Step], timings: Timings, peak_flops: float | None) -> list[Step]:
    """As means that are weighted by time, so that those of several steps merge like any other value."""
    counting = [step for step in steps if not step.totals.keys().isdisjoint(_RATES)]
    if not counting or not timings.steps:
        return []
    seconds, rated = dict(zip(timings.steps, mean(timings.wall).tolist(), strict=True)), []
    for step in counting:
        if step.step in seconds:
            counts = {
                key: total for key in _RATES if (total := step.totals.get(key)) and total.reduce == "sum"
            }
            rates = {
                _RATES[key]: Total("mean", count.value, seconds[step.step], 0)
                for key, count in counts.items()
            }
            if peak_flops and "flops" in counts:
                possible = peak_flops * len(step.ranks) * seconds[step.step]
                rates["throughput/mfu"] = Total("mean", counts["flops"].value, possible, 0)
            rated.append(Step(step.step, step.wall_time, step.ranks, rates))
    return rated
