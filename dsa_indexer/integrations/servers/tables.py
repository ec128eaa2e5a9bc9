"""Turns the servers' tables of pages into those with which `index` reads each key the least often. No host sync."""

import math

import torch
from torch import Tensor

from dsa_indexer.kernels.score.config import MAX_PAGE_SIZE


def requests_of_rows(bounds: Tensor, rows: int) -> Tensor:
    """Name each row's request, from where the requests' rows begin and the last one's end. A later row names none."""
    numbers = torch.arange(rows, dtype=bounds.dtype, device=bounds.device)
    return torch.searchsorted(bounds[1:], numbers, right=True, out_int32=True)


def first_equal_rows(table: Tensor) -> Tensor:
    """Name, for each row of a table that repeats a request's pages for all its tokens, the first row of its run."""
    begins_run = (table != table.roll(1, 0)).any(1)
    return (torch.arange(len(table), device=table.device) * begins_run).cummax(0).values


def in_even_pages(keys: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
    """View pages of any size as pages of a power of two, and give the table of those.

    vLLM sizes a hybrid model's pages by its recurrent state. They may be padded, so the view has a page at every place
    where one could begin, and the table names only those that do.
    """
    pages, size, dim = keys.shape
    part = math.gcd(size, MAX_PAGE_SIZE)
    if part == size:
        return keys, table
    page_stride, key_stride, _ = keys.stride()
    step = math.gcd(page_stride, part * key_stride)
    last = (pages - 1) * page_stride + (size - part) * key_stride
    parts = keys.as_strided((last // step + 1, part, dim), (step, key_stride, 1))
    within_page = torch.arange(0, size * key_stride // step, part * key_stride // step, device=table.device)
    return parts, torch.add(within_page, table[..., None], alpha=page_stride // step).flatten(1)
