"""Media through the public calls, from the call to `distlog.read` and a user's sink."""

import io
import os
import signal
import threading
import time

import numpy as np
import pytest
import torch
import torch.distributed as dist
from PIL import Image
from torch.distributed.tensor import DTensor, Replicate, Shard, init_device_mesh

import distlog
from distlog.collector import media_groups
from distlog.meters.media import image
from distlog.record.files import RecordError
from distlog.record.history import History
from distlog.sinks import Media, Scalars, Start
from distlog.transport import media, tree
from distlog.worker import media_queue
from tests.compatibility.job import ListSink
from tests.faults.test_uneven_ranks import internal_warnings
from tests.processes import override, run_ranks
from tests.runs import eventually, points


def texts(folder, name="x"):
    return [(item.step, item.text) for item in distlog.read(folder).media(name)]


def noise(seed, side):
    return np.random.default_rng(seed).integers(0, 256, (side, side, 3), np.uint8)


def pixels(item):
    return np.asarray(Image.open(io.BytesIO(item.content)))


def log_every_kind(rank, folder):
    override(media_groups, "HOLD_SECONDS", 60)  # so that no rank is late on a slow machine
    mesh, sink = init_device_mesh("cpu", (3,)), ListSink()
    with distlog.init(folder, sinks=[sink], every=10) as run:
        with pytest.raises(ValueError, match="full_tensor"):
            run.image("sharded", DTensor.from_local(torch.ones(2, 2), mesh, [Shard(0)]))
        for _ in range(2):
            run.image("own", noise(rank, 400))
            run.image("same", DTensor.from_local(torch.ones(2, 2), mesh, [Replicate()]))
            for batch in range(2):
                run.table("rows", {"rank": rank, "id": torch.arange(2) + 2 * batch})
            run.step()
        run.all_reduce()
        if rank == 2:  # after the last step, and perhaps after rank 0 has begun to close
            run.audio("last", torch.zeros(300_000), 8000)
            run.text("empty", "")
    return [entry for entry in sink.entries if isinstance(entry, Media)]


def test_the_media_of_three_ranks_reaches_the_record_and_a_sink(tmp_path):
    in_sink = run_ranks(3, log_every_kind, tmp_path)[0]
    run = distlog.read(tmp_path)
    kinds = {"empty": "text", "last": "audio", "own": "image", "rows": "table", "same": "image"}
    assert run.media_names == kinds
    assert [(item.step, item.index, item.ranks) for item in run.media("own")] == [
        (step, rank, (rank,)) for step in range(2) for rank in range(3)
    ]
    assert all(np.array_equal(pixels(item), noise(item.index, 400)) for item in run.media("own"))
    assert [item.ranks for item in run.media("same")] == [(0, 1, 2)] * 2
    assert run.media("rows")[-1].rows == [[rank, id] for rank in range(3) for id in range(4)]
    assert [(item.step, item.ranks, item.rate) for item in run.media("last")] == [(2, (2,), 8000)]
    assert texts(tmp_path, "empty") == [(2, "")]
    for name in run.media_names:
        stored = {(item.step, item.content) for item in run.media(name)}
        assert {(item.step, item.content) for item in in_sink if item.name == name} >= stored
    assert internal_warnings(tmp_path) == []
    assert (tmp_path / "record/000001.media").stat().st_size < 3 * 500_000 + 700_000  # each is stored once


def overtake_a_large_image(rank, folder):
    override(media, "RANK_WINDOW_BYTES", 16)  # as on a link that needs minutes for the image
    with distlog.init(folder) as run:
        if rank == 1:
            run.image("large", noise(0, 1500))
            eventually(lambda: run._recorder().channel.media_progress)
        for _ in range(3):
            run.log({"x": rank})
            assert run.all_reduce(timeout=30) == {"x": 0.5}
            run.step()
        if rank == 0:
            eventually(lambda: len(points(folder).get("x", ())) == 3)
            assert distlog.read(folder).media_names == {}
            override(media, "RANK_WINDOW_BYTES", 256 << 10)
        dist.barrier()


def test_values_and_all_reduce_overtake_an_item_that_is_on_its_way(tmp_path):
    run_ranks(2, overtake_a_large_image, tmp_path)
    assert np.array_equal(pixels(*distlog.read(tmp_path).media("large")), noise(0, 1500))


def lose_the_leader(rank, folder, fault):
    override(tree, "FAN_IN", 2)  # rank 3 reports to rank 2
    override(media, "RANK_WINDOW_BYTES", 16)
    marker = folder.with_name("failed")
    with distlog.init(folder) as run:
        channel = run._recorder().channel
        if rank == 3:
            run.image("large", noise(3, 600))
            eventually(lambda: channel.media_progress)
            assert run.flush(0.1) is False
            marker.with_name("sending").touch()
        if rank == 2:
            eventually(marker.with_name("sending").exists)
            marker.write_text(str(os.getpid()))
            os.kill(os.getpid(), fault)
        eventually(lambda: marker.exists() and marker.read_text())
        override(media, "RANK_WINDOW_BYTES", 64 << 10)
        eventually(lambda: run.log({"alive": 1}) or distlog.read(folder).media_names, timeout=50)
        if rank == 3 and fault == signal.SIGSTOP:
            os.kill(int(marker.read_text()), signal.SIGCONT)


@pytest.mark.slow
@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["dies", "freezes"])
def test_an_item_survives_the_loss_of_its_leader(tmp_path, fault):
    run_ranks(4, lose_the_leader, tmp_path / "run", fault, process_group=False, timeout=100)
    assert np.array_equal(pixels(*distlog.read(tmp_path / "run").media("large")), noise(3, 600))


def test_a_sink_gets_values_before_the_media_that_waits_for_it(tmp_path):
    class BlockedSink(ListSink):
        may_continue = threading.Event()

        def write(self, entries):
            super().write(entries)
            if isinstance(entries[0], Media):
                self.may_continue.wait(60)

    with distlog.init(tmp_path, sinks=[sink := BlockedSink()]) as run:
        for number in range(3):
            run.text("x", str(number))
        run.step()
        eventually(lambda: any(isinstance(entry, Media) for entry in sink.entries))
        for key in ("loss", "later"):  # once the second is stored, the first is in every sink's queue
            run.log({key: 1})
            run.step()
            eventually(lambda: run.flush(0.05) or key in points(tmp_path))  # noqa: B023
        sink.may_continue.set()
    assert isinstance(sink.entries[0], Start)
    wanted = [e for e in sink.entries if isinstance(e, Media) or (type(e) is Scalars and "loss" in e.values)]
    assert [getattr(entry, "text", "loss") for entry in wanted] == ["0", "loss", "1", "2"]


def test_encoding_holds_up_neither_training_nor_values_and_its_queue_is_bounded(tmp_path, monkeypatch):
    may_encode, encode = threading.Event(), image._encode
    monkeypatch.setattr(image, "_encode", lambda copies: may_encode.wait(60) and encode(copies))
    monkeypatch.setattr(media_queue, "MAX_QUEUED_ITEMS", 3)
    with distlog.init(tmp_path) as run:
        for step in range(5):
            run.image("x", noise(step, 2))
            run.log({"loss": step})
            assert run.all_reduce() == {"loss": step}
            run.step()
        may_encode.set()
    assert [item.step for item in distlog.read(tmp_path).media("x")] == [0, 1, 2]
    first, total = internal_warnings(tmp_path)
    assert "'x' was not logged, because media is logged faster than it can be sent" in first
    assert "2 media items of rank 0 could not be logged" in total


@pytest.mark.slow
def test_a_close_that_waits_for_the_encoder_neither_gives_up_nor_counts_as_a_hang(tmp_path, monkeypatch):
    encode = image._encode
    monkeypatch.setattr(image, "_encode", lambda copies: time.sleep(6) or encode(copies))
    run = distlog.init(tmp_path, hang_after=3)
    run.image("x", noise(0, 2))
    run.close(timeout=1)
    assert len(distlog.read(tmp_path).media("x")) == 1
    assert "hang" not in [finding.kind for finding in distlog.read(tmp_path).findings]


def test_a_size_or_a_count_over_its_limit_warns_and_does_not_raise(tmp_path):
    with distlog.init(tmp_path) as run:
        run.text("x", "a" * 1_000_001)
        for number in range(102):
            run.text("x", str(number))
    assert texts(tmp_path) == [(0, str(number)) for number in range(100)]
    size, count, total = internal_warnings(tmp_path)
    assert "more than 1,000,000 characters" in size
    assert "over 100 times in one step" in count
    assert "3 media items" in total


def test_media_is_stored_before_its_step_ends_and_when_an_exception_ends_the_run(tmp_path):
    def train():
        with distlog.init(tmp_path) as run:
            run.text("x", "open")
            assert run.flush()
            assert texts(tmp_path) == [(0, "open")]
            run.text("x", "bad batch")
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        train()
    assert texts(tmp_path) == [(0, "open"), (0, "bad batch")]


@pytest.fixture
def resumed(tmp_path):
    for attempt, (start_step, steps) in enumerate([(None, 4), (2, 1)]):
        with distlog.init(tmp_path, start_step=start_step) as run:
            for _ in range(steps):
                run.text("x" if run.current_step < 3 else "replaced", f"attempt {attempt}")
                run.log({"loss": 1})
                run.step()
    return tmp_path


def test_a_resume_replaces_media_from_its_start_step(resumed):
    assert texts(resumed) == [(0, "attempt 0"), (1, "attempt 0"), (2, "attempt 1")]
    with pytest.raises(KeyError, match="no media named 'replaced'; the run has: x"):
        distlog.read(resumed).media("replaced")


def test_a_file_of_media_is_read_only_when_it_is_needed(resumed):
    index, contents = resumed / "record/000002.media-index", resumed / "record/000001.media"
    contents.write_bytes(contents.read_bytes().replace(b"attempt", b"damaged"))
    items = History(resumed).media("x")
    assert (items.steps, items.sizes, items[2].text) == ([0, 1, 2], [9] * 3, "attempt 1")
    with pytest.raises(RecordError, match="damaged"):
        items[0]
    index.write_bytes(index.read_bytes()[:-1])  # as after a kill
    assert History(resumed).media("x").steps == [0, 1]
    index.write_bytes(b"damaged")
    assert len(points(resumed)["loss"]) == 3


def test_a_disabled_run_takes_media_and_writes_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("DISTLOG_DISABLE", "1")
    with distlog.init(tmp_path) as run:
        run.image("x", noise(0, 2))
    assert not [*tmp_path.iterdir()]
