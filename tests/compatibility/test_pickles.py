"""Objects that a release pickled still load and work. A pickle holds the module and name of each class."""

import math

import pytest
import torch

import distlog
from distlog import sinks
from tests.compatibility.released import SAMPLES, unpickle


def load(name, samples):
    loaded = unpickle(name, samples)
    assert isinstance(loaded, getattr(distlog, name))
    return loaded


@pytest.mark.parametrize("watcher", ["run", "profiler"])
def test_a_watched_model_trains_and_can_be_watched_and_saved_again(samples, watcher, tmp_path):
    model = torch.load(samples / f"model-watched-by-{watcher}.pt", weights_only=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    with distlog.init(tmp_path / "run") as run:
        run.watch(model, optimizer)
        output = model(torch.ones(2))
        output.backward()
        optimizer.step()
        run.step()
        torch.save(model, tmp_path / "again.pt")
    assert output.item() == 6
    assert torch.load(tmp_path / "again.pt", weights_only=False)(torch.ones(2)).item() == 4.5
    assert distlog.read(tmp_path / "run").timings.phase("forward")[0, 0] > 0


def test_average_meter(samples):
    meter = load("AverageMeter", samples)
    assert (meter.val, meter.sum, meter.count, meter.avg) == (5, 16, 4, 4)
    meter.update(torch.tensor(9.0))
    assert (meter.avg, meter.all_reduce().avg, str(meter)) == (5, 5, "9.0000 (5.0000)")


def test_time_meter(samples):
    meter = load("TimeMeter", samples)
    assert (list(meter.vals), meter.i, meter.mu) == ([1, 5], 2, 3)
    meter.update(6.0)
    meter.update(7.0)
    assert (list(meter.vals), meter.mu) == ([7, 5, 6], 6)


def test_statistic_meter(samples):
    meter = load("StatisticMeter", samples)
    assert (meter.mu.avg, meter.med.avg, meter.min.avg, meter.max.avg) == (3, 3, 2, 4)
    meter.update([8.0, 9.0, 10.0])
    assert (meter.mu.avg, meter.max.val) == (5, 10)


def test_log_collector(samples):
    collector = load("LogCollector", samples)
    collector.update("loss", 9.0, 1)
    collector.update("weights", [8.0, 9.0, 10.0])
    assert (collector.meters["loss"].avg, collector.meters["weights"].mu.avg) == (5, 5)
    assert "loss" in str(collector)
    assert "weights" not in str(collector)


def test_metric_tracker(samples):
    tracker = load("MetricTracker", samples)
    tracker.update("loss", math.nan)
    tracker.update("loss", 9.0)
    assert tracker.result() == {"loss": 5, "unused": 0}


def test_profiler(samples):
    profiler = load("Profiler", samples)
    assert (profiler.meters["data"].mu, len(profiler.times["forward"])) == (2, 1)
    profiler.tic()
    profiler.toc("data")
    profiler.end()
    assert [len(profiler.meters[name].vals) for name in ("data", "forward")] == [2, 1]
    with profiler.phase("augment"):
        assert list(profiler.iterate([1, 2])) == [1, 2]


def test_a_timed_iterable(samples):
    assert list(unpickle("iterate", samples)) == [1, 2, 3]


def test_dict_wrapper(samples):
    options = load("DictWrapper", samples)
    options.epochs = 3
    assert (options.lr, options.absent, options.d) == (0.1, None, {"lr": 0.1, "epochs": 3})


def test_eval_sampler(samples):
    sampler = load("EvalSampler", samples)
    assert (list(sampler), len(sampler)) == ([1, 3], 2)


def test_tbx_wrapper(samples, tmp_path):
    wrapper = load("TBXWrapper", samples)
    wrapper.configure(tmp_path)
    wrapper.log_value("loss", 0.5, 7)
    wrapper.close()
    assert [point[:2] for point in distlog.read(tmp_path).scalar("loss")] == [(7, 0.5)]


@pytest.mark.parametrize("name", ["checkpoint.pth.tar", "model_best.pth.tar"])
def test_a_checkpoint_resumes_and_a_new_one_has_its_keys(samples, name, tmp_path):
    state = torch.load(samples / "checkpoints" / name, weights_only=True)
    assert (state["best_prec1"], state["epoch"], state["niters"], state["opt"]["lr"]) == (0.25, 3, 30, 0.5)
    model, gvar = torch.nn.Sequential(torch.nn.Linear(2, 1)), torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    for owner, key in (model, "model"), (optimizer, "optimizer"), (gvar, "gvar"):
        owner.load_state_dict(state[key])
    model(torch.ones(2)).backward()
    optimizer.step()
    assert model(torch.ones(2)).item() == 2.25  # with the saved momentum

    save, optimizer.epoch, optimizer.niters = load("SaveCheckpoint", samples), 4, 40
    save(model, 0.5, {"logger_name": tmp_path}, optimizer, gvar=gvar)
    assert (save.best_prec1, (tmp_path / "model_best.pth.tar").exists()) == (0.25, False)
    save(model, 0.125, {"logger_name": tmp_path}, optimizer, gvar=gvar)
    again = torch.load(tmp_path / name, weights_only=True)
    assert again.keys() >= state.keys()
    assert again["best_prec1"] == 0.125


def test_the_entries_that_a_sink_got(samples):
    entries = unpickle("sink-entries", samples)

    def of(kind):
        return [entry for entry in entries if isinstance(entry, kind)]

    (start,) = of(sinks.Start)
    assert (start.world_size, start.start_step, start.total_steps, start.config["lr"]) == (2, 0, 100, 0.1)
    values = {key: value for entry in of(sinks.Scalars) for key, value in entry.values.items()}
    assert (values["loss"], values["tokens"]) == (4, 32)
    assert values["throughput/tokens_per_s"] > 0
    weights = of(sinks.Histograms)[0].values["weights"]
    assert (weights.min, weights.max, weights.num, weights.sum, weights.sum_squares) == (1, 3, 4, 8, 18)
    assert [count for _, count in weights.buckets() if count] == [1, 2, 1]
    lines = {line.text: tuple(line.ranks) for line in of(sinks.Line)}
    assert (lines["héllo from rank 0"], lines["héllo from rank 1"]) == ((), (1,))
    assert {one.kind: one.ranks for one in of(sinks.Finding)}["hang"] == (1,)


def test_the_members_of_a_read_run(samples):
    run = distlog.read(samples / "run")
    assert unpickle("read-scalar", samples) == run.scalar("loss")
    assert unpickle("read-findings", samples) == run.findings
    assert [(one.rank, one.step, one.wall_time, one.values) for one in unpickle("read-samples", samples)] == [
        (one.rank, one.step, one.wall_time, one.values) for one in run.samples
    ]
    old, new = unpickle("read-timings", samples), run.timings
    assert (old.steps, old.ranks, old.phases) == (new.steps, new.ranks, new.phases)
    assert old.phase("data")[:38].tolist() == new.phase("data")[:38].tolist()
    assert old.wall[:38].tolist() == new.wall[:38].tolist()


def test_the_objects_that_release_0_2_0_added():
    samples = SAMPLES.with_name("0.2.0")
    assert isinstance(unpickle("WebhookSink", samples), sinks.WebhookSink)
    update, table = (unpickle(name, samples) for name in ("ConfigUpdate", "Media"))
    assert (update.step, update.values) == (0, {"lr": 0.5})
    assert (table.name, table.columns, table.rows) == ("answers", ["label", "score"], [["cat", 0.5]])


@pytest.mark.parametrize("name", ["MLflowSink", "WandbSink"])
def test_a_tracker_sink_loads_and_closes(samples, name):
    sink = unpickle(name, samples)
    assert isinstance(sink, getattr(sinks, name))
    sink.write([])
    sink.close()


@pytest.fixture
def framework_folder(tmp_path, monkeypatch):
    """Where the pickled objects log. They were made for /runs/tiny, with the config lr=0.1."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DISTLOG_DIR", str(tmp_path))
    return tmp_path / "runs/tiny"


def logged(folder, key):
    run = distlog.read(folder)
    assert run.config["lr"] == 0.1
    return [point[:2] for point in run.scalar(key)]


def test_the_lightning_logger_and_callback(samples, framework_folder):
    lightning = pytest.importorskip("lightning")

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)

        def training_step(self, batch):
            self.log("loss", batch.mean())
            return self.layer(batch).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    trainer = lightning.Trainer(
        logger=unpickle("lightning-DistlogLogger", samples),
        callbacks=[unpickle("lightning-DistlogCallback", samples)],
        accelerator="cpu",
        max_epochs=1,
        log_every_n_steps=1,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
    )
    trainer.fit(Module(), torch.utils.data.DataLoader(torch.tensor([[2.0], [3.0]])))
    assert logged(framework_folder, "loss") == [(0, 2), (1, 3)]


def test_the_transformers_callback(samples, framework_folder):
    transformers = pytest.importorskip("transformers")
    callback = unpickle("transformers-DistlogCallback", samples)
    arguments = transformers.TrainingArguments("output", use_cpu=True, report_to=[])
    state, control = transformers.TrainerState(), transformers.TrainerControl()
    callback.on_log(arguments, state, control, logs={"eval_loss": 2.0}, model=torch.nn.Linear(1, 1))
    callback.close()
    assert logged(framework_folder, "eval/loss") == [(0, 2)]


def test_the_accelerate_tracker_and_its_checkpoint_state(samples, framework_folder):
    pytest.importorskip("accelerate")
    tracker = unpickle("accelerate-DistlogTracker", samples)
    try:
        # As the release's `state_dict` gave it. Lightning's and transformers' checkpoints hold the same.
        tracker.load_state_dict({"dir": "/runs/tiny", "folder": "/runs/tiny-2", "step": 7})
        tracker.log({"loss": 2.0})
    finally:
        tracker.finish()
    assert logged(framework_folder.with_name("tiny-2"), "loss") == [(7, 2)]
