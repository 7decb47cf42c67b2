"""All that one rank logs during one step."""

import math
import operator
from collections import deque

from distlog.meters import inputs
from distlog.meters.calls import HistogramCall, LogCall
from distlog.meters.histogram import histogram_from
from distlog.meters.host import HostCopy
from distlog.record.values import Histogram, Number, Total

# Adding up is left to the background thread, unless a step has so many calls that memory would grow.
_MAX_STAGED_CALLS = 256


class StepMeters:
    def __init__(self, rank: int = 0) -> None:
        self.totals: dict[str, Total] = {}
        self.histograms: dict[str, Histogram] = {}
        self.troubles: set[str] = set()
        self._rank = rank
        self._calls: deque[LogCall | HistogramCall] = deque()

    def add(self, call: LogCall | HistogramCall) -> None:
        self._calls.append(call)
        if len(self._calls) > _MAX_STAGED_CALLS:
            self.add_up()

    def arrived(self) -> bool:
        """Whether all values are on the host. From then on, any thread may take over."""
        return all(map(_arrived, tuple(self._calls)))

    def add_up(self) -> None:
        """Move the calls whose values have arrived into `totals` and `histograms`."""
        while self._calls and self._calls[0].arrived():
            call = self._calls.popleft()
            if isinstance(call, LogCall):
                self._add_values(call)
            else:
                name, new = _plain(call.name), histogram_from(call.counted.values)
                self.histograms[name] = self.histograms[name].merge(new) if name in self.histograms else new

    def _add_values(self, call: LogCall) -> None:
        n: Number = 1
        if call.reduce == "mean":
            n = call.n.values[0] * 1 if isinstance(call.n, HostCopy) else call.n
            if not 0 <= n < math.inf:
                self.troubles.add(f"values were left out: {inputs.bad_weight('invalid', call.values())}")
            # With no samples there is nothing to average, and the mean of an empty batch is NaN.
            if not 0 < n < math.inf:
                return
        totals, reduce, rank = self.totals, call.reduce, self._rank
        # Multiplying by `n`, even where it is 1, turns a bool into an int.
        adds = reduce in ("mean", "sum")
        for name, value in call.values().items():
            if (total := totals.get(name)) is None:
                totals[_plain(name)] = Total(reduce, value * n, n, rank)
            elif adds:  # as `merge` would, in a third of the time
                totals[name] = Total(reduce, total.value + value * n, total.weight + n, rank)
            else:
                totals[name] = total.merge(Total(reduce, value * n, n, rank))


_arrived = operator.methodcaller("arrived")
_plain = str.__str__  # the text of a str subclass, such as an enum member
