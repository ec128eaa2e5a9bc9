"""Trials with `requests` and `relative`."""

from collections.abc import Iterator

import torch

from dsa_indexer.gate.hostile import scattered, wild_windows
from dsa_indexer.gate.score.draw import Draw
from dsa_indexer.gate.score.trials import Form, Trial, alike, in_each_layout, packed, paged
from dsa_indexer.ops.calls import ScoreCall


def option_requests(draw: Draw) -> Iterator[Trial]:
    """Requests that name no row, by request and by row; a table with no rows; then the bits of the packed keys."""
    call = draw.call([300, 1, 64, 190, 257, 300], 300, next_n=5)
    for page_size, dtype in (64, torch.int64), (16, torch.int32):
        own = paged(draw, call, page_size)
        assert own.key_table is not None
        for table in own.key_table, own.key_table.repeat_interleave(5, 0):
            yield Trial([Form(_named(draw, own._replace(key_table=table), dtype, wild=0.4))])
        yield Trial([Form(own._replace(key_table=own.key_table[:0], requests=torch.zeros(6, dtype=dtype)))])
    yield alike([packed(call), *(_named(draw, paged(draw, call, size), torch.int32, wild=0) for size in (128, 4))])


def option_relative(draw: Draw) -> Iterator[Trial]:
    """Wild starts and lengths; then staggered, compressed lengths of shape `[batch, 1]`."""
    for dtype in torch.int32, torch.int64:
        starts, lengths = wild_windows(256, dtype)
        call = draw.call([0] * len(starts), 256)
        yield in_each_layout(draw, call._replace(seq_lens=lengths, starts=starts, relative="lengths"))
    call = draw.call([300, 2, 129], 256, next_n=4, compress_ratio=2, starts=range(0, 240, 20))
    assert call.seq_lens is not None
    yield in_each_layout(draw, call._replace(seq_lens=call.seq_lens[:, None], relative="lengths"))


def _named(draw: Draw, call: ScoreCall, dtype: torch.dtype, wild: float) -> ScoreCall:
    assert call.key_table is not None
    table, requests = scattered(call.key_table, draw.random, dtype, wild)
    return call._replace(key_table=table, requests=requests)
