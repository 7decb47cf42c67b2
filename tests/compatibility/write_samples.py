"""Writes the samples of one release. Run it once, from the root of a checkout of that release:

    python -m tests.compatibility.write_samples tests/compatibility/samples/<version>

Existing samples are never written again: they stand for the files that users already have.
"""

import os
import pickle
import platform
import shutil
import socket
import sys
import sysconfig
from argparse import Namespace
from pathlib import Path

import msgspec
import torch

import distlog
from distlog import sinks
from tests.compatibility import job
from tests.compatibility.released import OFFLINE
from tests.processes import ROOT, run_ranks

# The record holds the run's absolute path, so the job runs in a folder that says nothing about the machine.
WORK = Path("/tmp/distlog-sample")
PREFIXES = [sysconfig.get_path("purelib"), sysconfig.get_path("stdlib"), str(ROOT)]


def shortened(value):
    if isinstance(value, dict):
        return {key: shortened(item) for key, item in value.items()}
    if isinstance(value, list):
        return [shortened(item) for item in value]
    for prefix in PREFIXES if isinstance(value, str) else ():
        value = value.replace(prefix + os.sep, "")
    return value


def anonymous(rank, function, *args):
    """Hide the host, and shorten the paths in stacks and tracebacks as the ranks encode their reports."""
    encode, decode = msgspec.msgpack.encode, msgspec.msgpack.decode
    msgspec.msgpack.encode = lambda value, **options: encode(shortened(decode(encode(value, **options))))
    socket.gethostname = lambda: f"node-{rank}"
    platform.release = lambda: "0"
    sys.argv, sys.orig_argv = ["job.py"], ["python", "job.py"]
    os.chdir(WORK)
    function(rank, *args)


def write_run(target):
    run_ranks(2, anonymous, job.first_attempt, WORK / "run", 40, 0.1)
    run_ranks(2, anonymous, job.second_attempt, WORK / "run", 38, 44)
    shutil.copytree(WORK / "run", target / "run")


def small_model():
    model = torch.nn.Sequential(torch.nn.Linear(2, 1))
    model.load_state_dict({"0.weight": torch.tensor([[1.0, 2.0]]), "0.bias": torch.tensor([3.0])})
    return model, torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.5)


def write_models(target):
    with distlog.init(WORK / "models") as run:
        for name, watcher in {"run": run, "profiler": distlog.Profiler()}.items():
            model, optimizer = small_model()
            watcher.watch(model, optimizer)
            model(torch.ones(2)).sum().backward()
            optimizer.zero_grad()
            torch.save(model, target / f"model-watched-by-{name}.pt")


def write_checkpoint(target):
    model, optimizer = small_model()
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    optimizer.epoch, optimizer.niters = 3, 30
    save, gvar = distlog.SaveCheckpoint(mode="min"), torch.nn.Linear(1, 1)
    save(model, 0.25, Namespace(logger_name="checkpoints", lr=0.5), optimizer, gvar=gvar)
    shutil.copytree("checkpoints", target / "checkpoints")
    return save


def classic_objects():
    average, times, statistic = distlog.AverageMeter(), distlog.TimeMeter(k=3), distlog.StatisticMeter()
    collector = distlog.LogCollector(distlog.DictWrapper({"log_keys": "loss"}))
    tracker, profiler = distlog.MetricTracker(["loss", "unused"]), distlog.Profiler(k=3)
    for value, n in (1.0, 1), (5.0, 3):
        average.update(torch.tensor(value), n)
        times.update(value)
        statistic.update([value - 1, value, value + 1])
        collector.update("loss", value, n)
        collector.update("weights", [value - 1, value, value + 1])
        tracker.update("loss", value, n)
    profiler.tic()
    profiler.toc("data")
    profiler.end()
    profiler.meters["data"].reset()
    profiler.meters["data"].update(2.0)
    profiler.toc("forward")
    options, sampler = distlog.DictWrapper({"lr": 0.1}), distlog.EvalSampler(range(5), 2, 1)
    return [average, times, statistic, collector, tracker, profiler, options, sampler, distlog.TBXWrapper()]


def media_entries():
    sink = job.ListSink()
    with distlog.init(WORK / "media", sinks=[sink]) as run:
        run.update_config({"lr": 0.5})
        run.table("answers", [{"label": "cat", "score": 0.5}])
        run.step()
    return [entry for entry in sink.entries if isinstance(entry, sinks.ConfigUpdate | sinks.Media)]


def optional_objects():
    from distlog.integrations import accelerate, lightning, transformers

    return {
        "MLflowSink": sinks.MLflowSink(run_name="tiny"),
        "WandbSink": sinks.WandbSink(project="tiny"),
        "WebhookSink": sinks.WebhookSink("http://127.0.0.1:1/hook"),
        "lightning-DistlogLogger": lightning.DistlogLogger("/runs/tiny", config={"lr": 0.1}),
        "lightning-DistlogCallback": lightning.DistlogCallback(),
        "transformers-DistlogCallback": transformers.DistlogCallback("/runs/tiny", config={"lr": 0.1}),
        "accelerate-DistlogTracker": accelerate.DistlogTracker("/runs/tiny", config={"lr": 0.1}),
    }


def write_pickles(target):
    run = distlog.read(WORK / "run")  # cannot be pickled itself, but its members can
    entries = pickle.loads((WORK / "entries.pickle").read_bytes())
    # All types that a sink gets, with few of the many points.
    entries = [one for one in entries if not isinstance(one, sinks.Scalars) or one.step == 1]
    by_type = [*classic_objects(), *media_entries(), write_checkpoint(target)]
    objects = {type(one).__name__: one for one in by_type}
    objects |= {"sink-entries": entries, "read-scalar": run.scalar("loss")}
    objects |= {f"read-{name}": getattr(run, name) for name in ("findings", "timings", "samples")}
    objects["iterate"] = distlog.Profiler().iterate([1, 2, 3])
    (target / "pickles").mkdir()
    for name, value in (objects | optional_objects()).items():
        (target / "pickles" / f"{name}.pickle").write_bytes(pickle.dumps(value, protocol=4))


def check_anonymous(target):
    private = [str(ROOT), sys.prefix, sysconfig.get_path("stdlib"), f"({socket.gethostname()})"]
    for path in target.rglob("*"):
        found = [text for text in private if path.is_file() and text.encode() in path.read_bytes()]
        assert not found, f"{path} holds {found}"


def main(target):
    target.mkdir(parents=True)
    WORK.mkdir()
    os.environ.update(OFFLINE)
    try:
        write_run(target)
        os.chdir(WORK)
        write_models(target)
        write_pickles(target)
    finally:
        os.chdir(ROOT)
        shutil.rmtree(WORK)
    check_anonymous(target)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
