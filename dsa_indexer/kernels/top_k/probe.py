"""32 evenly spaced scores of a row, to which the last warp fits a coarse key while the pool is still on its way.

A thread's copies complete in the order of their commit groups: the probe, the pool, then any tiles of a stream.
"""

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32

from dsa_indexer.kernels.primitives.memory import Array
from dsa_indexer.kernels.select.keys import CoarseKey
from dsa_indexer.kernels.select.pool import probe_position
from dsa_indexer.kernels.top_k.block import Block
from dsa_indexer.kernels.top_k.row import Row


def source(block: Block, row: Row) -> Array:
    return row.body.at(probe_position(row.vectors, block.group.lane))


def fetch(block: Block, row: Row) -> None:
    """Start the copy. A row with no whole vector keeps the old probe, which does no harm: any key is monotone."""
    group = block.group
    wanted = (group.warp == group.warps - 1) & (row.vectors > 0)
    block.shared.probe.at(group.lane).fetch_vector(source(block, row), when=wanted, scattered=True)
    cute.arch.cp_async_commit_group()


@cute.jit
def fit_and_await_pool(
    block: Block, later_commits: cutlass.Constexpr[int], low_cutoff: Boolean | bool = False
) -> CoarseKey:
    """All threads call it; it ends synchronised. The `later_commits` that followed the pool's are not waited for."""
    group, shared = block.group, block.shared
    if group.warp == group.warps - 1:
        cute.arch.cp_async_wait_group(later_commits + 1)
        key = CoarseKey.fit(
            block.format.decode_one(shared.probe.at(group.lane).viewed(4).load()), group.lane, low_cutoff
        )
        shared.coarse_key.store_words(0, [key.scale, key.bias], when=group.lane == 0)
    cute.arch.cp_async_wait_group(later_commits)
    group.sync()
    return CoarseKey(*(word.bitcast(Float32) for word in shared.coarse_key.load_words(0, 2)))
