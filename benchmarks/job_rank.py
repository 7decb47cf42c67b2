"""One rank of the job that benchmarks/job.py starts and describes."""

import contextlib
import itertools
import json
import statistics
import sys
import threading
import time
from collections import Counter, defaultdict, deque
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import psutil
import torch
import torch.distributed as dist
from tensorboardX import SummaryWriter
from torch.nn.parallel import DistributedDataParallel

import distlog
from benchmarks.job import GLOBAL_PATCHES, STEP_SECONDS
from distlog.utils import torch_internals

KEYS = [f"metric_{index}" for index in range(20)]
WIDTH = 16
MODULE_CALL = torch.nn.Module.__call__  # before any tool has patched it
WARM_UP_STEPS = 650  # distlog samples and reports more often at the start of a run


class Trainer:
    def __init__(self):
        self.layer_class = type("Layer", (torch.nn.Linear,), {})  # see `without_global_patches`
        layers = [self.layer_class(WIDTH, WIDTH) for _ in range(150)]
        for layer in layers:
            torch.nn.init.orthogonal_(layer.weight)  # or the gradients shrink to denormals, which are slow
        self.model = DistributedDataParallel(torch.nn.Sequential(*layers))
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1e-6, foreach=True)
        self.batch = torch.randn(256, WIDTH)

    def step(self, batch=None):
        loss = self.model(self.batch if batch is None else batch).square().mean()
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return {key: loss * index for index, key in enumerate(KEYS)}


def fit_the_batch(trainers):
    """Scale the batch until a step takes `STEP_SECONDS`, judging by the least disturbed, fastest steps."""
    for _ in range(8):
        seconds = torch.tensor(sorted(durations(trainers[0].step, 8) + durations(trainers[1].step, 8))[2])
        dist.all_reduce(seconds, dist.ReduceOp.MIN)
        rows = round(len(trainers[0].batch) * (STEP_SECONDS / seconds.item()) ** 2)
        trainers[0].batch = trainers[1].batch = torch.randn(max(rows, 1), WIDTH)


@contextlib.contextmanager
def with_distlog(trainer):
    with distlog.init("run") as run:
        run.watch(trainer.model, trainer.optimizer)
        batches = iter(run.iterate(itertools.repeat(trainer.batch)))

        def step():
            run.log(trainer.step(next(batches)), n=len(trainer.batch))
            run.step()

        yield step
    check_record(run)


@contextlib.contextmanager
def with_traceml(trainer):
    import traceml_ai

    def step():
        with traceml_ai.trace_step(trainer.model):
            trainer.step()

    traceml_ai.init(on_missing_aggregator="raise")
    yield step


@contextlib.contextmanager
def with_the_floor(trainer):
    """Note the time at each change of phase, read the values, and keep a gloo device that sends nothing."""
    times = deque(maxlen=16)

    def note(*_):
        times.append(time.perf_counter())

    def after_forward(_module, _inputs, output):
        note()
        torch_internals.register_first_gradient_hook(output, note)

    def before_ddp_waits():
        note()
        torch_internals.after_backward_pass(note)

    def step():
        note()
        list(map(torch.Tensor.tolist, trainer.step().values()))

    last_parameter = trainer.model.module[0].weight  # in the order of the backward pass
    handle = last_parameter.register_hook(lambda _: torch_internals.after_backward_pass(before_ddp_waits))
    device = torch_internals.gloo_device(None)
    with (
        trainer.model.register_forward_pre_hook(note),
        trainer.model.register_forward_hook(after_forward),
        trainer.optimizer.register_step_pre_hook(note),
        trainer.optimizer.register_step_post_hook(note),
    ):
        yield step
    torch_internals.remove_gradient_hook(last_parameter, handle)
    del device


def without_global_patches(trainer):
    """Keep a trainer from the patches of a tool that starts later. Return a function that ends this.

    TraceML wraps the call of every module, and distlog hooks every DDP reducer.
    """
    reducer = trainer.model.reducer
    methods = {name: getattr(reducer, name) for name in dir(reducer) if not name.startswith("__")}
    trainer.model.reducer, trainer.layer_class.__call__ = SimpleNamespace(**methods), MODULE_CALL

    def expose():
        trainer.model.reducer = reducer
        del trainer.layer_class.__call__

    return expose


def check_record(run):
    if run.rank == 0:
        stored = distlog.read(run.dir)
        assert all(len(stored.scalar(key)) == run.current_step for key in KEYS)
        assert stored.timings.ranks == (0, 1)


def durations(step, count, clock=time.perf_counter):
    times = [clock()]
    for _ in range(count):
        step()
        times.append(clock())
    return [end - start for start, end in itertools.pairwise(times)]


def thread_ids():
    return {thread.id for thread in psutil.Process().threads()}


def cpu_seconds(task):
    return int((task / "schedstat").read_text().split()[0]) / 1e9


def cpu_by_thread():
    """Seconds so far, by native id and name. On rank 0, TraceML's aggregator counts as one more thread."""
    names = {thread.native_id: thread.name for thread in threading.enumerate()}
    seconds = Counter()
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):  # it has just ended
            name = names.get(int(task.name)) or f"{(task / 'comm').read_text().strip()} (native)"
            seconds[int(task.name), name] = cpu_seconds(task)
    if dist.get_rank() == 0 and "traceml_ai" in sys.modules:
        children = psutil.Process().parent().parent().children()
        [aggregator] = (child for child in children if "aggregator_main" in " ".join(child.cmdline()))
        tasks = Path(f"/proc/{aggregator.pid}/task").iterdir()
        seconds[aggregator.pid, "aggregator (a process)"] = sum(map(cpu_seconds, tasks))
    return seconds


def extra_seconds(step, plain_step, count):
    """Return the median CPU time by which a step exceeds the plain step after it."""
    turns = itertools.cycle([step, plain_step])
    times = durations(lambda: next(turns)(), 2 * count, time.thread_time)
    return statistics.median(a - b for a, b in zip(times[::2], times[1::2], strict=True))


def everything_on(tool, trainers, steps, own_threads):
    cpu = defaultdict(float)
    for trainer, plain in trainers, trainers[::-1]:
        expose = without_global_patches(plain)
        with tool(trainer) as step:
            durations(step, WARM_UP_STEPS)
            before = cpu_by_thread()
            durations(step, steps)
            for (thread, name), seconds in (cpu_by_thread() - before).items():
                if thread not in own_threads:
                    cpu[name] += seconds / (2 * steps)
            whole = extra_seconds(step, plain.step, steps)
            expose()
            without_patches = extra_seconds(step, plain.step, steps)
            cpu["training thread"] += without_patches / 2
            cpu[GLOBAL_PATCHES] += (whole - without_patches) / 2
    return cpu


def against_the_recipe(trainer, steps):
    def recipe(values):
        packed = torch.stack([value.detach() for value in values.values()])
        dist.all_reduce(packed)
        if writer:
            for key, value in zip(values, (packed / 2).tolist(), strict=True):
                writer.add_scalar(key, value, run.current_step)

    def ours(values):
        run.log(values, n=len(trainer.batch))
        run.step()

    seconds = {"recipe": [], "distlog": []}
    writing = SummaryWriter("recipe") if dist.get_rank() == 0 else contextlib.nullcontext()
    with writing as writer, distlog.init("run") as run:
        for _ in range(steps):
            for side, record in ("recipe", recipe), ("distlog", ours):
                values = trainer.step()
                began = time.perf_counter()
                record(values)
                seconds[side].append(time.perf_counter() - began)
    check_record(run)
    return seconds


def main(side, steps, folder):
    earlier = thread_ids() - {threading.get_native_id()}
    dist.init_process_group("gloo", timeout=timedelta(minutes=2))
    trainers = Trainer(), Trainer()
    fit_the_batch(trainers)
    own_threads = thread_ids() - earlier
    if side == "recipe":
        result = against_the_recipe(trainers[0], int(steps))
    else:
        tool = {"distlog": with_distlog, "traceml": with_traceml, "floor": with_the_floor}[side]
        result = everything_on(tool, trainers, int(steps), own_threads)
    Path(folder, f"{dist.get_rank()}.json").write_text(json.dumps(result))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
