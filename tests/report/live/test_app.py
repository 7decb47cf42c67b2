import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest

from distlog.collector.account import goodput_of
from distlog.record.history import History
from distlog.report.live import app
from distlog.report.live.metrics import MAX_RANKS
from distlog.schema.entries import Finding, Heartbeat, Launch, RankInfo, Step
from tests.cli.records import START_TIME, write_job
from tests.diagnosis.simulation import job, own_work
from tests.record.synthetic import open_record_writer, synthetic_steps, write_run
from tests.report.live.server import request, scrape, serving, state

HANG = Finding("hang", (1,), "data", 30, 1.0, "rank 1 is stuck", {"seconds": 60.0})
RECOVERY = Finding("recovered", (), None, 30, 0.0, "running again", {"seconds": 70.0})
DEATH = Finding("lost_rank", (1,), "data", 30, 1.0, "rank 1 died", {"cause": "died"})


def test_the_state_follows_a_job_from_before_it_starts(tmp_path):
    folder = tmp_path / "run"
    with serving(folder) as port:
        assert (state(port), scrape(port)["findings_total", "hang"]) == ("waiting", 0)
        assert "No job has started" in request(port, "/")[1]
        writer = open_record_writer(folder, 2)
        assert state(port) == "dead"  # it started long ago
        soon = time.time() + 600  # so that the heartbeat stays recent on a slow machine
        writer.write([Heartbeat(soon)])
        assert state(port) == "starting"
        writer.write(list(synthetic_steps(2, range(30))))
        assert state(port) == "stalled"
        writer.write([HANG])
        assert (state(port), scrape(port)["open_findings", "hang"]) == ("hung", 1)
        writer.write([RECOVERY, Step(30, soon, [0, 1], times={"other": [1000, 1000]})])
        assert (state(port), scrape(port)["open_findings", "hang"]) == ("running", 0)
        assert scrape(port)["findings_total", "hang"] == 1
        writer.close()
        assert state(port) == "ended"
        write_run(folder, ranks=2, steps=5, start_step=30, extra=[DEATH])
        assert (state(port), scrape(port)["ranks", "died"]) == ("failed", 1)

        assert request(port, "/update")[0] == 200
        shutil.rmtree(folder)
        assert state(port) == "unreadable"
        assert request(port, "/update") == (
            503,
            f"The run cannot be read: the run in {folder} was moved, deleted or unmounted",
        )
        write_run(folder, steps=3)
        assert (state(port), scrape(port)["step",]) == ("ended", 3)
        (folder / "record/000001.bin").write_bytes(b"damaged" * 9)
        assert state(port) == "unreadable"


def test_the_metrics_give_progress_goodput_findings_and_phases(tmp_path):
    straggler = Finding("straggler", (2,), "backward", 20, 0.25, "slow")
    host = 'a"b\\c\n'
    write_run(tmp_path, steps=100, straggler=(2, 20), extra=[straggler, RankInfo(2, host, 1, "cpu")])
    with serving(tmp_path) as port:
        metrics = scrape(port)
    assert (metrics["step",], metrics["planned_steps",], metrics["ranks", "closed"]) == (100, 100, 4)
    assert metrics["step_seconds",] == pytest.approx(0.128, abs=0.002)
    assert metrics["finding_cost_ratio", "straggler"] == 0.25
    assert (metrics["rank_blamed", 'a"b\\c\\n', "2"], metrics["rank_blamed", "node-0", "1"]) == (1, 0)
    assert metrics["rank_phase_seconds", "node-0", "backward", "1"] == pytest.approx(0.055, abs=0.001)
    assert metrics["phase_seconds", "backward", "max"] == pytest.approx(0.085, abs=0.001)
    goodput = goodput_of(History(tmp_path))
    assert {
        key[1]: value for key, value in metrics.items() if key[0] == "lost_seconds"
    } == goodput.lost_seconds
    assert metrics["lost_seconds", "straggler"] > 1
    assert metrics["goodput_ratio",] == goodput.productive_seconds / goodput.wall_seconds


def test_many_ranks_and_phases_give_a_bounded_number_of_series(tmp_path):
    ranks = list(range(500))
    times = {f"phase{number}": [1000] * len(ranks) for number in range(40)}
    writer = open_record_writer(tmp_path, len(ranks))
    writer.write([Step(step, START_TIME + step, ranks, times=times) for step in range(3)])
    with serving(tmp_path) as port:
        assert not any(key[0].startswith("rank_") for key in scrape(port))
        writer.write([Finding("straggler", tuple(ranks[100:]), "data", 0, 0.5, "slow")])
        metrics = scrape(port)
    assert [int(key[2]) for key in metrics if key[0] == "rank_blamed"] == ranks[100 : 100 + MAX_RANKS]
    assert len(metrics) < 1300


def test_the_server_follows_a_restart_into_another_folder_but_no_unrelated_job(tmp_path):
    def attempt(name, number, agent, steps, **options):
        began = START_TIME + 100 * number
        launch = Launch("run", began - 5, began - 5, agent)
        environment = {"TORCHELASTIC_RESTART_COUNT": str(number)}
        timings = job(own_work(2, steps))
        write_job(
            tmp_path / name, timings, start_time=began, launch=launch, environment=environment, **options
        )

    attempt("run", 0, "agent", 30, entries=[HANG], ended=False)
    with serving(tmp_path / "run") as port:
        assert state(port) == "dead"
        attempt("run-2", 1, "agent", 40)
        attempt("run-3", 2, "another agent", 50)
        metrics = scrape(port)
        assert "<title>run-2:" in request(port, "/")[1]
    assert (metrics["state", "ended"], metrics["step",], metrics["restarts_total",]) == (1, 40, 1)
    assert (metrics["findings_total", "hang"], metrics["open_findings", "hang"]) == (1, 0)
    assert metrics["wall_seconds",] > 100


def test_nothing_but_the_report_and_the_metrics_is_served(tmp_path):
    write_run(tmp_path, steps=20)
    (tmp_path / "train.log").write_text("private")
    with serving(tmp_path) as port:
        for path in ("/train.log", "/record/000001.bin", "/record/", "/../train.log", f"/%2e%2e/{tmp_path}"):
            assert request(port, path)[0] == 404
        assert request(port, "/", "POST")[0] == 405
        assert request(port, "/", "HEAD") == request(port, "/metrics", "HEAD") == (200, "")
        for host, status in {"site.test": 403, "localhost.test": 403, "[": 403, "localhost:1": 200}.items():
            assert request(port, "/metrics", headers={"Host": host})[0] == status

        page, update = request(port, "/")[1], request(port, "/update")[1]
        assert page.startswith(update)
        assert 'id="data"' in update
        assert len(update) < len(page) / 10
        version = page.partition('data-live="')[2].partition('"')[0]
        assert request(port, f"/update?version={version}") == (200, "")
        assert request(port, "/media?ids=train.log,") == request(port, "/media") == (200, "{}")


def test_a_result_is_kept_and_stands_in_while_the_next_is_computed(monkeypatch):
    monkeypatch.setattr(app, "_MIN_CACHE_SECONDS", 600)
    values, started, may_finish = iter("ab"), Event(), Event()

    def compute():
        if (value := next(values)) == "b":
            started.set()
            may_finish.wait(30)
        return value

    cached = app._Cached(compute)
    assert [cached.get(), cached.get()] == ["a", "a"]
    cached._expiry = app.Deadline(0)
    with ThreadPoolExecutor(1) as thread:
        second = thread.submit(cached.get)
        assert started.wait(30)
        assert cached.get() == "a"
        may_finish.set()
    assert second.result() == "b"
