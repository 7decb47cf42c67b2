"""The simulated ranks of benchmarks/scale.py."""

import functools
import itertools
import statistics
import time

import numpy as np
from msgspec import structs

from distlog.profiling.system import SystemSampler
from distlog.schema.collectives import CollectiveState
from distlog.schema.entries import RankInfo, Sample, Step
from distlog.schema.messages import RankReport, StackSample, TrainingStatus
from distlog.schema.rank_values import MIN_PACKED_RANKS
from distlog.schema.totals import Totals
from distlog.schema.values import Total
from distlog.transport import rendezvous
from distlog.transport.envelopes import (
    Ack,
    Envelope,
    EnvelopeDecoder,
    EnvelopeEncoder,
    RankMessage,
    decode_ack,
    merge_envelopes,
)
from distlog.transport.link import CHILD, Link
from distlog.transport.rendezvous import LinkStore
from distlog.utils import codec
from distlog.worker.reporter import TICK_SECONDS

STEP_SECONDS = 0.1
STEPS_PER_TICK = round(TICK_SECONDS / STEP_SECONDS)
PREPARATION_SECONDS = 0.35  # building an envelope any earlier would take a core while rank 0 is busiest
STACKS_PER_SECOND = {False: 25, True: 5}  # by whether the samples are sparse
TICKS_PER_READING, TICKS_PER_SAMPLE = 2, 10  # of the system metrics
KEYS = ["train/loss", *(f"train/metric_{index}" for index in range(19))]
PHASES = {
    "data": 0.005,
    "forward": 0.025,
    "backward": 0.04,
    "optimizer": 0.004,
    "other": 0.001,
    "wait": 0.025,
}
SYSTEM_METRICS = {name: float(value) for name, value in SystemSampler().sample().items()}


def slow_rank(size):
    return size * 2 // 3


class Branch:
    """Simulates one of rank 0's children, together with all the ranks below it."""

    def __init__(self, tree, rank, slow_from):
        self.rank, self.size, self.slow_from = rank, tree.size, slow_from
        self.ranks = [other for other in range(rank, tree.size) if rank in (other, *tree.leaders(other))]
        self.start = 0.0  # the wall time at which training begins
        self.ack = Ack()  # the latest
        self.random = np.random.default_rng(rank)
        # Merge one step for real and reuse it, because merging every step would take many cores.
        merged = merged_envelope(tree, rank, steps=[0])
        self.step = merged.steps[0]

    def connect(self, store, stop):
        token, _ = rendezvous.request_link(
            store, 0, self.rank, "127.0.0.1", rendezvous.polling(stop, 0, lambda: True)
        )
        self.link = Link(LinkStore(store, token, stop), CHILD, "127.0.0.1")

    def send_reports(self, start, steps, stop):
        """Report on every tick, or on every second one if rank 0 allows that, as `Reporter` does."""
        ticks, encoder, tick = steps // STEPS_PER_TICK, EnvelopeEncoder(), 0
        self.start = start
        while tick < ticks:
            covered = range(tick, min(tick + (2 if self.ack.relaxed and tick % 2 == 0 else 1), ticks))
            due, tick = start + covered.stop * TICK_SECONDS, covered.stop
            stop.wait(due - PREPARATION_SECONDS - time.time())
            message = encoder.encode(self.envelope(covered, closing=tick == ticks))
            if stop.wait(due - time.time()):
                break
            self.ack = decode_ack(self.link.exchange(message))
            assert not self.ack.must_resend
        self.link.release()

    def envelope(self, ticks, closing):
        numbers = range(ticks.start * STEPS_PER_TICK, ticks.stop * STEPS_PER_TICK)
        ends = {number: self.start + (number + 1) * STEP_SECONDS for number in numbers}
        steps = [structs.replace(self.step, step=n, wall_time=ends[n], times=self.times(n)) for n in numbers]
        messages = []
        for rank in self.ranks:
            is_sparse = self.ack.relaxed and rank not in self.ack.suspects
            report = make_report(rank, ticks, is_sparse, closing=closing)
            messages.append(RankMessage(rank, ticks.start, (codec.encode(report),), numbers.stop))
        return Envelope(messages, steps)

    def times(self, step):
        seconds = np.array([*PHASES.values()])[:, None] * self.random.normal(
            1, 0.02, (len(PHASES), len(self.ranks))
        )
        seconds[0] += 0.02 * (step >= self.slow_from) * (np.array(self.ranks) == slow_rank(self.size))
        seconds[-1] = STEP_SECONDS - seconds[:-1].sum(axis=0)
        times = dict(zip(PHASES, (seconds.clip(1e-6) * 1e6).round(), strict=True))
        if len(self.ranks) < MIN_PACKED_RANKS:
            return {phase: values.astype(int).tolist() for phase, values in times.items()}
        return {phase: values.tobytes() for phase, values in times.items()}


def make_step(rank, step):
    totals = Totals.from_dict({key: Total("mean", 32.0 * rank, 32, rank) for key in KEYS})
    times = {phase: [round(seconds * 1e6)] for phase, seconds in PHASES.items()}
    return Step(step, 0.0, [rank], totals, times=times)


@functools.lru_cache(16)
def encoded_stack_samples(ticks, is_sparse):
    interval, line = 1 / STACKS_PER_SECOND[is_sparse], "model.py:188 in forward"
    moments = np.arange(ticks.start * TICK_SECONDS, ticks.stop * TICK_SECONDS, interval)
    phases = itertools.cycle(("forward", "backward", "wait"))
    return codec.encode(
        [
            StackSample(int(at / STEP_SECONDS), next(phases), line, interval, is_sparse=is_sparse)
            for at in moments
        ]
    )


def make_report(rank, ticks, is_sparse=False, **fields):
    tick, step = ticks[-1], ticks.stop * STEPS_PER_TICK
    has_sample = ticks.stop % TICKS_PER_SAMPLE == 0
    has_reading = has_sample if is_sparse else ticks.stop % TICKS_PER_READING == 0
    return RankReport(
        step,
        TrainingStatus(step, "forward", tick, collectives=CollectiveState({"nccl:0": 10 * step})),
        info=None if ticks.start else RankInfo(rank, f"node-{rank // 8}", rank, f"cuda:{rank % 8}"),
        samples=[Sample(rank, step, time.time(), SYSTEM_METRICS)] if has_sample else [],
        stack_samples=encoded_stack_samples(ticks, is_sparse),
        system_metrics=codec.encode(SYSTEM_METRICS) if has_reading else b"",
        **fields,
    )


def envelopes_at(tree, rank, steps):
    """Return the envelopes that `rank` merges: its own, and one from each child."""
    own = make_report(rank, range(1, 2))
    below = [merged_envelope(tree, child, steps) for child in tree.children(rank)]
    return [
        Envelope(
            [RankMessage(rank, 0, (codec.encode(own),), own.next_step)], [make_step(rank, n) for n in steps]
        ),
        *below,
    ]


def merged_envelope(tree, rank, steps):
    return merge_envelopes(envelopes_at(tree, rank, steps))


def leader_seconds(tree, rank):
    """Return the CPU seconds per second that a leader spends on decoding, merging and encoding."""
    envelopes, seconds = envelopes_at(tree, rank, range(STEPS_PER_TICK)), []
    links, uplink = [(EnvelopeEncoder(), EnvelopeDecoder()) for _ in envelopes], EnvelopeEncoder()
    for _ in range(20):
        messages = [
            (decoder, encoder.encode(one)) for one, (encoder, decoder) in zip(envelopes, links, strict=True)
        ]
        start = time.process_time()
        uplink.encode(merge_envelopes([decoder.decode(message) for decoder, message in messages]))
        seconds.append(time.process_time() - start)
    return statistics.median(seconds) / TICK_SECONDS
