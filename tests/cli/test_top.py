import io
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from msgspec import structs
from rich.cells import cell_len
from rich.console import Console

import distlog
from distlog.record.history import History
from distlog.report.top_screen import Screen
from distlog.report.top_snapshot import Snapshot
from distlog.schema.entries import Finding, Heartbeat, RankStatus
from tests.cli.records import START_TIME, command, end_time, write_job
from tests.cli.terminal import ENTER_SCREEN, LEAVE_SCREEN, in_terminal
from tests.diagnosis.simulation import BACKWARD, DATA, FORWARD, OTHER, job, own_work
from tests.processes import run_ranks
from tests.record.synthetic import write_run
from tests.runs import eventually

STRAGGLER = Finding("straggler", (2,), "data", 10, 0.3, "rank 2 is slow.")
DIED = Finding("lost_rank", (1,), "forward", 60, 1.0, "rank 1 ended without closing.", {"cause": "died"})


def slow_job(phase=DATA, ranks=4, **options):
    work = own_work(ranks, 60)
    work[10:, 2, phase] += 0.05
    return job(work, **options)


@pytest.fixture
def screen(tmp_path):
    """Render a job whose last heartbeat came `idle` seconds after its last step, and is `age` seconds old."""

    def screen(timings, *statuses, findings=(), idle=0.5, age=1, size=(80, 24), ended=False, **options):
        heartbeat = Heartbeat(end_time(timings) + idle, list(statuses))
        write_job(tmp_path, timings, entries=[*findings, heartbeat], ended=ended, **options)
        return render(Snapshot(History(tmp_path), heartbeat.wall_time + age), *size)

    return screen


def render(snapshot, width, height, encoding="utf-8"):
    file = io.TextIOWrapper(io.BytesIO(), encoding)
    console = Console(file=file, width=width, height=height)
    console.print(Screen(snapshot, console, "q quits"))
    file.seek(0)
    return file.read().splitlines()


def rows(lines):
    """Return the table's lines by rank, in the order in which they are shown."""
    below = lines[next(index for index, line in enumerate(lines) if line.startswith("rank  ")) :]
    return {int(line.split()[0]): line for line in below if re.match(r"\d", line)}


def top_rank(lines):
    return next(iter(rows(lines)))


def test_a_straggler_is_listed_first_with_its_finding_and_its_bar(screen):
    lines = screen(
        slow_job(), findings=[STRAGGLER], values={"a": {3: 1}, "loss": {59: 0.25}}, total_steps=1060
    )
    assert lines[0].endswith("| 4 ranks | running")
    assert lines[1:5] == [
        "step 60/1060 | 150 ms/step | ETA 2m30s",
        "loss 0.25 | a 1",
        "",
        "straggler: rank 2 is slow.",
    ]
    assert top_rank(lines) == 2
    assert re.fullmatch(r"2 \* +node-0 +\+5\d ms  d{14,}f+b+o+\.? +1 s  training", rows(lines)[2])
    assert re.search(r" df+b+o+\.{13,} +1 s  training", rows(lines)[0])


@pytest.mark.parametrize("phase", [DATA, FORWARD])
@pytest.mark.parametrize("known", [True, False])
@pytest.mark.parametrize("waits_in", [BACKWARD, OTHER])
def test_waiting_that_is_measured_as_work_does_not_put_a_rank_first(screen, phase, known, waits_in):
    timings = slow_job(phase, ranks=8, waits_in=waits_in, hidden_waits=known)
    assert top_rank(screen(timings)) == 2


def test_the_slowest_pipeline_stage_is_listed_first(screen):
    work = own_work(4, 60)
    work[:, 2:, FORWARD] += 0.04
    work[:, 0, FORWARD] += 0.01
    assert set(list(rows(screen(job(work, stages=list("aabb")))))[:2]) == {2, 3}


def test_only_a_currently_slow_rank_is_listed_above_a_blamed_rank(screen):
    blamed = structs.replace(STRAGGLER, ranks=(0,))
    assert list(rows(screen(slow_job(ranks=30), findings=[blamed])))[:2] == [2, 0]


def test_in_a_stall_the_stuck_rank_is_listed_above_a_waiting_straggler(screen):
    halted = RankStatus([3], "halted", 60, "data", "set.py:41 in load")
    lines = screen(
        slow_job(), RankStatus([0, 1, 2], "waiting", 60, "wait"), halted, findings=[STRAGGLER], idle=9
    )
    assert lines[0].endswith("stalled")
    stall = "No step has finished for 9 s. Rank 3 is at set.py:41 in load, in the data phase, in step 60."
    assert stall in " ".join(lines)
    assert top_rank(lines) == 3
    assert [row.split("1 s  ")[1] for row in rows(lines).values()] == ["in data", *["waiting"] * 3]


def test_a_rank_stuck_in_untimed_code_is_described_as_outside_any_phase(screen):
    lines = screen(slow_job(), RankStatus([1], "halted", 60, "other", "train.py:31"), idle=9)
    assert "Rank 1 is at train.py:31, outside any timed phase, in step 60." in " ".join(lines)
    assert rows(lines)[1].endswith("in untimed code")


@pytest.mark.parametrize(("seconds_over_two_steps", "state"), [(1.25, "running"), (3, "stalled")])
def test_a_step_on_its_way_to_the_record_is_not_a_stall(screen, seconds_over_two_steps, state):
    """A step on a GPU is sent up to a step late, and then waits for a report and for rank 0's next write."""
    timings = slow_job()
    timings.seconds[:] *= 10
    lines = screen(timings, idle=2 * float(timings.wall.max()) + seconds_over_two_steps)
    assert lines[0].endswith(state)


def test_a_pause_shorter_than_two_steps_is_not_a_stall(screen):
    timings = slow_job()
    timings.seconds[:] *= 50
    lines = screen(
        timings, RankStatus([0], "halted", 60, "forward"), RankStatus([2], "waiting", 60, "wait"), idle=5
    )
    assert lines[0].endswith("running")
    assert top_rank(lines) == 2


@pytest.mark.parametrize("state", ["halted", "waiting"])
def test_a_hang_finding_decides_which_ranks_are_shown_as_waiting(screen, state):
    hang = Finding("hang", (3,), "other", 60, 1.0, "rank 3 hangs.")
    others = RankStatus([0, 1, 2], "halted", 60, "forward")
    lines = screen(slow_job(), others, RankStatus([3], state, 60, "other"), findings=[hang], idle=70)
    assert top_rank(lines) == 3
    assert rows(lines)[2].endswith("waiting")


def test_a_silent_rank_has_its_own_heartbeat_age(screen):
    silent = RankStatus([1], "silent", 60, "forward", last_heard=end_time(slow_job()))
    lines = screen(slow_job(), silent, RankStatus([0, 2, 3], "halted", 60, "other"), idle=7)
    assert top_rank(lines) == 1
    assert rows(lines)[1].endswith(" 8 s  silent")


def test_a_dead_rank_is_shown_even_if_no_heartbeat_lists_it(screen):
    lines = screen(slow_job(), findings=[DIED])
    assert lines[0].endswith("lost a rank")
    assert top_rank(lines) == 1
    assert rows(lines)[1].endswith("died")


def test_a_killed_job_is_shown_as_killed_and_has_no_eta(screen):
    lines = screen(slow_job(), age=200, total_steps=100)
    assert lines[0].endswith("killed or frozen")
    assert "ETA" not in lines[1]
    assert lines[3].startswith("No heartbeat for 3m20s, and the run was not closed.")
    assert all(row.endswith("3m20s  unknown") for row in rows(lines).values())


def test_an_ended_run_ignores_the_statuses_in_its_last_heartbeat(screen):
    lines = screen(
        slow_job(), RankStatus([0], "halted", 60, "other"), RankStatus([1], "absent"), ended=True, age=1e6
    )
    assert lines[0].endswith("| ended")
    assert all(row.endswith("-  ended") for row in rows(lines).values())


def test_findings_that_are_over_are_only_counted(screen):
    def recovered(**evidence):
        return Finding("recovered", (), None, 50, 0.0, "over", evidence)

    silent = structs.replace(DIED, evidence={"cause": "silent"})
    hang = Finding("hang", (), None, 20, 1.0, "all wait")
    caught_up = recovered(**{"from": "straggler", "ranks": [2]})
    ended_faults = [STRAGGLER, silent, hang, caught_up, recovered(rank=1), recovered(seconds=70)]
    lines = screen(job(own_work(4, 60)), findings=ended_faults)
    assert lines[3].startswith("No open findings. distlog analyze shows the 3 reported earlier")
    assert "*" not in "".join(rows(lines).values())


def test_a_resumed_run_shows_only_its_new_ranks_and_findings(screen, tmp_path):
    write_job(tmp_path, slow_job(), entries=[STRAGGLER, DIED], ended=False)
    work = own_work(2, 5)
    work[0, :, OTHER] += 30
    lines = screen(job(work, first_step=40), start_step=40)
    assert re.fullmatch(r"step 45 \| 10\d ms/step", lines[1])
    assert lines[3].startswith("No open findings.")
    assert set(rows(lines)) == {0, 1}


def test_a_run_with_no_step_yet_is_shown_as_starting(tmp_path):
    write_job(
        tmp_path,
        slow_job()[:0],
        entries=[Heartbeat(START_TIME + 30, [RankStatus([3], "absent")])],
        ended=False,
    )
    lines = render(Snapshot(History(tmp_path), START_TIME + 31), 80, 24)
    assert lines[0].endswith("starting")
    assert [row.split("  ")[-1] for row in rows(lines).values()] == ["not joined", *["starting"] * 3]


def test_a_crowded_screen_fits_any_size_and_encoding_and_escapes_user_text(tmp_path):
    name = "[red]模型\t\x1b[2J\n" * 9
    timings = slow_job(ranks=1000)[-3:]
    info = {rank: structs.replace(rank_info, host=name) for rank, rank_info in timings.info.items()}
    timings = replace(timings, info=info, phases=(name, "a", "b", *timings.phases[3:]))
    findings = [Finding("nonfinite", (), None, 58, 0.0, name * 3, {"key": key}) for key in range(30)]
    values = {f"{name}{index}": {59: np.pi} for index in range(99)}
    write_job(folder := tmp_path / ("模型" * 40), timings, values=values, entries=findings)
    snapshot = Snapshot(History(folder), START_TIME)
    for width, height, encoding in (
        (80, 24, "utf-8"),
        (80, 24, "ascii"),
        (200, 60, "utf-8"),
        (40, 12, "utf-8"),
    ):
        lines = render(snapshot, width, height, encoding)
        assert len(lines) <= height
        assert max(map(cell_len, lines)) <= width
        assert not re.search("[\t\x1b]", "".join(lines))
        assert "[red]" in "".join(lines)
        assert lines[0].endswith("1000 ranks | ended")
        assert top_rank(lines) == 2
        assert f"and {1000 - len(rows(lines))} more: all ended" in lines
    assert [len(line) for line in render(snapshot, 3, 2)] == [3, 3]


def test_top_prints_one_screen_without_a_terminal(tmp_path):
    result = command("top", write_run(tmp_path, steps=60, straggler=(3, 5), ended=False))
    assert (result.exit_code, result.stderr) == (0, "")
    assert top_rank(result.stdout.splitlines()) == 3
    assert "\x1b" not in result.stdout


@pytest.mark.parametrize("quit_with", [b"\x03", b"q", pytest.param(signal.SIGTERM, marks=pytest.mark.slow)])
def test_quitting_restores_the_terminal(tmp_path, quit_with):
    write_run(tmp_path, steps=5, ended=False)
    with in_terminal("top", tmp_path) as terminal:
        terminal.wait_for("quits")
        assert not terminal.echoes
        (terminal.type if isinstance(quit_with, bytes) else terminal.process.send_signal)(quit_with)
        assert terminal.exit_status() == 0
        assert terminal.echoes
        assert not terminal.screen.cursor.hidden
        assert terminal.output.count(ENTER_SCREEN) == terminal.output.count(LEAVE_SCREEN) == 1
        assert len(rows(terminal.lines())) == 4


def test_a_thousand_ranks_are_redrawn_on_resize_without_colour_in_an_ascii_locale(tmp_path):
    write_run(tmp_path, ranks=1000, steps=5, straggler=(777, 0), ended=False)
    with in_terminal("top", tmp_path, env={"NO_COLOR": "1", "LC_ALL": "C"}) as terminal:
        for columns, height in (80, 24), (120, 40), (60, 15):
            terminal.resize(columns, height)
            eventually(lambda: "quits" in terminal.lines()[-1] and "1000 ranks" in terminal.lines()[0])
            assert top_rank(terminal.lines()) == 777
            assert len(rows(terminal.lines())[777]) >= columns - 1
        assert terminal.output.isascii()
        assert not re.search(rb"\x1b\[(\d+;)*[34]\d[;m]", terminal.output)


def train_under_control(rank, folder, control):
    """Train with slow data on rank 1, which hangs while `control.hang` exists, until `control.end` does."""
    run = distlog.init(folder, total_steps=10_000, hang_after=3)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    run.watch(model)
    ending = torch.zeros(1)
    while not ending:
        with run.phase("data"):
            time.sleep(0.05 if rank == 1 else 0.001)
            while rank == 1 and control.with_suffix(".hang").exists():
                time.sleep(0.5)
        model(torch.ones(2)).sum().backward()
        run.log({"loss": 0.5})
        ending[0] = control.with_suffix(".end").exists() or run.current_step > 1000
        torch.distributed.all_reduce(ending)
        run.step()
    run.close()


@pytest.mark.slow
def test_top_follows_a_real_job_through_a_straggler_a_hang_and_its_end(tmp_path):
    folder, control = tmp_path / "run", tmp_path / "control"
    with ThreadPoolExecutor() as pool:
        training = pool.submit(run_ranks, 3, train_under_control, folder, control, timeout=90)
        try:
            eventually(lambda: (folder / "train.log").exists(), timeout=60)
            with in_terminal("top", folder) as terminal:
                lines = terminal.wait_for("running", "ETA", "loss 0.5", "straggler: rank 1")
                assert re.fullmatch(r"1 \* .* d{20,}.* \d s  training", next(iter(rows(lines).values())))
                control.with_suffix(".hang").touch()
                lines = terminal.wait_for("stalled", "hang: ", "s  in data", "s  waiting")
                assert top_rank(lines) == 1
                control.with_suffix(".end").touch()
                control.with_suffix(".hang").unlink()
                assert terminal.exit_status() == 0
                assert terminal.lines()[0].endswith("3 ranks | ended")
                assert "hang: " not in "".join(terminal.lines())
        finally:
            control.with_suffix(".end").touch()
            control.with_suffix(".hang").unlink(missing_ok=True)
    training.result()
