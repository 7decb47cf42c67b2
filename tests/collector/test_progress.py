import pytest

from distlog.collector.progress import ProgressMeter
from distlog.record.entries import Start, Step
from distlog.sinks.wording import line_for


def test_speed_and_eta_count_only_this_attempts_steps_after_its_start_up():
    meter = ProgressMeter(Start(0, "run", world_size=2, start_step=100, total_steps=200))
    meter.add(Step(100, 0, [0, 1], times={"other": [60_000_000, 60_000_000]}))
    for step in range(101, 110):
        meter.add(Step(step, 0, [0, 1], times={"data": [100_000, 500_000], "wait": [400_000, 0]}))

    (progress,) = meter.due(final=True)

    assert progress.phases == pytest.approx({"data": 0.3, "wait": 0.2})
    assert line_for(progress) == "step 110/200 | 500 ms/step | data 300 wait 200 | ETA 45 s"
    assert meter.due(final=True) == []
