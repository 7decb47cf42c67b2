import numpy as np

from distlog.record import timing_blocks
from distlog.utils.gil import MANY_RANKS


def test_a_wide_job_is_added_up_as_a_narrow_one_is(monkeypatch):
    def block(steps, first_rank):
        times = np.random.default_rng(first_rank).integers(1, 1000, (len(steps), 2, MANY_RANKS), "<u4")
        ranks = ((first_rank, first_rank + MANY_RANKS),)
        return timing_blocks.TimingBlock(ranks, ("data", "wait"), (), "<u4", steps, times.tobytes(), b"")

    blocks = [block([5, 0, 1, 2, 9], 0), block([3, 4, 8], 50)]
    wide = timing_blocks.build_rollup(blocks, 3, 1 << 20)
    assert (wide.ranks, wide.first) == (((0, 50 + MANY_RANKS),), [0, 4, 8])
    monkeypatch.setattr(timing_blocks, "MANY_RANKS", 10_000)
    assert timing_blocks.build_rollup(blocks, 3, 1 << 20) == wide
