"""Writes a sample with every kind of file, entry and field of the record, using the real writers:

    python -m tests.record.write_complete_sample tests/record/samples/NAME

Existing samples are never written again. When the format gains something, add it here and write a new one.

The job has 8 ranks on GPUs, in two pipeline stages, with steps of 100 ms. Its three attempts are:

1. In `NAME`, steps 0-11. Steps 0-3 are downsampled, 4-7 are sealed, and 8-11 are in a journal. Steps 6 and
   8 are folded into the next steps. The job is killed during a stall, before rank 7 has sent step 11.
2. In `NAME-2`, steps 0-3, after torchrun restarted the script, which loaded its state from after one step.
3. In `NAME-2`, resumed at step 2 with losses that are higher by 100, and interrupted after step 5.
"""

import hashlib
import io
import sys
import wave
from pathlib import Path
from unittest import mock

from PIL import Image

from distlog.record import segments, writer
from distlog.record.media import MediaWriter
from distlog.schema import entries
from distlog.schema.config import ConfigUpdate
from distlog.schema.entries import Finding, Heartbeat, Launch, Pipeline, RankInfo, RankStatus, Start, Step
from distlog.schema.media import MediaPart
from distlog.schema.merging import fold_groups, merge_steps
from distlog.schema.totals import Totals
from distlog.schema.values import Histogram, Total

T0, RANKS = 1_700_000_000.0, 8
GAUGES = {"tokens": 16, "gc": 0.001, "all_to_all": 64, "wait/dp": 0.004}
GAUGES |= {"lead": 0.25, "batch_bytes": 4096, "after_data": 0.002}
GAUGES |= {"tcp_bytes_per_s": 1e8, "tcp_busy_share": 0.5, "tcp_local": 1, "tcp_peer": 2}
SPIKE = {"key": "loss", "value": 9.0, "baseline": 1.0, "scope": "ranks", "count": 1, "why": "Only on rank 5."}
STACKS = [{"ranks": [7], "frames": ["train.py:9 in load"]}]


def rank_step(rank, step, wall_time, offset):
    """Rank 5 takes 5 ms longer to load its data."""
    late = 5000 * (rank == 5)
    gpu = {"data": 10_000 + late, "forward": 30_000, "backward": 40_000, "optimizer": 4000}
    gpu |= {"wait": 10_000 - late, "other": 5000, "augment": 1000}
    host = {**gpu, "forward": 10_000, "other": 25_000}
    totals = {
        "loss": Total("mean", 2.0 * (offset + step + rank), 2, rank),
        "grad_norm": Total("norm", 9.0 if rank % 2 else 23.0, 1, rank),
        "tokens": Total("sum", 16, 1, rank),
        "flops": Total("sum", 10**21 + 1, 1, rank),
        **{name: Total(name, rank + 0.5, 1, rank) for name in ("min", "max", "last")},
    }
    if step == 10:
        totals["val/loss"] = Total("mean", 2.5, 1, rank)
    gauges = {**GAUGES, "estimated_wait": int(step == 3)}
    times, host_times, gauges = ({k: [v] for k, v in one.items()} for one in (gpu, host, gauges))
    histograms = {"weights": Histogram({1065: 1}, 1.0, 1.0, 1.0, 1.0, 1)} if step % 4 == 1 else {}
    return Step(step, wall_time, [rank], Totals.from_dict(totals), histograms, times, gauges, host_times)


class Attempt:
    def __init__(self, folder, began, restarts, start_step=0, loaded_steps=0, offset=0):
        self._began, self._start_step, self._offset = began, start_step, offset
        launch = Launch(
            folder.name.removesuffix("-2"), began - 1, began - 1.5, "agent-1", T0 - 2, loaded_steps
        )
        environment = {"TORCHELASTIC_RESTART_COUNT": str(restarts)}
        settings = {"lr": 0.1, "model.name": "tiny"}, {"command": "train.py"}, environment, launch
        start = Start(began, f"runs/{folder.name}", RANKS, start_step, 1, 100, *settings)
        path = writer.create_attempt(folder, resume=True)
        self.record = writer.RecordWriter(folder, path, start)
        self.media = MediaWriter(path, self.record.claim)
        self.record.write([*map(rank_info, range(RANKS))])

    def time(self, step):
        return self._began + 0.1 * (step + 1 - self._start_step)

    def steps(self, steps, ranks=range(RANKS)):
        return merge_steps([[rank_step(r, n, self.time(n), self._offset) for r in ranks] for n in steps])

    def samples(self, step, percent):
        return [entries.Sample(r, step, self.time(step), {"cpu_percent": percent + r}) for r in range(RANKS)]

    def write_chunk(self, batch):
        with mock.patch.object(writer, "JOURNAL_BYTES", 0):
            self.record.write(batch)

    def write_media(self, step, name, kind, content, ranks=(0, RANKS, 1), number=0):
        digest = hashlib.sha256(content).digest()[:16]
        part = MediaPart(step, self.time(step), name, kind, (ranks,), number, digest, len(content), content)
        self.media.write([part])


def rank_info(rank):
    stage, first = rank // 4, rank % 4
    groups = {"dp": ((4 * stage, 4 * stage + 4, 1),)}
    pipeline = Pipeline((first, first + 4), 4, "Schedule1F1B")
    place = str(stage), rank == 3, groups, pipeline
    return RankInfo(rank, f"node-{stage}", 1000 + rank, f"cuda:{first}", *place)


def png_and_wav():
    png, wav = io.BytesIO(), io.BytesIO()
    Image.new("L", (3, 2)).save(png, "PNG")
    with wave.open(wav, "wb") as file:
        file.setparams((1, 2, 8000, 0, "NONE", ""))
        file.writeframes(bytes(8))
    return png.getvalue(), wav.getvalue()


def write_killed_attempt(folder):
    one = Attempt(folder, T0, restarts=0)
    spike = Finding("spike", (5,), None, 1, 0.0, "loss jumped.", SPIKE)
    one.write_chunk([*one.steps(range(4)), *one.samples(0, 10), *one.samples(3, 30), spike])
    folded = fold_groups([one.steps([6, 7])])
    notes = [
        ConfigUpdate(4, one.time(4), {"lr": 0.05}),
        entries.Line(one.time(4), "héllo", (1, 2)),
        entries.InternalWarning(one.time(5), "a sink failed"),
        entries.UnmergedScalars(5, one.time(5), {"throughput/tokens_per_s": 1280.0}),
    ]
    one.write_chunk([*one.steps([4, 5]), *folded, *one.samples(5, 50), *notes])
    one.record.write([*fold_groups([one.steps([8, 9])]), *one.steps([10])])
    hang = Finding("hang", (7,), "data", 11, 1.0, "Rank 7 is stuck.", {"seconds": 3.0, "stacks": STACKS})
    stuck = RankStatus([7], "silent", 11, "data", "train.py:9 in load", one.time(10))
    recorded = entries.RecordedSteps(11, [(11, ((7, 8, 1),)), (12, ((0, 7, 1),))])
    heartbeat = Heartbeat(one.time(11) + 3, [stuck], hang, {"checkpoint": 0.5})
    one.record.write([*one.steps([11], range(7)), *one.samples(11, 70), recorded, heartbeat])

    png, wav = png_and_wav()
    one.write_media(1, "samples", "image", png)
    one.write_media(1, "speech", "audio", wav, ranks=(0, 8, 4))
    one.write_media(9, "completion", "text", "héllo".encode())
    for rank, number in (0, 0), (0, 1), (3, 0):
        row = f'{{"rank": {rank}, "call": {number}}}\n'.encode()
        one.write_media(9, "rows", "table", row, (rank, rank + 1, 1), number)


def write_restarts(folder):
    two = Attempt(folder, T0 + 10, restarts=1, loaded_steps=1)
    two.record.write([*two.steps(range(4)), Heartbeat(two.time(3), [])])
    two.write_media(1, "completion", "text", b"kept")
    two.write_media(3, "completion", "text", b"replaced")
    two.record.close()
    three = Attempt(folder, T0 + 20, restarts=2, start_step=2, offset=100)
    last_heartbeat = Heartbeat(three.time(5) + 6, [], interrupted=True)
    three.record.write([*three.steps(range(2, 6)), entries.Suspension(6, 6, 6.0), last_heartbeat])
    three.record.close()


def main(target):
    target.mkdir()
    limits = {"MAX_ROLLUP_ROWS": 2, "MAX_SAMPLE_ROWS": RANKS, "_STEPS_BEFORE": 0, "_STEPS_AFTER": 1}
    with mock.patch.multiple(segments, **limits), mock.patch.dict(segments.MAX_FILES, full=1):
        write_killed_attempt(target)
    write_restarts(target.with_name(f"{target.name}-2"))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
