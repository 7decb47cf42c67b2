"""Checks the event files by what a real TensorBoard server shows for them."""

import html
import io
import json
import math
import re
import sys
import time
import urllib.parse
import urllib.request
from random import Random
from unittest.mock import Mock

import pytest
import torch
from PIL import Image
from tensorboard.plugins.custom_scalar.layout_pb2 import Layout
from tensorboardX import summary
from tensorboardX.proto.event_pb2 import Event

import distlog
from distlog.formats.event_files import frame_event
from distlog.schema.entries import Points, RawEvent, Scalars
from distlog.schema.media import Media
from distlog.schema.values import Total
from distlog.sinks.tensorboard import TensorBoardSink, scalar_summary
from distlog.utils.files import AppendFile
from tests.processes import free_port, run_ranks, started
from tests.runs import as_totals, events, eventually

LARGEST = 3.4028234663852886e38  # of float32
ODD_VALUES = {
    "zero": (0, 0),
    "inf": (math.inf, math.inf),
    "beyond float32": (-1e300, -math.inf),
    "rounds to the largest float32": (LARGEST * (1 + 1e-9), LARGEST),
    "below float32": (1e-300, 0),
    "large integer": (2**100, 2.0**100),
    "huge integer": (2**200, math.inf),
    "beyond float64": (-(2**2000), -math.inf),
    "损失 é 🔥": (0.5, 0.5),
    "long" * 100: (True, 1),
}
MARKUP = "# a *b* <script>c</script> ![d](e.png) | &amp;\n```\n\n</table>[f](g)"


def log_media(run, offset):
    run.image("picture", torch.full((3, 2, 5), offset + run.rank, dtype=torch.uint8))
    run.audio("sound", torch.zeros(80), 8000)
    run.text("a sample", MARKUP)
    run.table("rows", {"rank": run.rank, MARKUP: MARKUP})
    run.text("loss", "a name that a curve has")


def train(rank, folder, start_step, end, offset):
    with distlog.init(folder, config={"lr": 0.25, "model": {"name": "tiny"}}, start_step=start_step) as run:
        run.update_config({f"<i>from {start_step}</i>": offset, "lr": offset})
        while run.current_step < end:
            with run.phase("data"):
                time.sleep(0.1 if rank == 1 and run.current_step == 3 else 0)
            run.log({"loss": offset + run.current_step + rank}, n=1 + 2 * rank)
            if run.current_step == 2:
                run.histogram("weights", torch.tensor([1.0, 2.0]) + rank)
                run.log({"<b>bad</b>": math.nan})
            if run.current_step in (1, 10):
                log_media(run, offset)
            if run.current_step == 11:
                with run.phase("eval+save"):
                    time.sleep(0.002)
            run.step()


@pytest.fixture(scope="module", params=["true", "false"], ids=["default loader", "python loader"])
def get(request, tmp_path_factory):
    """A function that queries a server. Its run had two ranks for 15 steps, and three on a resume at 10."""
    logdir, port = tmp_path_factory.mktemp("logdir"), free_port()
    run_ranks(2, train, logdir / "job", None, 15, 0)
    run_ranks(3, train, logdir / "job", 10, 12, 100)
    odd = {tag: given for tag, (given, _) in ODD_VALUES.items()}
    TensorBoardSink(logdir, logdir / "odd", "1").write([Scalars(2**40, 1.0, {**odd, "nan": math.nan})])
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def get(path, **query):
        url = f"http://127.0.0.1:{port}/data/{path}?{urllib.parse.urlencode(query)}"
        with direct.open(url, timeout=10) as response:
            return response.read() if "individual" in path else json.load(response)

    def loaded():
        try:
            latest = series(get, "loss")[-1] == (11, pytest.approx(112.444, abs=1e-3))
            latest = latest and has_last_media(get)
            return latest and series(get, "nan", "odd") and "eval+save" in charts(get)
        except OSError:
            return False

    options = ["--logdir", logdir, "--host", "127.0.0.1", "--port", port, "--load_fast", request.param]
    with started(sys.executable, "-m", "tensorboard.main", *options, env={"TMPDIR": str(logdir)}):
        eventually(loaded, timeout=60)
        yield get


def series(get, tag, run="job/tensorboard"):
    return [(step, float(value)) for _, step, value in get("plugin/scalars/scalars", run=run, tag=tag)]


def media(get, plugin, tag):
    return get(f"plugin/{plugin}/{plugin}", run="job/tensorboard", tag=tag)


def has_last_media(get):
    rows = media(get, "text", "rows")
    return media(get, "images", "picture/#3") and rows and "<td>2</td>" in rows[-1]["text"]


def charts(get):
    categories = get("plugin/custom_scalars/layout").get("category", [])
    return {
        chart["title"]: chart["margin"]["series"][0] for category in categories for chart in category["chart"]
    }


def test_scalars_are_weighted_means_with_one_point_a_step_after_a_resume(get):
    resumed = [(step, pytest.approx(100 + step + 13 / 9)) for step in (10, 11)]
    assert series(get, "loss") == [(step, step + 0.75) for step in range(10)] + resumed


def test_phase_times_have_a_min_median_and_max_over_ranks(get):
    low, middle, high = (dict(series(get, f"time_ms/data/{name}"))[3] for name in ("min", "median", "max"))
    assert low < middle < high
    assert 100 <= high <= dict(series(get, "time_ms/step/max"))[3]
    assert series(get, "system/memory_bytes/max")[-1][1] > 1e7


def test_the_histogram_holds_all_ranks_values(get):
    ((_, step, buckets),) = get("plugin/histograms/histograms", run="job/tensorboard", tag="weights")
    filled = [bucket for bucket in buckets if bucket[2]]
    assert (step, [count for _, _, count in filled]) == (2, [1, 2, 1])
    assert all(left <= value <= right for value, (left, right, _) in zip([1, 2, 3], filled, strict=True))


def test_markup_in_a_finding_is_shown_as_plain_text(get):
    (tag,) = (tag for tag in get("plugin/text/tags")["job/tensorboard"] if tag.startswith("findings/"))
    (text,) = get("plugin/text/text", run="job/tensorboard", tag=tag)
    assert "&lt;b&gt;bad&lt;/b&gt;' is nan on ranks 0-1" in text["text"]


def test_an_updated_config_is_shown_as_plain_text(get):
    texts = get("plugin/text/text", run="job/tensorboard", tag="distlog/config/text_summary")
    assert "&lt;i&gt;from 10&lt;/i&gt;: 100" in texts[-1]["text"]


def test_hyperparameters_are_in_the_same_run_as_the_scalars(get):
    request = {"experimentName": "", "sliceSize": 10, "allowedStatuses": ["STATUS_UNKNOWN", "STATUS_SUCCESS"]}
    (group,) = get("plugin/hparams/session_groups", request=json.dumps(request))["sessionGroups"]
    assert group["hparams"] == {"lr": 100, "model.name": "tiny", "<i>from None</i>": 0, "<i>from 10</i>": 100}
    assert [session["name"] for session in group["sessions"]] == ["job/tensorboard"]
    assert "loss" in [metric["name"]["tag"] for metric in group["metricValues"]]


def test_odd_values_and_tags_are_read_as_the_nearest_float32(get):
    assert {tag: series(get, tag, "odd") for tag in ODD_VALUES} == {
        tag: [(2**40, shown)] for tag, (_, shown) in ODD_VALUES.items()
    }
    assert math.isnan(series(get, "nan", "odd")[0][1])


def test_each_ranks_image_is_shown_and_a_resume_replaces_it(get):
    def shown(tag):
        for item in media(get, "images", tag):
            content = get("plugin/images/individualImage", **dict(urllib.parse.parse_qsl(item["query"])))
            yield item["step"], Image.open(io.BytesIO(content)).getpixel((4, 1))[0]

    assert [*shown("picture")] == [(1, 0), (10, 100)]
    assert [*shown("picture/#2")] == [(1, 1), (10, 101)]


def test_audio_that_all_ranks_log_is_shown_once(get):
    assert [*get("plugin/audio/tags")["job/tensorboard"]] == ["sound"]
    query = dict(urllib.parse.parse_qsl(media(get, "audio", "sound")[0]["query"]))
    assert get("plugin/audio/individualAudio", **query).startswith(b"RIFF")


def test_text_and_tables_are_shown_as_text(get):
    text, table = (media(get, "text", tag)[-1]["text"] for tag in ("a sample", "rows"))
    assert re.findall(r"<(\w+)", text) == ["pre", "code"]
    assert html.unescape(re.sub("<.*?>", "", text)) == f"{MARKUP}\n"
    cells = [html.unescape(cell.replace("<br>", "\n")) for cell in re.findall("<t[hd]>(.*?)</t[hd]>", table)]
    assert cells == ["rank", MARKUP, "0", MARKUP, "1", MARKUP, "2", MARKUP]
    assert {*re.findall(r"<(\w+)", table)} == {"table", "thead", "tbody", "tr", "th", "td", "br"}


def test_media_with_the_name_of_a_curve_gets_another_tag(get):
    assert "a name that a curve has" in media(get, "text", "loss/text")[0]["text"]


def test_every_phase_has_a_chart_even_if_it_first_appears_late(get):
    assert charts(get).keys() >= {"step", "data", "other", "eval+save"}
    for tags in charts(get).values():
        for tag in tags.values():
            found = get("plugin/custom_scalars/scalars", run="job/tensorboard", tag=re.escape(tag))
            assert found["tag_to_events"][tag]


def test_a_slow_rank_widens_the_band_of_its_phase(get):
    lower, upper = (dict(series(get, charts(get)["data"][edge])) for edge in ("lower", "upper"))
    assert lower[3] < 100 <= upper[3]


def times(step, *names):
    return Scalars(step, 1.0, {f"time_ms/{name}": 1 for name in names})


def layouts(folder):
    """Return the step and the chart titles of each layout that was written."""
    found = []
    for event in events(folder).Tensors("custom_scalars__config__"):
        categories = Layout.FromString(event.tensor_proto.string_val[0]).category
        found.append((event.step, [chart.title for category in categories for chart in category.chart]))
    return found


@pytest.fixture
def sink(tmp_path):
    return TensorBoardSink(tmp_path, tmp_path / "tensorboard", "1")


def test_long_lines_are_wrapped_and_a_long_table_says_that_it_is_cut(sink, tmp_path):
    text, rows = "word " * 30 + "\n\n" + "x" * 150, b'{"a":1,"b":2}\n' * 3000
    sink.write(
        [Media(0, 1.0, "text", "text", (0,), text.encode()), Media(0, 1.0, "rows", "table", (0,), rows)]
    )
    shown = {tag: events(tmp_path).Tensors(tag)[0].tensor_proto.string_val[0] for tag in ("text", "rows")}
    assert [*map(len, shown["text"].split(b"\n"))] == [3, 100, 50, 0, 100, 50, 3]
    assert shown["rows"].count(b"<td>") == 5000
    assert b"The first 2,500 of 3,000 rows" in shown["rows"]


def test_the_layout_is_written_again_only_when_a_chart_is_new(sink, tmp_path):
    sink.write([times(0, "data/median")])
    sink.write([times(1, "data/median"), Scalars(1, 1.0, {"loss": 1})])
    sink.write([times(2, "data/median", "slowest_rank")])
    assert layouts(tmp_path) == [(0, ["data"]), (2, ["The rank with the most own work", "data"])]


def test_host_times_get_their_own_charts(sink, tmp_path):
    sink.write([times(0, "data/median", "wait/median")])
    sink.write([Scalars(1, 1.0, {"host_time_ms/data/median": 1})])
    event = events(tmp_path).Tensors("custom_scalars__config__")[-1]
    assert {
        category.title.partition(":")[0]: [chart.margin.series[0].upper for chart in category.chart]
        for category in Layout.FromString(event.tensor_proto.string_val[0]).category
    } == {
        "Milliseconds a step on the GPU": ["time_ms/wait/max", "time_ms/data/max"],
        "Milliseconds a step on the host": ["host_time_ms/data/max"],
    }


def test_a_layout_whose_write_failed_is_written_by_the_retry(sink, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(AppendFile, "append", Mock(side_effect=OSError))
        with pytest.raises(OSError):  # noqa: PT011
            sink.write([times(0, "data/median")])
    sink.write([times(0, "data/median")])
    assert layouts(tmp_path) == [(0, ["data"])]


def test_a_classic_writers_own_layout_is_kept_beside_the_phases(sink, tmp_path):
    user_layout = Event(summary=summary.custom_scalars({"Mine": {"losses": ["Multiline", ["loss"]]}}))
    sink.write([times(5, "data/median")])
    sink.write([RawEvent(user_layout.SerializeToString())])
    assert layouts(tmp_path)[-1] == (5, ["losses", "data"])


@pytest.mark.parametrize("seed", range(10))
def test_events_from_templates_have_the_bytes_that_protobuf_writes(tmp_path, seed):
    random, entries, expected = Random(seed), [], b""
    numbers = [0, -0.0, 3, 0.1, math.nan, math.inf, 1e300, *(random.random() for _ in range(30))]
    tags = random.sample([*ODD_VALUES], seed)
    for step in (0, 1, 127, 128, 2**40):
        values, wall_time = {tag: random.choice(numbers) for tag in tags}, step * random.random()
        entries.append(Scalars(step, wall_time, values))
        if values and seed % 2:
            totals = {tag: Total("sum", value, 1, 0) for tag, value in values.items()}
            entries[-1] = Points(step, wall_time, as_totals(totals))
        event = Event(step=step, wall_time=wall_time, summary=scalar_summary(values))
        expected += frame_event(event.SerializeToString())

    TensorBoardSink(tmp_path, tmp_path, "1").write(entries)

    assert next(tmp_path.iterdir()).read_bytes().endswith(expected)
