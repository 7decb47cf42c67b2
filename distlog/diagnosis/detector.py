"""Runs the detectors over a sliding window of steps, both for a running job and for a stored run."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from distlog.diagnosis import straggler
from distlog.diagnosis.communication import CommunicationDetector
from distlog.diagnosis.gpu_limits import find_copy_bound, find_host_bound
from distlog.diagnosis.imbalance import find_heavy_stage, find_imbalance, find_phase_gap
from distlog.diagnosis.memory import MemoryDetector
from distlog.diagnosis.own_past import OwnPast
from distlog.diagnosis.own_work import NOT_ENDED, Detection, Views, Work, build_views
from distlog.diagnosis.rotating_stalls import find_rotating
from distlog.diagnosis.slowdown import SlowdownDetector, find_input_bound
from distlog.diagnosis.stalls import StallDetector
from distlog.diagnosis.stats import lower_median, mean, slowest
from distlog.diagnosis.straggler import LARGE_DELAY_SEVERITY, LONGEST_WINDOW, SAME_CAUSE_STEPS, Straggler
from distlog.diagnosis.two_clocks import ClockMerger
from distlog.schema.entries import Finding, Sample
from distlog.schema.timings import Timings, concatenate_timings, without_startup

# This is longer than any detector's own window, so that a fault's onset is still in view when it is detected.
WINDOW_STEPS = LONGEST_WINDOW * 5 // 4
_STRIDE = 8  # steps by which the window moves
_REPORT_AGAIN_FACTOR = 2.5  # a job-wide fault is reported again when it has grown by this factor
# From this many ranks on, the window is float32. That halves its memory, and seven digits are enough.
_SINGLE_PRECISION_RANKS = 2048


def diagnose(timings: Timings, samples: Iterable[Sample] = ()) -> list[Finding]:
    """Return the findings in a stored run, ordered by step.

    The run is replayed through the detectors of a running job, but costs are computed over all its steps.
    """
    stalls = StallDetector()
    stalls.add(without_startup(timings))
    timings, findings = OwnPast().add(without_startup(ClockMerger().merge(timings))), []
    if not np.isnan(timings.seconds).all():
        views, detector = build_views(timings), Detector()
        steps = len(views.measured)
        # The window moves in larger strides over a long or a wide run, so that this takes only seconds.
        stride = min(max(_STRIDE, steps // 2000, len(timings.ranks) // 256), LONGEST_WINDOW)
        for end in [*range(stride, steps, stride), steps]:
            detector.update(views.rows(slice(max(end - WINDOW_STEPS, 0), end)))
        findings = stalls.merge(detector.take_findings(views), final=True)
    memory = MemoryDetector()
    findings += [finding for sample in samples for finding in memory.add(sample)]
    return sorted([*findings, *memory.flush()], key=lambda finding: finding.step)


def slowdown_ratio(timings: Timings) -> float:
    """Return the job's actual time divided by the time it would take if all ranks had equal work."""
    timings = without_startup(ClockMerger().merge(timings))
    if np.isnan(timings.seconds).all():
        return 1.0
    views = build_views(timings)
    work = views.pick(certain=views.hidden_waits)
    # The slowest rank's wait is communication, which would remain if the work were even.
    wall = np.fmax(lower_median(work.timings.wall), slowest(work.own))
    return float(wall.sum() / (wall - slowest(work.own) + mean(work.own)).sum())


class SlidingWindowDiagnosis:
    """Diagnoses a running job, keeping only the timings of its last `WINDOW_STEPS` steps."""

    def __init__(self) -> None:
        self._detector, self._stalls = Detector(), StallDetector()
        self._clocks, self._past = ClockMerger(), OwnPast()
        self._window: list[Timings] = []  # empty, or one item whose clocks have been merged
        self._new_batches: list[Timings] = []

    def add(self, timings: Timings) -> None:
        if timings.steps:
            is_wide = len(timings.ranks) >= _SINGLE_PRECISION_RANKS
            self._new_batches.append(_in_single_precision(timings) if is_wide else timings)
        if sum(len(batch.steps) for batch in self._new_batches) >= WINDOW_STEPS:
            self._advance_window()

    @property
    def recent_timings(self) -> Timings:
        self._advance_window()
        return self._window[0]

    def new_findings(self) -> list[Finding]:
        """Run the detectors on the window, and return the findings that are new since the last call."""
        views = build_views(self.recent_timings)
        self._detector.look_back(views)
        self._detector.update(views)
        return self._stalls.merge(self._detector.take_findings(views), final=False)

    def deferred_findings(self) -> list[Finding]:
        """At the end of the run, return the stalls that more steps might have shown to be another fault."""
        return self._stalls.merge([], final=True)

    def _advance_window(self) -> None:
        if self._new_batches:
            new, self._new_batches = concatenate_timings(self._new_batches), []
            self._stalls.add(new)
            new = self._past.add(self._clocks.merge(new))
            # Slicing after the join would keep the dropped steps in memory.
            new, room = new[-WINDOW_STEPS:], WINDOW_STEPS - len(new.steps)
            kept = [old[max(len(old.steps) - room, 0) :] for old in self._window]
            self._window = [concatenate_timings([*kept, new])]


def _in_single_precision(timings: Timings) -> Timings:
    """Convert the times, but not the gauges, some of which are checksums."""
    arrays: dict[str, Any] = {"seconds": timings.seconds, "host_seconds": timings.host_seconds}
    return replace(
        timings, **{name: one.astype(np.float32) for name, one in arrays.items() if one is not None}
    )


@dataclass
class _OpenFault:
    """A job-wide fault that was detected, and is remembered so that it is not reported again."""

    detection: Detection
    last_seen: int  # the last step at which it was detected
    steps_unseen: int = 0
    until: int = NOT_ENDED  # the step at which it ended


class Detector:
    """Tracks faults across windows, so that each fault is reported once, and again only if it gets worse."""

    def __init__(self) -> None:
        self._stragglers: dict[int, Straggler] = {}  # by rank
        self._recovery_steps: dict[int, int] = {}  # by rank
        self._faults: dict[str, _OpenFault] = {}  # by the name of their detector
        self._slowdown = SlowdownDetector()
        self._communication = CommunicationDetector()
        self._last_step = -1
        # What `take_findings` has yet to report.
        self._new_stragglers: list[Straggler] = []
        self._new_recoveries: list[Straggler] = []
        self._new_issues: list[_OpenFault] = []

    def update(self, views: Views) -> None:
        if views.measured.timings.steps:
            self._update_stragglers(views)
            self._update_issues(views)

    def look_back(self, views: Views) -> None:
        """Look for stragglers in the windows that ended since the last update, as a fault may be over by now.

        Only a large delay can begin, be found and end within so few steps, so this costs little without one.
        """
        first_new = bisect_right(views.measured.timings.steps, self._last_step)
        ends = range(first_new + _STRIDE, len(views.measured), _STRIDE)
        rows = slice(first_new, first_new + _STRIDE * len(ends))
        severity = np.maximum(views.measured.severity[rows], views.certain.severity[rows])
        is_large = (severity >= LARGE_DELAY_SEVERITY).reshape(len(ends), _STRIDE, severity.shape[1])
        for end, most in zip(ends, is_large.sum(axis=1, dtype=np.uint8).max(axis=1).tolist(), strict=True):
            if most >= _STRIDE - 1 or self._stragglers:
                self._update_stragglers(views.rows(slice(end)))

    def take_findings(self, views: Views) -> list[Finding]:
        """Return findings for what was detected since the last call, with costs computed over `views`."""
        stragglers, recoveries, issues = self._new_stragglers, self._new_recoveries, self._new_issues
        self._new_stragglers, self._new_recoveries, self._new_issues = [], [], []
        findings = []
        slow_ranks = {*self._stragglers, *self._recovery_steps}
        for fault in issues:
            work = views.pick(fault.detection.certain).between(fault.detection.step, fault.until)
            work = replace(work, slow_ranks=slow_ranks)
            findings.append(fault.detection.describe(work))
        for work in (views.measured, views.certain):
            findings += straggler.describe_stragglers(work, stragglers, self._stragglers_in(views))
        findings += straggler.describe_recoveries(recoveries)
        return sorted(findings, key=lambda finding: (finding.step, finding.kind, finding.ranks))

    def _run_job_wide_detectors(self, views: Views) -> Iterator[tuple[str, Detection | None]]:
        """Yield the name and the result of every job-wide detector. A new detector is listed here.

        Each result is in `self._issues` before the next detector runs, so a later detector can defer to it.
        """
        work = views.pick(certain=views.hidden_waits)
        slow_ranks = {known.rank for known in self._stragglers_in(views)}
        rotating = None if views.hidden_waits else find_rotating(views.measured, slow_ranks)
        yield "rotating", rotating or find_rotating(views.certain, slow_ranks)
        yield "imbalance", find_imbalance(work)
        yield "input_bound", find_input_bound(work, slow_ranks, rotating="rotating" in self._faults)
        yield "host_bound", find_host_bound(work)
        yield "copy_bound", find_copy_bound(work)
        if not views.hidden_waits:
            yield "stage", find_heavy_stage(views.measured)
        elif not self._stragglers and "rotating" not in self._faults:
            yield "phase_gap", find_phase_gap(views.measured)
        yield "communication", (communication := self._communication.find(views.measured))
        slowdown = self._slowdown.find(views.measured)
        if slowdown and communication and communication.size >= slowdown.size / 2:
            return  # a gradual change has no clear onset by which to match the two
        if slowdown and not self._other_fault_began_near(slowdown.step):
            yield "slowdown", slowdown

    def _update_issues(self, views: Views) -> None:
        steps = views.measured.timings.steps
        new_steps, self._last_step = sum(step > self._last_step for step in steps), steps[-1]
        for fault in self._faults.values():  # an issue counts as ended unless it is detected again below
            fault.steps_unseen += new_steps
            fault.until = fault.last_seen + 1
        for name, detection in self._run_job_wide_detectors(views):
            known = self._faults.get(name)
            if detection and known and detection.size <= _REPORT_AGAIN_FACTOR * known.detection.size:
                known.last_seen, known.steps_unseen, known.until = steps[-1], 0, NOT_ENDED
            elif detection:
                if known:
                    detection = detection._replace(step=max(detection.step, known.detection.step + 1))
                self._faults[name] = _OpenFault(detection, steps[-1])
                self._new_issues.append(self._faults[name])
        # Forget an issue only after a long absence, so that a borderline one is not reported repeatedly.
        for name in [name for name, fault in self._faults.items() if fault.steps_unseen > WINDOW_STEPS]:
            del self._faults[name]

    def _other_fault_began_near(self, step: int) -> bool:
        onsets = [fault.detection.step for name, fault in self._faults.items() if name != "slowdown"]
        # Where waiting is hidden, a straggler makes all ranks look slow.
        onsets += [known.step for known in self._stragglers.values() if known.certain]
        return any(abs(step - onset) <= SAME_CAUSE_STEPS for onset in onsets)

    def _update_stragglers(self, views: Views) -> None:
        for known in self._stragglers_in(views):
            work = views.pick(known.certain)
            if (step := straggler.find_recovery(work, known)) is not None:
                known.until = self._recovery_steps[known.rank] = max(step, known.step + 1)
                self._new_recoveries.append(self._stragglers.pop(known.rank))
            elif changed := straggler.find_worsening(work, known) or straggler.find_new_phase(work, known):
                known.until, self._stragglers[known.rank] = changed.step, changed
                self._new_stragglers.append(changed)
        # An untimed collective, such as the script's own all_reduce, makes all ranks look alike in the
        # measured view, so the certain view is searched in every job.
        for work in [views.certain] if views.hidden_waits else [views.measured, views.certain]:
            for new in straggler.find_stragglers(self._without_ended_faults(work), set(self._stragglers)):
                if new.certain and not views.hidden_waits and _shows_in_measured_view(views, new):
                    new.certain = False
                self._stragglers[new.rank] = new
                self._new_stragglers.append(new)

    def _stragglers_in(self, views: Views) -> list[Straggler]:
        return [known for known in self._stragglers.values() if known.rank in views.measured.timings.ranks]

    def _without_ended_faults(self, work: Work) -> Work:
        """Zero a rank's extra time from before its recovery, so that the old fault is not found again."""
        steps, ranks = work.timings.steps, work.timings.ranks
        ended = {rank: end for rank, end in self._recovery_steps.items() if end > steps[0] and rank in ranks}
        if ended:
            work = replace(work, extra=work.extra.copy(), severity=work.severity.copy())
        for rank, end in ended.items():
            cells = slice(bisect_left(steps, end)), work.column(rank)
            work.extra[cells] = work.severity[cells] = 0
        return work


def _shows_in_measured_view(views: Views, found: Straggler) -> bool:
    """Return whether a straggler that was found in the certain view also shows in the measured view.

    The measured view must have over half of the straggler's extra time in most of its slow steps.
    """
    work = views.certain.between(found.step)
    extra = views.measured.extra[-len(work) :, work.column(found.rank)]
    return bool(np.mean(extra[found.slow_steps(work)] > found.seconds / 2) > 0.5)
