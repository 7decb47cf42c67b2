import math
import re

import pytest
from tensorboardX import SummaryWriter

import distlog
from distlog.record.files import main_file
from distlog.record.writer import RecordWriter
from distlog.schema.entries import Finding, InternalWarning, Line, RankInfo, Sample, Start, Step
from distlog.schema.values import Histogram, Total
from tests.cli.records import write_job
from tests.diagnosis.group_jobs import job_with_slow_host
from tests.record.synthetic import START_TIME, write_run
from tests.report.html.browser import (
    MARKUP,
    drag,
    heat_map,
    open_report,
    plot_area,
    tooltip_at_most_orange,
    tooltip_in,
    wait_until_drawn,
)
from tests.report.incomplete_runs import write_run_that_loses_rank_1
from tests.runs import as_totals


def steps_in(text):
    first, last = re.search(r"steps ([\d,]+)\D([\d,]+)", text).groups()
    return range(int(first.replace(",", "")), int(last.replace(",", "")) + 1)


def test_the_title_heat_map_and_bars_show_the_slow_rank(browser, tmp_path):
    write_run(tmp_path, ranks=4, steps=200, straggler=(2, 80))
    with open_report(browser, tmp_path) as tab:
        assert tab.inner_text("h2") == "Rank 2 is slow in backward"
        tip = tooltip_at_most_orange(tab, heat_map("backward"))
        assert re.match(r"rank 2 \(node-0\)\n8\d(\.\d)? ms in backward, usually 5\d", tip)
        assert int(tip.split()[-1]) >= 80
        bold = ".ytick:has(tspan[style*=bold])"
        assert tab.locator(f".map {bold}").all_text_contents() == ["rank 2", "rank 2"]
        assert tab.locator(f"{heat_map('backward')} {bold}, {heat_map('wait')} {bold}").count() == 2

        work = [float(text.split()[0]) for text in tab.locator("#bars .annotation").all_text_contents()]
        assert work == pytest.approx([97, 97, 127, 97], abs=1)
        assert "ranks: " in tooltip_in(tab, "#metric-1")

        drag(tab, heat_map("data"), (0.1, 0.5), (0.3, 0.5))
        assert steps_in(tab.inner_text("#bar-steps")).stop == pytest.approx(60, abs=2)
        assert re.search(r"step (39|40)\b", tooltip_in(tab, "#metric-1"))
        tab.dblclick("#metric-1 .plot", delay=20)
        tab.wait_for_selector("#reset", state="hidden")


@pytest.mark.slow
def test_slow_communication_and_the_waiting_by_group_show_their_labels_as_text(browser, tmp_path):
    write_job(tmp_path, job_with_slow_host(labels=("tp", MARKUP)))
    with open_report(browser, tmp_path) as tab:
        assert tab.inner_text("h2") == "Communication is slow on host node-1"
        assert MARKUP in tab.locator(".evidence dd").all_text_contents()
        assert tab.locator("#made, b").count() == 0
        tab.click("nav >> text=Waiting")
        header, slow, fast = (row.split("\t") for row in tab.locator("#waiting tr").all_inner_texts())
        assert header == ["group", "wait", "transfer", "late rank"]
        assert (slow[0], float(slow[2])) == (MARKUP, pytest.approx(100, abs=3))
        assert (fast[0], float(fast[2])) == ("tp", pytest.approx(11, abs=1.5))


@pytest.mark.slow
def test_the_switch_puts_the_heat_maps_and_bars_on_either_clock(browser, tmp_path):
    write_run(tmp_path, ranks=2, steps=20, gpu_ranks=[0, 1])
    with open_report(browser, tmp_path) as tab:
        for label, clock, milliseconds in ("Host time", "host", 14), ("GPU time", "GPU", 55):
            tab.click(f"text={label}")
            wait_until_drawn(tab)
            assert tab.inner_text("#timeline h2") == f"Timeline, on the {clock}'s clock"
            shown = [
                re.search(r"([\d.]+) ms in backward", tooltip_in(tab, heat_map("backward"), down=0.25)),
                re.search(r"backward: ([\d.]+) ms", tooltip_in(tab, "#bars", down=0.25)),
                re.search(r"usually ([\d.]+) ms", tab.inner_text(f".strip:has({heat_map('backward')}) h3")),
            ]
            assert [float(match[1]) for match in shown] == pytest.approx([milliseconds] * 3, abs=2)


@pytest.mark.slow
def test_markup_and_control_characters_in_user_text_are_escaped(browser, tmp_path):
    folder = tmp_path / "<i>run"
    setup = {"config": {MARKUP: MARKUP}, "setup": {MARKUP: MARKUP}, "environment": {MARKUP: MARKUP}}
    folder.mkdir()
    sink = RecordWriter(folder, main_file(folder, 1), Start(START_TIME, MARKUP, 2, **setup))
    evidence = {
        MARKUP: MARKUP,
        "line": MARKUP,
        "traceback": [MARKUP],
        "stacks": [{"ranks": [1], "frames": [MARKUP]}],
    }
    sink.write([RankInfo(rank, MARKUP, 1, MARKUP, MARKUP) for rank in (0, 1)])
    for step in range(3):
        totals, histograms = (
            as_totals({MARKUP: Total("mean", step, 1, 0)}),
            {MARKUP: Histogram({1100: 2}, 29, 30, 59, 1741, 0)},
        )
        sink.write([Step(step, START_TIME + step, [0, 1], totals, histograms, {MARKUP: [9000, 9000]})])
    sink.write(
        [
            Sample(1, 0, START_TIME, {MARKUP: 1.0}),
            Sample(1, 2, START_TIME + 2, {MARKUP: 1.0}),
            Line(START_TIME, MARKUP + "\x1b[2J"),
            InternalWarning(START_TIME, MARKUP),
        ]
    )
    sink.write([Finding(MARKUP, (1,), MARKUP, 1, 0.5, MARKUP, evidence)])
    sink.close()

    with open_report(browser, folder) as tab:
        assert tab.title() == f"<i>run: {MARKUP}"
        assert tab.locator("#made, b, h1 i, svg a").count() == 0
        for place in ("h2", ".message", "code", ".stacks pre", ".strip h3 span", ".name", "th"):
            assert MARKUP in [text.strip() for text in tab.locator(place).all_text_contents()], place
        assert f"{MARKUP}\\x1b[2J" in tab.inner_text("#lines")
        for label in ("#bars .ytick", "#bars .bartext", "#step-time .annotation"):
            assert "<b>x</b>&lt" in tab.locator(label).first.text_content(), label
        for plot in (".map", "#bars", "#metric-0", "#histogram-0", "#sample-0"):
            assert MARKUP in tooltip_in(tab, plot, down=0.3), plot
            assert tab.locator("#made, b").count() == 0


@pytest.mark.slow
def test_one_step_of_one_rank_among_many_can_be_seen_and_zoomed_to(browser, tmp_path):
    # The spike is at the last rank and step, where pooling leaves the smallest cell.
    write_run(tmp_path, ranks=512, steps=1201, straggler=(301, 400), spike=(511, 1200))
    with open_report(browser, tmp_path, "dark") as tab:
        tip = tooltip_at_most_orange(tab, heat_map("data"))
        assert tip.startswith("rank 511 (node-63)\n2 s in data")
        assert "step 1,200" in tip
        assert tooltip_at_most_orange(tab, heat_map("backward")).startswith("rank 301 ")
        assert tab.locator("#bars .ytick").first.text_content().endswith("rank 301")
        assert tooltip_in(tab, "#all-bars", across=301 / 512).startswith("rank 301 ")

        drag(tab, heat_map("data"), (0.9, 0.75), (1.005, 1.02))
        assert tooltip_at_most_orange(tab, heat_map("data")).startswith("rank 511 ")
        assert "rank 301" not in tab.locator(heat_map("backward")).text_content()
        tab.click("#reset")
        tab.click("text=Mean")
        wait_until_drawn(tab)
        assert "mean of steps" in tooltip_at_most_orange(tab, heat_map("backward"))


@pytest.mark.slow
def test_hundreds_of_keys_can_be_filtered_and_a_nan_comes_first(browser, tmp_path):
    with distlog.init(tmp_path) as run:
        for step in range(40):
            run.log({f"layer{index}": step for index in range(300)})
            run.log(
                {"z": math.nan if step == 20 else 1, "only_nan": math.nan, "huge": 1e300 * (step % 2 - 0.5)}
            )
            run.histogram("same", [3.0, 3.0])
            run.histogram("none", [math.inf])
            run.step()
    with open_report(browser, tmp_path) as tab:
        names = tab.locator("#metrics .name:visible")
        assert names.all_text_contents()[:6] == ["only_nan", "z", "huge", "layer0", "layer1", "layer2"]
        assert tooltip_in(tab, "figure:has(.name:text-is('z'))", 20.5 / 40) == "z\nstep 20: NaN"
        tab.fill("#metrics [type=search]", "LAYER299")
        assert names.all_text_contents() == ["layer299"]
        assert tooltip_in(tab, "#metrics figure:visible", 0.99) == "layer299\nstep 39: 39"


def foreign(folder):
    with SummaryWriter(folder) as writer:
        writer.add_scalar("loss", 1.5, 7)


def stages_resumed(folder):
    write_run(folder, ranks=2, steps=60, ended=False)
    stages = [RankInfo(rank, "host", 1, "cpu", str(rank // 10)) for rank in range(20)]
    write_run(folder, ranks=20, start_step=100, steps=60, extra=stages)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("write", "plots"),
    [
        (lambda folder: write_run(folder, steps=0), 0),
        (lambda folder: write_run(folder, ranks=1, steps=1), 10),
        (foreign, 1),
        (stages_resumed, 11),
    ],
    ids=["no steps", "one step of one rank", "foreign", "resumed with more ranks"],
)
def test_unusual_runs_are_drawn_in_both_themes(browser, tmp_path, write, plots):
    write(tmp_path)
    with open_report(browser, tmp_path) as tab:
        assert tab.locator(".js-plotly-plot").count() == plots
        tab.click("#theme")
        wait_until_drawn(tab)
        assert tab.get_attribute("html", "data-theme") == "dark"


@pytest.mark.slow
def test_points_that_lack_a_rank_are_shaded_and_their_tooltip_names_it(browser, tmp_path):
    with open_report(browser, write_run_that_loses_rank_1(tmp_path)) as tab:
        assert "lack the values of rank 1 in steps 20-39" in tab.inner_text("#metrics .heading")
        for plot in ("#metric-0", "#histogram-0"):
            assert "without" not in tooltip_in(tab, plot, across=0.25)
            assert "without rank 1" in tooltip_in(tab, plot, across=0.75)
            area, shade = plot_area(tab, plot), tab.locator(f"{plot} .shapelayer path").bounding_box()
            assert (shade["x"] - area["x"]) / area["width"] == pytest.approx(0.5, abs=0.03)
