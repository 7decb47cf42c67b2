"""What the real TensorBoard server shows."""

import json
import math
import sys
import time
import urllib.parse
import urllib.request

import pytest
import torch

import distlog
from tests.processes import free_port, run_ranks, started
from tests.runs import eventually


def train(rank, folder, start_step, end, offset):
    with distlog.init(folder, config={"lr": 0.25, "model": {"name": "tiny"}}, start_step=start_step) as run:
        while run.current_step < end:
            with run.phase("data"):
                time.sleep(0.1 if rank == 1 and run.current_step == 3 else 0)
            run.log({"loss": offset + run.current_step + rank}, n=1 + 2 * rank)
            if run.current_step == 2:
                run.histogram("weights", torch.tensor([1.0, 2.0]) + rank)
                run.log({"<b>bad</b>": math.nan})
            run.step()


@pytest.fixture(scope="module", params=["true", "false"], ids=["default loader", "python loader"])
def get(request, tmp_path_factory):
    """Asks a server that shows a run of two ranks, which was resumed from step 10 of 15 with three."""
    logdir, port = tmp_path_factory.mktemp("logdir"), free_port()
    run_ranks(2, train, logdir / "job", None, 15, 0)
    run_ranks(3, train, logdir / "job", 10, 12, 100)
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def get(path, **query):
        url = f"http://127.0.0.1:{port}/data/{path}?{urllib.parse.urlencode(query)}"
        with direct.open(url, timeout=10) as response:
            return json.load(response)

    def loaded():
        try:
            return get("plugin/scalars/scalars", run="job/tensorboard", tag="loss")[-1][1:] == [
                11,
                pytest.approx(112.444, abs=1e-3),
            ]
        except OSError:
            return False

    options = ["--logdir", logdir, "--host", "127.0.0.1", "--port", port, "--load_fast", request.param]
    with started(sys.executable, "-m", "tensorboard.main", *options, env={"TMPDIR": str(logdir)}):
        eventually(loaded, timeout=60)
        yield get


def series(get, tag):
    return [(step, value) for _, step, value in get("plugin/scalars/scalars", run="job/tensorboard", tag=tag)]


def test_scalars_are_weighted_means_with_one_point_a_step_after_a_resume(get):
    resumed = [(step, pytest.approx(100 + step + 13 / 9)) for step in (10, 11)]
    assert series(get, "loss") == [(step, step + 0.75) for step in range(10)] + resumed


def test_times_are_spread_over_ranks(get):
    low, middle, high = (dict(series(get, f"time_ms/data/{name}"))[3] for name in ("min", "median", "max"))
    assert low < middle < high
    assert 100 <= high <= dict(series(get, "time_ms/step/max"))[3]
    assert series(get, "system/memory_bytes/max")[-1][1] > 1e7


def test_the_histogram_holds_all_ranks_values(get):
    ((_, step, buckets),) = get("plugin/histograms/histograms", run="job/tensorboard", tag="weights")
    filled = [bucket for bucket in buckets if bucket[2]]
    assert (step, [count for _, _, count in filled]) == (2, [1, 2, 1])
    assert all(left <= value <= right for value, (left, right, _) in zip([1, 2, 3], filled, strict=True))


def test_a_finding_is_text_and_not_markup(get):
    (tag,) = get("plugin/text/tags")["job/tensorboard"]
    (text,) = get("plugin/text/text", run="job/tensorboard", tag=tag)
    assert "&lt;b&gt;bad&lt;/b&gt;' is nan on ranks 0-1" in text["text"]


def test_hyperparameters_are_in_the_same_run_as_the_scalars(get):
    request = {"experimentName": "", "sliceSize": 10, "allowedStatuses": ["STATUS_UNKNOWN", "STATUS_SUCCESS"]}
    (group,) = get("plugin/hparams/session_groups", request=json.dumps(request))["sessionGroups"]
    assert group["hparams"] == {"lr": 0.25, "model.name": "tiny"}
    assert [session["name"] for session in group["sessions"]] == ["job/tensorboard"]
    assert "loss" in [metric["name"]["tag"] for metric in group["metricValues"]]
