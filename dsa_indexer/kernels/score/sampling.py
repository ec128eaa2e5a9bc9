"""The keys of a sample: one from every run of `sparsity` columns. A sampling scorer's columns number these runs.

Which one is scattered, so no period in the scores can mislead the sample. With a sparsity of 1 nothing changes.
"""

import cutlass
from cutlass import Int32

from dsa_indexer.kernels.primitives import ptx
from dsa_indexer.kernels.score.config import ScoreConfig


def sampled_column(config: ScoreConfig, run: Int32) -> Int32:
    return run if config.sparsity == 1 else run * config.sparsity + ptx.scatter(run, config.sparsity)


def sampled_window(config: ScoreConfig, start: Int32, end: Int32) -> tuple[Int32, Int32]:
    """The runs that lie wholly in a window."""
    if config.sparsity == 1:
        return start, end
    last = ptx.divide(end, config.sparsity)
    return cutlass.min(ptx.divide(start + config.sparsity - 1, config.sparsity), last), last
