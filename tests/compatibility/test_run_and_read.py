"""What the calls that release 0.2.0 added accept and return, by their documented names alone."""

import importlib
import io
import json
import operator
import re
import wave

import numpy as np
import pytest
import torch
from PIL import Image

import distlog
from distlog import sinks
from tests.compatibility.job import ListSink
from tests.compatibility.released import INTERFACE, missing
from tests.compatibility.test_interface import absent_attributes, broken_parameters
from tests.processes import ROOT
from tests.sinks.endpoint import endpoint

ROWS = [{"id": 1, "label": "cat"}, {"id": 2, "label": "dog"}]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """A closed run of three steps on one rank, and the entries that its sink got."""
    model, sink = torch.nn.Sequential(torch.nn.Linear(2, 1, bias=False)), ListSink()
    model[0].weight.data = torch.tensor([[6.0, 8.0]])
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    with distlog.init(tmp_path_factory.mktemp("job") / "run", config={"lr": 1}, sinks=[sink]) as run:
        run.watch(model, optimizer, gradients=2)
        for step in range(3):
            model(torch.tensor([3.0, 4.0])).backward()
            optimizer.step()
            optimizer.zero_grad()
            run.log({"train": {"loss": step / 2}, "absent": None})
            run.log({"tokens": 100}, reduce="sum")
            if step == 1:
                run.update_config({"model": {"width": 2}})
                run.image("picture", torch.ones(3, 2, 5))
                run.text("note", "héllo")
                run.table("rows", ROWS)
                run.audio("clip", [0.0, 0.5], 8000)
            run.step()
    return distlog.read(run.dir), sink.entries


@pytest.fixture
def stored(job):
    return job[0]


def test_every_public_name_is_pinned_and_documented(stored):
    """A name cannot be taken back after a release, so none may become public by accident."""
    signatures, attributes = INTERFACE["signatures"], INTERFACE["attributes"]
    run_methods = [name.removeprefix("Run.") for name in signatures["distlog"] if name.startswith("Run.")]
    read_methods = [
        name for kind, names in INTERFACE["result_signatures"].items() if "read" in kind for name in names
    ]
    entries = [*INTERFACE["sink_entries"], *INTERFACE["later_sink_entries"]]
    read_attributes = [*attributes["read"], *INTERFACE["later_attributes"]["read"]]
    docs = "\n".join(path.read_text(encoding="utf-8") for path in (ROOT / "docs").glob("*.md"))
    documented = re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", docs)))
    for names, pinned in [
        (distlog.__all__, [name.partition(".")[0] for name in signatures["distlog"]]),
        (sinks.__all__, [*entries, *(name.partition(".")[0] for name in signatures["distlog.sinks"])]),
        (dir(distlog.Run), [*run_methods, *attributes["Run"]]),
        (dir(stored), [*read_methods, *read_attributes]),
    ]:
        public = [name for name in names if not name.startswith("_")]
        assert (missing(public, pinned), missing(public, documented)) == ([], [])


@pytest.mark.parametrize("path", INTERFACE["later_signatures"])
def test_later_signatures(path):
    module = importlib.import_module(path)
    for name, released in INTERFACE["later_signatures"][path].items():
        assert broken_parameters(operator.attrgetter(name)(module), released) == [], name


def test_later_members_of_results(stored):
    results = {"read": stored, "timings": stored.timings, "point": stored.scalar("tokens")[0]}
    results["point_on_an_axis"] = stored.scalar("tokens", x="wall_time")[0]
    assert absent_attributes(results.items(), INTERFACE["later_attributes"]) == []


def test_later_entries_that_a_sink_gets(job):
    fields = INTERFACE["later_sink_entries"]
    known = [(kind, one) for kind in fields for one in job[1] if isinstance(one, getattr(sinks, kind))]
    assert missing(fields, dict(known)) == []
    assert absent_attributes(known, fields) == []
    update = dict(known)["ConfigUpdate"]
    assert (update.step, update.values) == (1, {"model.width": 2})
    assert job[0].config == {"lr": 1, "model.width": 2}


def test_keys_of_nested_values_and_of_norms(stored):
    assert "absent" not in stored.tags
    assert [point[:2] for point in stored.scalar("train/loss")] == [(0, 0), (1, 0.5), (2, 1)]
    for key, norm in {"grad_norm": 5, "grad_norm/0": 5, "weight_norm/0": 10}.items():
        assert [point[:2] for point in stored.scalar(key)] == [(0, norm), (2, norm)], key


def test_points_have_three_items_on_any_axis(stored):
    for x, expected in (None, [0, 1, 2]), ("step", [0, 1, 2]), ("tokens", [100, 200, 300]):
        points = stored.scalar("train/loss", x=x)
        assert [first for first, _value, _wall_time in points] == expected
        assert [(point.step, point.missing_ranks) for point in points] == [(0, ()), (1, ()), (2, ())]
        assert list(stored.iter_scalar("train/loss", x=x)) == points
    with pytest.raises(KeyError):
        stored.scalar("train/loss", x="absent")


def test_timings_without_a_gpu(stored):
    timings = stored.timings_of(1, 2)
    assert (timings.steps, timings.host_seconds) == ((1, 2), None)
    assert timings.gauges["tokens"].tolist() == [[100], [100]]
    assert np.array_equal(timings.on_host_clock().seconds, timings.seconds)


def test_media_and_the_formats_of_their_content(stored):
    assert stored.media_names == {"picture": "image", "note": "text", "rows": "table", "clip": "audio"}
    (image,), (text,), (table,), (audio,) = map(stored.media, ["picture", "note", "rows", "clip"])
    assert isinstance(image, sinks.Media)
    assert (image.step, image.name, image.kind, image.ranks, image.index) == (1, "picture", "image", (0,), 0)
    with Image.open(io.BytesIO(image.content), formats=["PNG"]) as file:
        assert (image.size, file.size, file.getpixel((0, 0))) == ((5, 2), (5, 2), (255, 255, 255))
    assert text.text == text.content.decode() == "héllo"
    assert (table.columns, table.rows) == (["id", "label"], [[1, "cat"], [2, "dog"]])
    assert list(table.iter_rows()) == list(map(json.loads, table.content.splitlines())) == ROWS
    with wave.open(io.BytesIO(audio.content)) as file:
        assert (audio.rate, file.getframerate(), file.getsampwidth()) == (8000, 8000, 2)


def test_gather_returns_a_tensor_also_when_distlog_is_disabled(tmp_path, monkeypatch):
    monkeypatch.setenv("DISTLOG_DISABLE", "1")
    with distlog.init(tmp_path / "run", on_hang="exit") as run:
        for given in [1, 2], np.array([1, 2]), torch.tensor([1, 2]):
            assert torch.equal(run.gather(given), torch.tensor([1, 2]))
        assert (run.gather(3).tolist(), run.gather([]).tolist()) == ([3], [])


def test_distlog_webhook_posts_findings(tmp_path, monkeypatch):
    with endpoint() as server:
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("DISTLOG_WEBHOOK", server.url)
        with distlog.init(tmp_path / "run") as run:
            run.log({"loss": float("nan")})
            run.step()
        post = server.wait_for("finding")
    assert missing(["text", "content", "run", "host", "skipped"], post) == []
    assert post["finding"]["kind"] == "nonfinite"


@pytest.mark.parametrize(
    ("framework", "name"),
    [("lightning", "DistlogLogger"), ("transformers", "DistlogCallback"), ("accelerate", "DistlogTracker")],
)
def test_an_integration_takes_gradients_and_the_options_of_init(framework, name, tmp_path, monkeypatch):
    pytest.importorskip(framework)
    monkeypatch.setenv("DISTLOG_DISABLE", "1")
    create = getattr(importlib.import_module(f"distlog.integrations.{framework}"), name)
    with pytest.raises(TypeError):
        create(tmp_path, no_such_option=10)
    integration = create(tmp_path, gradients=10, on_hang="exit", every=5)
    if framework == "accelerate":
        integration.finish()


def test_the_lightning_experiment_has_the_methods_of_a_summary_writer(tmp_path, monkeypatch):
    pytest.importorskip("lightning")
    monkeypatch.setenv("DISTLOG_DISABLE", "1")
    experiment = importlib.import_module("distlog.integrations.lightning").DistlogLogger(tmp_path).experiment
    for name, released in INTERFACE["lightning_experiment"].items():
        assert broken_parameters(getattr(experiment, name), released) == [], name
