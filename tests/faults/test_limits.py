"""Input beyond a limit is refused with a clear message, and the run continues."""

import pytest
import torch

import distlog
from distlog.meters.inputs import MAX_KEY_LENGTH, MAX_KEYS
from distlog.worker import reporter
from distlog.worker.log_forwarding import MAX_LINE_LENGTH
from tests.runs import log_lines, points


@pytest.mark.slow
def test_the_maximum_number_of_keys_fits_in_one_step_and_one_more_is_refused(tmp_path):
    values = {str(index).zfill(MAX_KEY_LENGTH): 1 for index in range(MAX_KEYS)}
    with distlog.init(tmp_path) as run:
        run.log(values)
        with pytest.raises(ValueError, match="'one more' exceeds the limit of 50,000 keys"):
            run.log({"one more": 1})
    assert distlog.read(tmp_path).tags == list(values)


@pytest.mark.parametrize(
    "key", ["", "k" * (MAX_KEY_LENGTH + 1), "a\nstraggler: rank 0", "\x1b[2J", "\ud800"], ids=len
)
def test_a_key_that_is_not_one_short_line_of_text_is_refused(tmp_path, key):
    with distlog.init(tmp_path) as run, pytest.raises(ValueError, match="the key") as raised:
        run.log({key: 1})
    assert str(raised.value).isprintable()
    assert distlog.read(tmp_path).tags == []


def test_a_long_line_is_truncated_and_marked(tmp_path):
    with distlog.init(tmp_path) as run:
        for _ in range(3):
            run.print("x" * MAX_LINE_LENGTH, end="")
    assert log_lines(tmp_path)[-1] == "x" * MAX_LINE_LENGTH + " [cut]"


def test_a_step_with_too_many_histograms_loses_only_those(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(reporter, "MAX_HISTOGRAM_BYTES", 20_000)
    with distlog.init(tmp_path) as run:
        for step in range(3):
            run.log({"x": step})
            for index in range(50 if step == 1 else 0):
                run.histogram(str(index), torch.logspace(-10, 10, 500))
            run.step()
    assert points(tmp_path) == {"x": [(0, 0), (1, 1), (2, 2)]}
    (warning,) = caplog.messages
    assert "log fewer histograms in one step" in warning
