"""Scores at given columns. A case's first trial is small."""

from collections.abc import Iterator

import torch
from torch import Tensor

from dsa_indexer.gate.cases.hostile import scattered, wild_windows
from dsa_indexer.gate.cases.score.draw import ScoreDraw, in_each_layout, paged, relaid
from dsa_indexer.gate.suite import Form, Trial
from dsa_indexer.ops.calls import ScoreCall

_WILD = {
    torch.int32: [-1, -(2**31), 2**31 - 1, 2**30],
    torch.int64: [-1, -(2**63), 2**63 - 1, 2**32 + 70, 70 - 2**32],  # the last two look sound once cut to 32 bits
}


def columns_keep_their_bits(draw: ScoreDraw) -> Iterator[Trial]:
    """List every column in each layout. They must get the bits that they have without a list."""
    for lengths, cols in ([[130, 70, 129]], 130), ([[300] * 5, [299, 1, 64, 0, 257]], 300):
        call = draw.call(lengths, cols, normal=True, starts=draw.integers(0, 9, len(lengths) * len(lengths[0])))
        whole = in_each_layout(draw, call, "magnitudes")
        columns = torch.arange(cols).expand(len(call.queries), -1)
        listed = [Form(form.call._replace(columns=draw.indices(columns))) for form in whole.forms]
        yield whole._replace(forms=[*listed, whole.forms[0]])


def wild_columns(draw: ScoreDraw) -> Iterator[Trial]:
    """List columns that repeat, lie at and past the windows' edges or far away, in a view of something else."""
    cols = 256
    for dtype, wild in _WILD.items():
        call = draw.call([200, 131, 0, 256], cols, next_n=2, starts=[0, 1, 64, 65, 0, 9, 255, 256])
        edges = torch.tensor([0, 1, 63, 64, 65, 129, 130, 131, 198, 199, 200, 255, 256, 70, 70, *wild])
        columns = edges[draw.integers(0, len(edges), len(call.queries), 77)].to(dtype)
        yield _at(in_each_layout(draw, call), relaid(columns, 1, len(columns) + 3, offset=1))
    for dtype in _WILD:
        starts, lengths = wild_windows(cols, dtype)
        call = draw.call([0] * len(starts), cols, compress_ratio=2)
        call = call._replace(seq_lens=lengths, starts=starts, relative="lengths")
        yield _at(in_each_layout(draw, call), _any_columns(draw, call, 65))


def columns_on_missing_pages(draw: ScoreDraw) -> Iterator[Trial]:
    """Name pages and requests that do not exist, by request and by row. Then have no keys at all."""
    call = draw.call([300, 1, 64, 190], 300, next_n=3)
    columns = _any_columns(draw, call, 100)
    for page_size, dtype in (64, torch.int64), (4, torch.int32):
        own = paged(draw, call, page_size)._replace(columns=columns)
        assert own.key_table is not None
        own.key_table[:, 1] = torch.tensor([-1, len(own.keys), 2**30, -(2**31)])
        for table in own.key_table, own.key_table.repeat_interleave(3, 0):
            table, requests = scattered(table, draw.random, dtype, 0.3)
            yield Trial([Form(own._replace(key_table=table, requests=requests))])
    yield _at(in_each_layout(draw, draw.call([5] * len(columns), 0)), columns)


def column_counts(draw: ScoreDraw) -> Iterator[Trial]:
    """Try lists that end around a tile's edge, that make one block reuse its stages, and more than a wave holds."""
    lap = max(config.max_stages * config.tile_keys for config in draw.configs if config.gathers)
    wave = max(config.max_items for config in draw.configs)
    for rows, slots in (2, lap + 65), (5, 1), (3, 63), (3, 64), (3, 0), (0, 7), (2 * wave + 3, 5), (7, 4097):
        call = draw.call(draw.integers(100, 201, 1, rows) if rows else [], 200)
        yield _at(in_each_layout(draw, call), _any_columns(draw, call, slots))._replace(few_sms=1)


def _any_columns(draw: ScoreDraw, call: ScoreCall, slots: int) -> Tensor:
    return draw.indices(draw.integers(-2, len(call.keys) + 2, len(call.queries), slots))


def _at(trial: Trial, columns: Tensor) -> Trial:
    """Give every form of a trial these columns."""
    return trial._replace(forms=[Form(form.call._replace(columns=columns)) for form in trial.forms])
