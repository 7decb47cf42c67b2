import distlog
from distlog.schema.entries import InternalWarning
from distlog.worker.warning_queue import MAX_WARNINGS_PER_TOPIC, WarningQueue
from tests.runs import stored


def test_each_text_is_passed_on_once_and_a_flood_does_not_suppress_other_topics():
    queue = WarningQueue()
    for number in [0, 0, *range(1000)]:
        queue.add(f"image {number}", "media")
    queue.add("lines", "load")
    assert queue.take() == [*(f"image {number}" for number in range(MAX_WARNINGS_PER_TOPIC)), "lines"]
    queue.add("lines", "load")
    assert not queue


def test_all_warnings_between_two_reports_reach_the_record(tmp_path):
    with distlog.init(tmp_path) as run:
        for text in "first", "second", "first":
            run._recorder().warn(text)
    assert [one.text for one in stored(tmp_path, InternalWarning)] == [
        "on rank 0, first",
        "on rank 0, second",
    ]
