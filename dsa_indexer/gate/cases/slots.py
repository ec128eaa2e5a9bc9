"""Pages and offsets whose slots would wrap in 32 or 64 bits, for `top_k` and `index`. Such a slot must be -1.

Each wild value gets three rows: one that selects, one of exactly k columns, and one that is padded.
"""

import itertools
import random
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from dsa_indexer.gate.cases.hostile import INDEX_DTYPES, INT32, INT64, scattered
from dsa_indexer.gate.suite import Form, Trial
from dsa_indexer.ops.operator import AnyCall

# From the windows' lengths and k to a call with a start and an end for each row.
Windows = Callable[[list[int], int], AnyCall]

_HUGE_PAGE_SIZES = (2**20, 3 * 2**28 + 1)


class _Path(NamedTuple):
    """What decides a call's way through the output stage."""

    page_size: int | None
    dtype: torch.dtype  # of the wild values
    output: str = "aligned"  # a key of `_OUTPUTS`
    relative: bool = False
    requests: bool = False
    drop_masked: bool = False


# By how much k is under the rows' stride, and by how many bytes the first row is misaligned.
_OUTPUTS = {"aligned": (0, 0), "misaligned": (4, 4), "odd k": (1, 0)}


def wrapping_pages(windows: Windows, max_k: int, longest: int, chance: random.Random) -> Iterator[Trial]:
    """Yield calls in which every other page of a row is negative, or has slots around 2^31, 2^32 or 2^63."""
    paths = [
        *itertools.starmap(_Path, itertools.product((64, 48), INDEX_DTYPES, _OUTPUTS)),
        *itertools.starmap(_Path, itertools.product((1, 8, *_HUGE_PAGE_SIZES), INDEX_DTYPES)),
        _Path(64, torch.int32, relative=True),
        _Path(64, torch.int32, requests=True),
        _Path(64, torch.int32, relative=True, requests=True, drop_masked=True),
        _Path(48, torch.int64, "odd k", relative=True, requests=True),
    ]
    for number, path in enumerate(paths):
        page_size = path.page_size
        assert page_size is not None
        pages = _wild_pages(page_size, path.dtype)
        call = _three_rows_each(windows, len(pages), max_k, longest if number % 5 == 0 else 0, path)
        table = _sane_table(call, path)
        table[:, ::2] = pages.repeat_interleave(3)[:, None]
        if page_size in _HUGE_PAGE_SIZES:  # only an offset reaches the place in a page where its slots pass 2^31
            call = call._replace(offsets=INT32.max % page_size - 3 - call.starts)
        yield _trial(call, table, max_k, path, chance)


def wrapping_offsets(windows: Windows, max_k: int, longest: int, chance: random.Random) -> Iterator[Trial]:
    """Yield calls whose offsets take a window across 0, 2^31, 2^32 or 2^63, with a page table and without."""
    paths = [
        _Path(64, torch.int64, relative=True),
        _Path(64, torch.int32),
        _Path(48, torch.int64, "odd k", requests=True),
        _Path(48, torch.int32, "misaligned", relative=True),
        *itertools.starmap(_Path, itertools.product([None], INDEX_DTYPES, _OUTPUTS)),
        _Path(None, torch.int32, relative=True, drop_masked=True),
        _Path(None, torch.int64, relative=True),
    ]
    for number, path in enumerate(paths):
        offsets = _wild_offsets(max_k, path.dtype)
        call = _three_rows_each(windows, len(offsets), max_k, longest if number % 5 == 4 else 0, path)
        call = call._replace(offsets=offsets.repeat_interleave(3))
        table = _sane_table(call, path._replace(dtype=torch.int32)) if path.page_size else None
        yield _trial(call, table, max_k, path, chance)


def _wild_pages(page_size: int, dtype: torch.dtype) -> Tensor:
    """List the pages at which a slot reaches a power of two, either way, and those whose low half looks valid."""
    edges = [sign * (2**bits // page_size) for bits in (31, 32) for sign in (1, -1)]
    pages = [edge + step for edge in edges for step in (-1, 0, 1)]
    pages += [-1, -2, INT32.min, INT32.min + 1, INT32.max, 2**31, 2**32, 2**32 + 1, 1 - 2**32]
    pages += [INT64.min, INT64.min + 1, INT64.max, 2**63 // page_size, 2**64 // page_size + 1]
    return _those_that_fit(pages, dtype)


def _wild_offsets(k: int, dtype: torch.dtype) -> Tensor:
    """List the offsets that put an edge before a window, within it, or just at its first columns."""
    edges = (0, 2**31, -(2**31), 2**32, -(2**32), 2**63, -(2**63))
    steps = (-2 * k - 50, -k // 2, -5, -1, 0, 5)
    return _those_that_fit([edge + step for edge in edges for step in steps], dtype)


def _those_that_fit(values: list[int], dtype: torch.dtype) -> Tensor:
    limits = torch.iinfo(dtype)
    return torch.tensor([value for value in dict.fromkeys(values) if limits.min <= value <= limits.max], dtype=dtype)


def _three_rows_each(windows: Windows, count: int, max_k: int, longest: int, path: _Path) -> AnyCall:
    k = max_k - _OUTPUTS[path.output][0]
    return windows([max(longest, k + 9), k, k // 2 + 1] * count, k)


def _sane_table(call: AnyCall, path: _Path) -> Tensor:
    """Make a table that covers every window, with pages that differ and whose slots are all valid."""
    assert path.page_size is not None
    rows = len(call.starts)
    width = int(call.seq_lens.max()) // path.page_size + 2
    pages = torch.arange(rows * width) * 7919 % (INT32.max // path.page_size)
    return pages.view(rows, width).to(path.dtype)


def _trial(call: AnyCall, table: Tensor | None, max_k: int, path: _Path, chance: random.Random) -> Trial:
    """Give the call its table and the path's options, and the path's layout of the outputs."""
    requests = None
    if table is not None and path.requests:
        table, requests = scattered(table, chance, path.dtype, wild=0.1)
    call = call._replace(
        page_table=table,
        page_size=path.page_size,
        requests=requests,
        relative="indices" if path.relative else None,
        drop_masked=path.drop_masked,
    )
    return Trial([Form(call, out_stride=max_k, out_alignment=_OUTPUTS[path.output][1])])
