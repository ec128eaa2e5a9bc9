"""Inputs that are hard for what they hold, wherever they lie."""

from collections.abc import Iterator

import torch
from torch import Tensor

from dsa_indexer.gate.cases.score.draw import ScoreDraw, in_each_layout, in_one_head
from dsa_indexer.gate.cases.top_k.distributions import DISTRIBUTIONS
from dsa_indexer.gate.cases.top_k.draw import TopKDraw
from dsa_indexer.gate.suite import Trial
from dsa_indexer.ops.calls import ScoreCall
from dsa_indexer.ops.top_k.launch import top_k_variants


def normal_inputs(draw: ScoreDraw) -> Iterator[Trial]:
    """Hold normal inputs to the documented bound on the error."""
    rows, cols = (3, 300) if draw.small else (2 * draw.row_tile + 1, 4000)
    lengths = cols - torch.arange(rows)
    yield in_each_layout(draw, draw.call(lengths[None], cols, normal=True), "magnitudes" if draw.small else "contract")


def head_counts(draw: ScoreDraw) -> Iterator[Trial]:
    """Try the model's heads, and the fewest and most that its binaries serve. This is what catches a wrong swizzle."""
    most = draw.configs[0].heads
    fewest = most // 2 + 1
    for heads in dict.fromkeys((draw.heads, fewest, max(fewest, most - 1), most)):
        yield in_each_layout(draw, draw.call([[200] * (draw.row_tile + 1)], 200, heads=heads))


def relu(draw: ScoreDraw) -> Iterator[Trial]:
    """Use heads e and -e, with weights (1, 2) and (1, -2). With one head, a row has one of the two."""
    call = draw.call([[150] * 4], 150)
    signs = torch.ones(4, draw.heads, 1)
    weights = torch.zeros(4, draw.heads)
    signs[:, -1] = -1
    weights[:, 0] = 1
    weights[:, -1] = torch.tensor([2, -2, 2, -2])
    signs[2:] *= -1
    queries = (signs * draw.numbers(draw.dim)).to(draw.dtype)
    yield in_each_layout(draw, call._replace(queries=queries, weights=weights))


def nan_inputs(draw: ScoreDraw) -> Iterator[Trial]:
    """Put one NaN in a key, a scale, a query and a weight. Each spoils its own scores, which a plain `max` hides."""
    call = draw.call([[150] * 7], 150)
    assert call.weights is not None and call.key_scales is not None
    keys = call.keys.float()
    queries = call.queries.float()
    keys[0, 0] = keys[64, -1] = queries[1, 0, 5] = queries[2, -1, -1] = torch.nan
    keys[149, 17] = call.key_scales[70] = call.weights[4, 0] = call.weights[5, -1] = -torch.nan
    yield in_each_layout(draw, call._replace(keys=keys.to(draw.dtype), queries=queries.to(draw.dtype)))


def infinite_keys(draw: ScoreDraw) -> Iterator[Trial]:
    """Make scores of +inf and 0 from infinite keys. Heads that were padded with zeros would turn them into NaN."""
    for heads in dict.fromkeys((draw.configs[0].heads // 2 + 1, draw.heads)):
        call = draw.call([[100] * 3], 100, heads=heads)
        assert call.weights is not None
        call.keys[3, 9] = torch.inf
        call.keys[64, 9] = -torch.inf
        call.queries[:, :, 9] = 2
        yield in_each_layout(draw, call._replace(weights=call.weights.abs() + 1))


def every_fp8_value(draw: ScoreDraw) -> Iterator[Trial]:
    """Put each byte at each place of a word, alone in a key and then in a query, against all 1 and all -1."""
    index = torch.arange(4 * 256)
    lone = torch.zeros(len(index), draw.dim, dtype=torch.uint8)
    lone[index, (4 * index + index // 256) % draw.dim] = index.byte()
    signs = torch.tensor([[1.0], [-1.0]]).repeat(1, draw.dim).to(draw.dtype).view(torch.uint8)
    for queries, keys in (signs, lone), (lone, signs):
        rows = len(queries)
        cols = len(keys)
        call = ScoreCall(in_one_head(draw, queries), keys.view(draw.dtype), None, draw.indices([[cols] * rows]))
        yield in_each_layout(draw, call, page_sizes=(64, 16, 8))


def misleading_order(draw: ScoreDraw) -> Iterator[Trial]:
    """Try equal keys, every key better than the last, and a first request whose scales dwarf the others'."""
    cols = 300
    call = draw.call([[cols] * 3], cols)
    equal = call._replace(keys=call.keys[:1].expand(cols, -1).contiguous(), key_scales=None)
    yield in_each_layout(draw, equal)
    yield in_each_layout(draw, giving(draw, torch.arange(float(cols))))
    call = draw.call([[99, 100], [199, 200], [299, 300]], cols, normal=True, starts=[0, 0, 100, 100, 200, 200])
    assert call.key_scales is not None
    call.key_scales[:100] *= 1000
    yield in_each_layout(draw, call, "magnitudes")


def hard_scores(draw: ScoreDraw) -> Iterator[Trial]:
    """Pass `top_k`'s hard rows as scales. They must come out as they went in, with subnormals, infinities and NaN."""
    scores = TopKDraw(top_k_variants("float32", 512, "sm_90a"), "cpu", seed="hard_scores")
    rows = torch.cat([row for distribution in DISTRIBUTIONS for row in distribution(scores, 200, 32)])
    yield in_each_layout(draw, giving(draw, rows[::20].contiguous() if draw.small else rows))


def giving(draw: ScoreDraw, scores: Tensor, rows: int = 3) -> ScoreCall:
    """Make a call in which every row has these `scores`: with one-hot queries and keys, a score is its key's scale."""
    hot = torch.eye(draw.dim)[[draw.random.randrange(draw.dim)]].to(draw.dtype).view(torch.uint8)
    keys = hot.repeat(len(scores), 1).view(draw.dtype)
    lengths = draw.indices([[len(scores)] * rows])
    return ScoreCall(in_one_head(draw, hot.repeat(rows, 1)), keys, None, lengths, scores)
