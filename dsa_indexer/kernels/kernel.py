"""The kernel as a list of its phases. A row's live length, not the buffer's width, chooses its path."""

import cutlass
import cutlass.cute as cute
from cutlass import Int32

from dsa_indexer.kernels import cluster, histogram, ordering, output, pools, ptx, reread, selector, sieve
from dsa_indexer.kernels.arguments import Inputs, Outputs, locate_row
from dsa_indexer.kernels.block import Block
from dsa_indexer.kernels.pools import Candidates
from dsa_indexer.kernels.row import Row, Stream
from dsa_indexer.kernels.sample import Sample
from dsa_indexer.plan import Config


@cute.kernel
def top_k(config: cutlass.Constexpr[Config], inputs: Inputs, outputs: Outputs) -> None:
    block = Block.current(config)
    team, teams = Int32(cute.arch.block_idx()[0]), Int32(cute.arch.grid_dim()[0])
    if cutlass.const_expr(config.clustered):
        team, teams = Int32(cute.arch.cluster_idx()[0]), Int32(cute.arch.cluster_dim()[0])
    histogram.clear(block)
    cute.arch.griddepcontrol_wait()  # up to here the kernel may overlap the one before it
    if cutlass.const_expr("late" not in config.tune):
        cute.arch.griddepcontrol_launch_dependents()
    index = inputs.rows - 1 - team  # last rows first: under a causal mask they are the longest
    while index >= 0:
        row = locate_row(inputs, index, config.item_bytes)
        if row.length > config.resident_capacity:
            _select_from_long_row(block, row, inputs)
        elif (row.length > inputs.k) & (block.rank == 0):
            selector.select(pools.load_whole(block, row), inputs.k)
        if block.rank == 0:
            output.write_row(block, row, inputs.k, outputs)
        index -= teams
        block.sync()


@cute.jit
def _select_from_long_row(block: Block, row: Row, inputs: Inputs) -> None:
    """Every block of the team makes the same guess from the same sample and sieves its share. The leader selects."""
    k, sample, stream = inputs.k, Sample.of(block, row), Stream(block, row)
    candidates = Candidates.empty(block, row, inputs.scratch)
    sample.fetch()
    stream.open()
    sieve.reset(stream)
    ptx.await_copies(pending=block.config.stages)
    block.sync()
    guess = sample.guess(k)
    passed = sieve.collect(stream, candidates, sieve.QuickTest.of(block.format, row, guess))
    room = candidates.capacity - row.edges
    if (passed < k) | (passed > room):
        _await_team(block)
        exact_test = reread.narrow(stream, k, room, guess, too_many=passed > room)
        stream.open()
        sieve.reset(stream)
        block.sync()
        passed = sieve.collect(stream, candidates, exact_test)
    if block.rank == 0:
        selector.select(candidates.holding(passed + row.edges), k)
        if inputs.deterministic != 0:
            ordering.sort_winners(block, row, k)
    _await_team(block)


def _await_team(block: Block) -> None:
    if block.config.clustered:
        cluster.wait()
