"""The first two kernels, which score a sample of the keys and find in it a threshold for each row."""

# mypy: disable-error-code="valid-type"

from functools import partial
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from dsa_indexer.kernels.index.config import MAXIMA, THRESHOLD_THREADS, IndexConfig
from dsa_indexer.kernels.index.lists import Lists, header, sample
from dsa_indexer.kernels.primitives import ptx, warp
from dsa_indexer.kernels.primitives.formats import Format
from dsa_indexer.kernels.primitives.group import Group, GroupStorage, NamedBarrier
from dsa_indexer.kernels.primitives.memory import Array, dynamic_shared, vector_aligned
from dsa_indexer.kernels.primitives.windows import Windows, window
from dsa_indexer.kernels.score import kernel, schedule
from dsa_indexer.kernels.score.block import ScoreBlock, ScoreParams
from dsa_indexer.kernels.score.epilogue import OwnRow, ScoreVisitor
from dsa_indexer.kernels.score.schedule import sampled_window
from dsa_indexer.kernels.select import keys, radix, selector
from dsa_indexer.kernels.select.context import Context, selector_storage
from dsa_indexer.kernels.select.pool import Candidates
from dsa_indexer.kernels.select.sizes import ITEMS_PER_BATCH

NAN_BITS = 2**31 - 1  # of every NaN that the GPU's arithmetic makes, and so of every NaN score


@cute.kernel
def score_sample(config: cutlass.Constexpr[IndexConfig], params: ScoreParams, lists: Lists) -> None:
    """Score one key in every `sparsity`, into each row's scratch."""
    block = ScoreBlock.current(config.sampler)
    kernel.set_up(block, params, None)
    schedule.take_share(block, params)
    kernel.score_share(block, params, None, partial(_store_tiles, lists))


def _store_tiles(lists: Lists, row: OwnRow) -> ScoreVisitor:
    """Begin a row's epilogue, which stores whole tiles: they fit the scratch, and only the window is read from it."""
    target = Array(warp.pinned(sample(lists, row.index).at(row.first_key).address), 4, "global")

    def store(column: Int32, offset: int, score: Float32) -> None:
        target.at(column).store(offset, score.bitcast(Int32), when=row.live)

    return store


# A sample of any length is dealt into 1,024 buckets, and the selector ranks the buckets' maxima. Two high scores seldom
# share a bucket, and when they do the threshold only gets a little lower.


class ListThreshold(NamedTuple):
    """Scores above the full `key` pass, and equal ones in the key tiles whose first column has `tie_key` or more."""

    key: Int32  # with `NAN_BITS` for NaN, so that the filter needs no test for it
    tie_key: Int32


@cute.struct
class ThresholdStorage:
    maxima: vector_aligned(Int64, MAXIMA)
    winners: vector_aligned(Int32, MAXIMA)
    selector: selector_storage(THRESHOLD_THREADS)
    group: GroupStorage


SHARED_BYTES = ThresholdStorage.size_in_bytes()  # type: ignore[attr-defined]


@cute.kernel
def find_threshold(config: cutlass.Constexpr[IndexConfig], windows: Windows, lists: Lists) -> None:
    """Turn a row's sample into its threshold, and empty its list. Each row has a block."""
    storage = dynamic_shared(ThresholdStorage)
    row = Int32(cute.arch.block_idx()[0])
    group = Group.of(THRESHOLD_THREADS, Int32(cute.arch.thread_idx()[0]), NamedBarrier.BLOCK, storage.group)
    context = Context.of(group, storage.selector)
    maxima = Candidates.empty(group, Format("float32"), lists.tie_flip, Array.of(storage.maxima), MAXIMA)
    winners = Array.of(storage.winners)
    radix.clear_histogram(context)
    cute.arch.griddepcontrol_wait()
    cute.arch.griddepcontrol_launch_dependents()

    start, end = window(windows, row)
    first, last = sampled_window(config.sampler, start, end)
    threshold = ListThreshold(Int32(keys.LOWEST_KEY), Int32(0))  # the whole of a short window passes
    if (end - start > lists.k) & (last - first >= lists.rank):
        _take_maxima(maxima, sample(lists, row), first, last)
        selector.select_candidates(context, maxima.holding(cutlass.min(last - first, MAXIMA)), lists.rank, winners)
        tie_key, key = selector.cutoff(context)
        tile = ((tie_key ^ lists.tie_flip) * config.sparsity) & -config.scorer.tile_keys
        threshold = ListThreshold(ptx.choose(key == keys.NAN_KEY, NAN_BITS, key), tile ^ lists.tie_flip)
    header(lists, row).store_words(0, [*threshold, 0, 0], when=group.thread == 0)


@cute.jit
def _take_maxima(maxima: Candidates, scores: Array, first: Int32, end: Int32) -> None:
    """Fill `maxima` with the highest score of each bucket, dealing one to every bucket a round. It ends synchronised.

    The rounds after the first start at scattered buckets, or scores with a period would crowd into a few.
    """
    buckets = [maxima.group.thread + i * THRESHOLD_THREADS for i in range(ITEMS_PER_BATCH)]
    best = [keys.join(Int32(keys.LOWEST_KEY), Int32(0))] * ITEMS_PER_BATCH
    for done in cutlass.range(0, end - first, MAXIMA, unroll=1):
        rotation = ptx.scatter(done, MAXIMA)
        positions = [first + done + ((bucket + rotation) & (MAXIMA - 1)) for bucket in buckets]
        loaded = [scores.load(position, when=position < end) for position in positions]
        joined = [
            keys.join(keys.full_key(bits.bitcast(Float32)), position ^ maxima.tie_flip)
            for bits, position in zip(loaded, positions, strict=True)
        ]
        best = [
            ptx.choose((position < end) & (new > old), new, old)
            for position, new, old in zip(positions, joined, best, strict=True)
        ]
    for i in cutlass.range_constexpr(ITEMS_PER_BATCH):
        maxima.put(buckets[i], [keys.score_of(Int32(best[i] >> 32)), Int32(best[i]) ^ maxima.tie_flip])
    maxima.group.sync()
