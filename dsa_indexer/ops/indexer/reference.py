"""The contract in plain torch. It answers for CPU tensors and is what the kernel is checked against.

It works in fp64, on chunks of rows and keys, so it needs some 100 MB beside its output at any shape.
"""

import itertools
from collections.abc import Callable

import torch
from torch import Tensor

from dsa_indexer.ops.indexer.call import Call, count_key_sets
from dsa_indexer.ops.requests import entries, table_rows
from dsa_indexer.ops.windows import bounds

_CHUNK_ITEMS = 2**22
_CHUNK_COLS = 4096
_BITS = {1: torch.uint8, 2: torch.int16}


@torch.no_grad()
def write_windows(call: Call, out: Tensor, convert: Callable[[Tensor], Tensor] = Tensor.double) -> Tensor:
    """Write the windows of `out`, in its own dtype, and return it. Every input passes through `convert`."""
    (rows, cols), (_, heads, dim) = out.shape, call.queries.shape
    if not rows or not cols:
        return out
    requests = count_key_sets(call)
    by_request = (requests, rows // requests)
    start, end = (bound.view(*by_request, 1) for bound in bounds(call, rows, cols, out.device))
    queries, scores = call.queries.unflatten(0, by_request), out.unflatten(0, by_request)
    weights = None if call.weights is None else call.weights.unflatten(0, by_request)

    width = max(min(cols, _CHUNK_COLS), dim)
    row_step = min(by_request[1], _CHUNK_ITEMS // (width * heads))
    request_step = _CHUNK_ITEMS // (width * max(row_step * heads, dim))
    for chunk in itertools.product(_slices(0, requests, request_step), _slices(0, by_request[1], row_step)):
        own_queries = convert(queries[chunk])
        for columns in _slices(int(start[chunk].min()), int(end[chunk].max()), _CHUNK_COLS):
            column = torch.arange(columns.start, columns.stop, device=out.device)
            keys, scales, exists = _keys_at(call, chunk[0], column)
            terms = (own_queries.flatten(1, 2) @ convert(keys).mT).unflatten(1, (-1, heads)).relu_()
            sums = _sum_heads(terms if weights is None else terms.mul_(convert(weights[chunk])[..., None]))
            values = (sums if scales is None else sums * convert(scales)[:, None]).where(exists[:, None], -torch.inf)
            target = scores[(*chunk, columns)]
            target.copy_(values.to(out.dtype).where((column >= start[chunk]) & (column < end[chunk]), target))
    return out


def _sum_heads(terms: Tensor) -> Tensor:
    """Over dimension 2, overwriting `terms`. `sum` would add in an order that depends on a column's place."""
    while (heads := terms.shape[2]) > 1:
        terms[:, :, : heads // 2].add_(terms[:, :, heads - heads // 2 :])
        terms = terms[:, :, : heads - heads // 2]
    return terms[:, :, 0] + 0  # a sum of zeros is +0


def _keys_at(call: Call, requests: slice, column: Tensor) -> tuple[Tensor, Tensor | None, Tensor]:
    """For each request and column: its key, its scale, and whether its page exists."""
    keys, scales = call.keys, call.key_scales
    if call.key_table is None:
        place: tuple[Tensor, ...] = (column[None],)
        exists = torch.ones_like(place[0], dtype=torch.bool)
    else:
        pages, page_size, dim = keys.shape
        table_row = table_rows(call.key_table, call.requests, count_key_sets(call))[requests]
        page = entries(call.key_table, table_row[:, None], column // page_size)
        exists = (page >= 0) & (page < pages)
        place = (page.where(exists, 0), column % page_size)
        if not pages:
            keys, scales = keys.new_zeros(1, page_size, dim), None
    gathered = keys.view(_BITS[keys.itemsize])[place].view(keys.dtype)  # torch cannot index FP8 everywhere
    return gathered, None if scales is None else scales[place], exists


def _slices(start: int, end: int, step: int) -> list[slice]:
    return [slice(first, min(first + step, end)) for first in range(start, end, step)]
