"""Keeps only the part of a cache that a call's windows name, and puts it back where it was.

A cache may fill the GPU, while a call reads a few of its pages. Here, a packed key counts as a page of one key.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from dsa_indexer.capture.layout import Layout, aligned_bytes
from dsa_indexer.ops.calls import count_key_sets
from dsa_indexer.ops.operator import AnyCall, tensors_of
from dsa_indexer.ops.paging import table_rows
from dsa_indexer.ops.windows import bounds

CACHE_INPUTS = ("keys", "key_scales")
PACKED_RUN = 256  # packed keys are kept in aligned runs, since a kernel loads whole tiles around a window

_CHUNK_BYTES = 2**25  # what copying pages may take of the GPU's memory
_CPU = torch.device("cpu")
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}  # torch cannot index FP8 everywhere


class Selection(NamedTuple):
    """Some pages of a tensor, not copied yet."""

    source: Tensor
    numbers: Tensor

    @property
    def nbytes(self) -> int:
        return len(self.numbers) * _page_bytes(self.source)

    def on_host(self) -> Tensor:
        source = _bits(self.source.detach())
        pages = torch.empty((len(self.numbers), *source.shape[1:]), dtype=source.dtype, device=_CPU)
        for chunk in _chunks(pages):
            pages[chunk] = source[self.numbers[chunk].to(source.device, torch.int64)].cpu()
        return pages.view(self.source.dtype)


class Place(NamedTuple):
    """Where an input lies in a buffer that it may share with the other."""

    layout: Layout
    dtype: torch.dtype
    first: int = 0  # bytes from the first key

    @property
    def end(self) -> int:
        return self.first + self.layout.extent * self.dtype.itemsize


def named_pages(call: AnyCall) -> Tensor:
    """The pages that exist and that some window reaches into, ascending, as int32 on the CPU. Waits for the GPU."""
    given, needed = tensors_of(call), ("seq_lens", "starts", "key_table", "requests")
    call = call._replace(**{name: given[name].cpu() for name in needed if name in given})
    table, pages = call.key_table, len(call.keys)
    if table is None:
        (runs,) = _reached(call, 1, pages, PACKED_RUN)
        named = runs.repeat_interleave(PACKED_RUN)[:pages].nonzero().flatten()
    else:
        page_size, key_sets = call.keys.shape[1], count_key_sets(call)
        reached = _reached(call, key_sets, table.shape[1] * page_size, page_size)
        row = table_rows(table, call.requests, key_sets)
        named = table[row[row >= 0]][reached[row >= 0]].unique()
    return named[(named >= 0) & (named < pages)].int()


def distance(keys: Tensor, scales: Tensor) -> int | None:
    """Bytes from the first key to the first scale, if the two are interleaved in one buffer."""
    first = scales.data_ptr() - keys.data_ptr()
    keys_end, scales_end = Place(Layout.of(keys), keys.dtype).end, Place(Layout.of(scales), scales.dtype, first).end
    return first if max(first, 0) < min(keys_end, scales_end) else None


def span(places: dict[str, Place]) -> int:
    """The bytes of their buffer."""
    return max(place.end for place in places.values()) - min(place.first for place in places.values())


def allocate(places: dict[str, Place], device: torch.device) -> dict[str, Tensor]:
    """Views of one zeroed buffer, which ends with the last of them, so that memcheck sees an overrun."""
    lowest = min(places.values(), key=lambda place: place.first)
    buffer = aligned_bytes(lowest.layout.alignment + span(places), device)
    lead = lowest.layout.alignment - lowest.first
    return {
        name: buffer[lead + place.first : lead + place.end].view(place.dtype).as_strided(*place.layout[:2])
        for name, place in places.items()
    }


def put_back(target: Tensor, numbers: Tensor, pages: Tensor) -> None:
    """Undo a `Selection`."""
    distinct = tuple(slice(None if stride else 1) for stride in target.stride())  # torch writes no expanded tensor
    target, pages = _bits(target)[distinct], _bits(pages)[(slice(None), *distinct[1:])]
    for chunk in _chunks(pages):
        places = numbers[chunk].long().clamp(max=len(target) - 1)
        target[places.to(target.device)] = pages[chunk].to(target.device)


def renumber(table: Tensor, numbers: Tensor, pages: int) -> Tensor:
    """A CPU table, for a cache of the pages `numbers` alone. Entries that named none of the `pages` are kept."""
    entries = table.contiguous().long()
    new = torch.searchsorted(numbers.long(), entries).where(torch.isin(entries, numbers.long()), -1)
    return new.where((entries >= 0) & (entries < pages), entries).to(table.dtype)


def _reached(call: AnyCall, requests: int, cols: int, run: int) -> Tensor:
    """For each request, which runs of columns hold a part of one of its windows."""
    rows, runs = len(call.queries), -(-cols // run)
    edges = torch.zeros(requests, runs + 1, dtype=torch.int32, device=_CPU)
    if rows:
        start, end = (bound.view(requests, -1) for bound in bounds(call, rows, cols, _CPU))
        has_columns = (start < end).int()
        edges.scatter_add_(1, start // run, has_columns).scatter_add_(1, (end + run - 1) // run, -has_columns)
    return edges.cumsum_(1)[:, :runs] > 0


def _chunks(pages: Tensor) -> list[slice]:
    step = max(_CHUNK_BYTES // _page_bytes(pages), 1)
    return [slice(first, first + step) for first in range(0, len(pages), step)]


def _page_bytes(tensor: Tensor) -> int:
    return math.prod(tensor.shape[1:]) * tensor.itemsize


def _bits(tensor: Tensor) -> Tensor:
    return tensor.view(_BITS[tensor.itemsize])
