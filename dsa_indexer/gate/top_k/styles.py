"""The ways to ask for one selection: the same rows under other layouts, windows and output options."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dsa_indexer.gate.top_k.draw import Draw
from dsa_indexer.ops.calls import TopKCall
from dsa_indexer.ops.top_k.reference import top_k_windows


class Style(NamedTuple):
    deterministic: bool = False
    ties: str = "first"
    windows: bool = False
    misaligned: bool = False
    index_dtype: torch.dtype = torch.int32
    strided_indices: bool = False
    compress_ratio: int = 1
    offsets: bool = False
    page_size: int | None = None


PLAIN = Style()
WINDOWED = Style(deterministic=True, windows=True, misaligned=True, index_dtype=torch.int64)
PAGED = Style(deterministic=True, ties="last", strided_indices=True, compress_ratio=4, offsets=True, page_size=48)
RAGGED = Style(ties="last", windows=True, misaligned=True, offsets=True)


def tour(draw: Draw) -> list[tuple[Style, int]]:
    """Styles that between them use every option, each with its own k: the largest, an odd one, and so on."""
    ks = (draw.max_k, draw.max_k * 11 // 16 + 1, draw.max_k - 1, draw.random.randint(1, min(draw.max_k, 40)))
    return list(zip((PLAIN, WINDOWED, PAGED, RAGGED), ks, strict=True))


def pack(draw: Draw, rows: Sequence[Tensor], k: int, style: Style) -> TopKCall:
    """A call whose windows hold `rows`, with garbage all around them."""
    starts = [draw.random.randrange(41) if style.windows else 0 for _ in rows]
    ends = [start + len(row) for start, row in zip(starts, rows, strict=True)]
    scores = _buffer(draw, len(rows), max(ends), style)
    for index, (row, start, end) in enumerate(zip(rows, starts, ends, strict=True)):
        scores[index, start:end] = row
    tokens = [end * style.compress_ratio + draw.random.randrange(style.compress_ratio) for end in ends]
    call = TopKCall(scores, _indices(draw.indices(tokens), style), k, compress_ratio=style.compress_ratio)
    if style.windows:
        call = call._replace(starts=_indices(draw.indices(starts), style))
    return with_outputs(draw, call, style)


def with_outputs(draw: Draw, call: TopKCall, style: Style) -> TopKCall:
    """`call` with the style's order, ties, offsets and page table."""
    rows, cols = call.scores.shape
    call = call._replace(deterministic=style.deterministic, ties=style.ties)
    if style.offsets:
        call = call._replace(offsets=_indices(draw.integers(-5, 200, rows), style))
    if style.page_size:  # some offset columns lie before the table and some past it
        table = draw.integers(0, 2**30 // style.page_size, rows // call.next_n, cols // style.page_size + 1)
        call = call._replace(page_table=_indices(table, style), page_size=style.page_size)
    return call


def surround(draw: Draw, call: TopKCall, *, padding: int = 0, offset: int = 0) -> TopKCall:
    """`call` with its windows copied into a slice of a garbage-filled buffer."""
    rows, cols = call.scores.shape
    start, end = top_k_windows(call)
    column = torch.arange(cols, device=draw.device)
    scores = draw.garbage(rows, cols, cols + padding, offset)
    scores.copy_(call.scores.where((column >= start[:, None]) & (column < end[:, None]), scores))
    return call._replace(scores=scores)


def _buffer(draw: Draw, rows: int, cols: int, style: Style) -> Tensor:
    if style.misaligned:  # an odd stride gives the rows every alignment
        return draw.garbage(rows, cols, (cols + 2) | 1, offset=draw.random.randint(1, 7))
    cols += -cols % 64
    return draw.garbage(rows, cols, cols)


def _indices(tensor: Tensor, style: Style) -> Tensor:
    tensor = tensor.to(style.index_dtype)
    return torch.stack([~tensor, tensor], dim=-1)[..., 1] if style.strided_indices else tensor
