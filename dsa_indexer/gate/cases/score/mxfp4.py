"""MXFP4 keys: the cases of their own, and any other case with its FP8 keys turned into them."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from dsa_indexer.gate.cases.score.draw import ScoreDraw, alike, in_one_head
from dsa_indexer.gate.suite import STALE, Case, Form, Trial
from dsa_indexer.kernels.score.config import MX_GROUP_ITEMS, MX_MAGNITUDES
from dsa_indexer.ops.calls import ScoreCall
from dsa_indexer.ops.operator import AnyCall
from dsa_indexer.ops.score.mxfp4 import widen
from dsa_indexer.ops.score.widening import MXFP4_DTYPE

_ONE = 127  # as an exponent
_CODES = 16
_PAGE_ALIGNMENT = 576  # as vLLM pads its pages


def every_code(draw: ScoreDraw) -> Iterator[Trial]:
    """Put every code at every place of a key. Each row's query picks one place, with each sign."""
    codes = (torch.arange(_CODES)[:, None] + draw.permutation(draw.dim)) % _CODES
    exponents = _ONE + draw.integers(-3, 4, _CODES, draw.dim // MX_GROUP_ITEMS)
    yield _as_in_fp8(draw, torch.cat([torch.eye(draw.dim), -torch.eye(draw.dim)]), codes, exponents)


def spread_exponents(draw: ScoreDraw) -> Iterator[Trial]:
    """Put one group up to 254 below the others, so that it is exact, rounded or lost. Try the bytes 0 and 255 too."""
    groups = draw.dim // MX_GROUP_ITEMS
    pairs = [(130, 130 - below) for below in (*range(22), 31, 32, 33, 64, 130)]
    pairs += [(0, 0), (1, 0), (6, 1), (7, 0), (8, 8), (254, 0), (254, 240), (255, 255), (255, 9), (_ONE, 255)]
    is_low = torch.eye(groups, dtype=torch.bool)
    exponents = torch.cat([torch.where(is_low, low, top) for top, low in pairs])
    codes = (draw.integers(0, _CODES, len(exponents), 1) + torch.arange(draw.dim)) % _CODES
    places = torch.arange(draw.dim) % MX_GROUP_ITEMS < _CODES
    yield _as_in_fp8(draw, torch.eye(draw.dim)[places], codes, exponents)


def converted(case: Case) -> Case:
    """Make a case of `score` or `index` run on MXFP4 keys."""

    def build(draw: ScoreDraw) -> Iterator[Trial]:
        for built in case.build(draw):
            yield (built if isinstance(built, Trial) else Trial([Form(built)])).changed(in_mxfp4)

    return replace(case, build=build)


def in_mxfp4(call: AnyCall) -> AnyCall:
    """Round each key up to codes, and its scale down to exponents. Small integers stay exact, and a NaN stays one.

    A group's exponent also falls by the last two bits of its first item, which are zero in a small integer.
    """
    fp8 = call.keys.view(torch.uint8)
    sizes = call.keys.float().abs()
    codes = torch.bucketize(sizes.contiguous(), torch.tensor(MX_MAGNITUDES[:-1])) + _CODES // 2 * (fp8 >> 7)
    scales = torch.ones(fp8.shape[:-1]) if call.key_scales is None else call.key_scales
    exponents = scales.abs().view(torch.int32)[..., None] >> 23
    is_nan = sizes.isnan().any(-1, keepdim=True) | (exponents == STALE)
    return _with_keys(call, codes, (exponents - fp8[..., ::MX_GROUP_ITEMS] % 4).clamp(min=0).masked_fill(is_nan, STALE))


def _as_in_fp8(draw: ScoreDraw, queries: Tensor, codes: Tensor, exponents: Tensor) -> Trial:
    """Make a trial of keys in each layout, which must score as their FP8 form does, bit for bit."""
    cols = len(codes)
    lengths = torch.full((1, len(queries)), cols, dtype=torch.int32)
    bare = ScoreCall(in_one_head(draw, queries.to(draw.dtype).view(torch.uint8)), codes, None, lengths)
    packed = _with_keys(bare, codes, exponents)
    keys, scales = widen(packed.keys, packed.key_scales)
    calls = [bare._replace(keys=keys, key_scales=scales), packed]
    for page_size in 64, 128, 16, 4:
        table = draw.permutation(math.ceil(cols / page_size))
        column = table.argsort()[:, None] * page_size + torch.arange(page_size)
        calls.append(_with_keys(bare._replace(key_table=table[None]), codes[column % cols], exponents[column % cols]))
    return alike(calls, "magnitudes")


def _with_keys(call: AnyCall, codes: Tensor, exponents: Tensor) -> AnyCall:
    """Give a call these keys. A page holds all its keys, then all their exponents, and then stale bytes."""
    keys = (codes[..., ::2] | (codes[..., 1::2] << 4)).to(torch.uint8)
    scales = exponents.to(torch.uint8).contiguous()
    if call.key_table is not None:
        key_bytes, scale_bytes = keys.shape[1:].numel(), scales.shape[1:].numel()
        padding = keys.new_full((len(keys), -(key_bytes + scale_bytes) % _PAGE_ALIGNMENT), STALE)
        cache = torch.cat([keys.flatten(1), scales.flatten(1), padding], 1)
        keys = cache[:, :key_bytes].unflatten(1, keys.shape[1:])
        scales = cache[:, key_bytes : key_bytes + scale_bytes].unflatten(1, scales.shape[1:])
    return call._replace(keys=keys.view(MXFP4_DTYPE), key_scales=scales.view(torch.float8_e8m0fnu))
