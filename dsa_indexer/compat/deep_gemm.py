"""DeepGEMM's FP8 and FP4 `mqa_logits` calls, as vLLM 0.35.0 and SGLang 1.0.1 make them, served by `score`.

docs/migrating.md lists the differences. The arguments keep DeepGEMM's names, since callers may give them by keyword.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from dsa_indexer import score
from dsa_indexer.kernels.score.config import MX_GROUP_ITEMS
from dsa_indexer.kernels.top_k.config import MAX_COLS
from dsa_indexer.ops.arguments import (
    INDEX_DTYPES,
    ArgumentTypeError,
    ArgumentValueError,
    require_int,
    require_row_vector,
    require_tensor,
)
from dsa_indexer.ops.calls import ScoreCall
from dsa_indexer.ops.device import target_of
from dsa_indexer.ops.dispatch import is_watched
from dsa_indexer.ops.score.api import score_from_starts
from dsa_indexer.ops.score.mxfp4 import widen
from dsa_indexer.ops.score.widening import MXFP4_DTYPE, launch_widening

__all__ = [
    "fp8_fp4_mqa_logits",
    "fp8_fp4_paged_mqa_logits",
    "fp8_mqa_logits",
    "fp8_paged_mqa_logits",
    "get_num_sms",
    "get_paged_mqa_logits_metadata",
]

_FP8 = torch.float8_e4m3fn
_ROW_ALIGNMENT = 256  # DeepGEMM's rows start on so many scores, which the servers' top-k kernels rely on
_SCALE_BYTES = 4
_FP4_DIM = _SCALE_BYTES * MX_GROUP_ITEMS  # a vector has one int32 of exponents
_FP4_BYTES = (torch.int8, torch.uint8, MXFP4_DTYPE)

Queries = Tensor | tuple[Tensor, Tensor | None]  # FP8, or FP4 with its exponents. The keys have the same format.


def fp8_mqa_logits(
    q: Queries,
    kv: tuple[Tensor, Tensor],
    weights: Tensor,
    cu_seq_len_k_start: Tensor,
    cu_seq_len_k_end: Tensor,
    clean_logits: bool = True,
    max_seqlen_k: int = 0,
) -> Tensor:
    """The scores of packed keys: `[rows, keys]`, or with a `max_seqlen_k` that wide, each window from column 0.

    Outside the windows is -inf if `clean_logits`, and otherwise anything.
    """
    queries, weights, is_fp4 = _in_fp8(q, weights, ("rows", "heads", "dim"))
    keys, scales = kv
    require_tensor("kv[0]", keys, _FP4_BYTES if is_fp4 else (_FP8,), queries.device)
    require_tensor("kv[1]", scales, (torch.int32 if is_fp4 else torch.float32,), queries.device)
    if is_fp4:
        keys, scales = as_mxfp4(keys, scales.flatten())
    if keys.dim() != 2:
        raise ArgumentValueError(f"kv[0] must have shape [keys, dim], got {list(keys.shape)}")
    require_int("max_seqlen_k", max_seqlen_k, MAX_COLS, minimum=0)
    rows, cols = queries.shape[0], keys.shape[0]
    require_row_vector("cu_seq_len_k_start", cu_seq_len_k_start, rows, queries.device)
    require_row_vector("cu_seq_len_k_end", cu_seq_len_k_end, rows, queries.device)
    call = ScoreCall(queries, keys, weights, cu_seq_len_k_end, key_scales=scales, starts=cu_seq_len_k_start)
    logits = _new_logits(queries, rows, max_seqlen_k or cols, clean_logits)[:, : max_seqlen_k or cols]
    return score_from_starts(call, logits) if max_seqlen_k else score(**call._asdict(), out=logits)


def fp8_paged_mqa_logits(
    q: Queries,
    kv_cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_table: Tensor,
    schedule_meta: Tensor | None,
    max_context_len: int,
    clean_logits: bool = False,
    indices: Tensor | None = None,
) -> Tensor:
    """The scores of paged keys, `[batch * next_n, max_context_len]`. The schedule and its `indices` are ignored.

    Beyond a row's length is -inf if `clean_logits`, and otherwise anything.
    """
    queries, weights, is_fp4 = _in_fp8(q, weights, ("batch", "next_n", "heads", "dim"))
    batch, next_n, _, dim = queries.shape
    keys, scales = split_cache(kv_cache, dim // 2 if is_fp4 else dim, queries.device)
    if is_fp4:
        keys, scales = as_mxfp4(keys, scales)
    require_int("max_context_len", max_context_len, MAX_COLS, minimum=0)
    require_tensor("context_lens", context_lens, INDEX_DTYPES, queries.device)
    require_tensor("block_table", block_table, INDEX_DTYPES, queries.device)
    if block_table.dim() != 2:
        raise ArgumentValueError(f"block_table must have shape [batch={batch}, pages], got {list(block_table.shape)}")
    if next_n > 1 and context_lens.shape == (batch, 1):
        context_lens = context_lens.expand(batch, next_n)
    page_size, needed = keys.shape[1], -(-max_context_len // keys.shape[1])
    if block_table.shape[1] > needed:  # what is left ends within a row's padding
        block_table = block_table[:, :needed]
    logits = _new_logits(queries, batch * next_n, max_context_len, clean_logits)
    out = logits[:, : block_table.shape[1] * page_size]
    score(
        queries.flatten(0, 1), keys, weights, context_lens,
        key_scales=scales, key_table=block_table, next_n=next_n, out=out,
    )  # fmt: skip
    return out if out.shape[1] == max_context_len else logits[:, :max_context_len]


def fp8_fp4_mqa_logits(
    q: Queries,
    kv: tuple[Tensor, Tensor],
    weights: Tensor,
    cu_seq_len_k_start: Tensor,
    cu_seq_len_k_end: Tensor,
    *more: Any,
    logits_dtype: torch.dtype = torch.float32,
    schedule_meta: Tensor | None = None,
    **options: Any,
) -> Tensor:
    """`fp8_mqa_logits` under its newer name, with no cleaning by default. The schedule is ignored.

    DeepGEMM's releases continue with `max_seqlen_k`, or with `clean_logits` and then that. A bool tells them apart.
    """
    names = ("clean_logits", "max_seqlen_k") if more and isinstance(more[0], bool) else ("max_seqlen_k",)
    if len(more) > len(names):
        raise ArgumentTypeError(
            "give what follows max_seqlen_k by keyword, since DeepGEMM's releases order it differently"
        )
    _require_fp32(logits_dtype)
    scorer = functools.partial(fp8_mqa_logits, clean_logits=False)
    return scorer(
        q, kv, weights, cu_seq_len_k_start, cu_seq_len_k_end, **dict(zip(names, more, strict=False)), **options
    )


def fp8_fp4_paged_mqa_logits(
    q: Queries,
    kv_cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_table: Tensor,
    schedule_meta: Tensor | None,
    max_context_len: int,
    clean_logits: bool = False,
    *,
    logits_dtype: torch.dtype = torch.float32,
    indices: Tensor | None = None,
) -> Tensor:
    """`fp8_paged_mqa_logits` under its newer name."""
    if not isinstance(clean_logits, bool):
        raise ArgumentTypeError(
            "give logits_dtype and indices by keyword, since DeepGEMM's releases order them differently"
        )
    _require_fp32(logits_dtype)
    return fp8_paged_mqa_logits(
        q, kv_cache, weights, context_lens, block_table, schedule_meta, max_context_len, clean_logits
    )


def get_paged_mqa_logits_metadata(
    context_lens: Tensor, block_kv: int, num_sms: int, indices: Tensor | None = None
) -> Tensor:
    """Zeros in the shape of DeepGEMM's schedule, which servers copy into their own buffers. `score` needs none."""
    return context_lens.new_zeros(num_sms + 1, 2, dtype=torch.int32)


def get_num_sms() -> int:
    """The current GPU's."""
    return target_of(torch.cuda.current_device()).sms


def _in_fp8(q: Queries, weights: Tensor, axes: tuple[str, ...]) -> tuple[Tensor, Tensor, bool]:
    """Return FP8 queries and their weights, and whether they came as FP4. Then the weights take their scales."""
    queries, exponents = q if isinstance(q, tuple | list) else (q, None)
    if exponents is not None and getattr(queries, "dtype", None) is _FP8:
        raise NotImplementedError("q is FP8 with block scales, but MXFP8 is not covered: keep DeepGEMM for it")
    require_tensor("q", queries, (_FP8,) if exponents is None else _FP4_BYTES, None)
    if queries.dim() != len(axes):
        raise ArgumentValueError(f"q must have shape [{', '.join(axes)}], got {list(queries.shape)}")
    if exponents is None:
        return queries, weights, False
    require_tensor("q[1]", exponents, (torch.int32,), queries.device)
    require_tensor("weights", weights, (torch.float32, torch.bfloat16, torch.float16), queries.device)
    rows_and_heads = (queries.shape[:-2].numel(), queries.shape[-2])
    if queries.shape[-1] != _FP4_DIM // 2 or exponents.shape != queries.shape[:-1] or weights.shape != rows_and_heads:
        raise ArgumentValueError(
            f"FP4 needs {_FP4_DIM // 2} bytes in q[0], one int32 in q[1] and one of the weights for each row and head, "
            f"got shapes {list(queries.shape)}, {list(exponents.shape)} and {list(weights.shape)}"
        )
    return *widen_fp4(queries, exponents, weights), True


def widen_fp4(codes: Tensor, exponents: Tensor, weights: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Turn FP4 vectors into FP8 ones and their scales. The scales of queries go into their weights."""
    needs_torch = is_watched((codes, exponents, weights)) or (weights is not None and weights.requires_grad)
    if needs_torch or not codes.is_cuda or not codes.numel():
        widened, scales = widen(*as_mxfp4(codes, exponents))
        return widened, scales if weights is None else weights * scales.view(weights.shape)
    widened = codes.new_empty(*codes.shape[:-1], _FP4_DIM, dtype=_FP8)
    scaled = codes.new_empty((exponents if weights is None else weights).shape, dtype=torch.float32)
    flat = as_mxfp4(codes.flatten(0, -2).contiguous(), exponents.flatten())
    factors = None if weights is None else weights.float().flatten()
    launch_widening(*flat, widened.flatten(0, -2), scaled.flatten(), factors)
    return widened, scaled


def as_mxfp4(vectors: Tensor, exponents: Tensor) -> tuple[Tensor, Tensor]:
    """View bytes, and one word of exponents for each vector, in MXFP4's dtypes."""
    return vectors.view(MXFP4_DTYPE), exponents[..., None].view(torch.float8_e8m0fnu)


def _require_fp32(logits_dtype: torch.dtype) -> None:
    if logits_dtype != torch.float32:
        raise NotImplementedError(f"a logits_dtype of {logits_dtype} is not covered: scores are torch.float32")


def split_cache(kv_cache: Tensor, key_bytes: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Views of the keys and the scales. Despite its shape, a page holds all its keys, then all their scales."""
    require_tensor("kv_cache", kv_cache, (torch.uint8,), device)
    shape, strides, width = kv_cache.shape, kv_cache.stride(), key_bytes + _SCALE_BYTES
    if len(shape) != 4 or not shape[1] or shape[2:] != (1, width):
        raise ArgumentValueError(
            f"kv_cache must have shape [pages, keys per page, 1, {key_bytes} + 4], got {list(shape)}"
        )
    pages, page_size, _, _ = shape
    if strides[3] != 1 or (strides[1] != width and page_size > 1) or strides[0] % 16:
        raise ArgumentValueError(
            "kv_cache is read in place, so each page must be contiguous and their stride a multiple of 16 bytes, got "
            f"strides {list(strides)}"
        )
    flat = kv_cache.as_strided((pages, page_size * width), (strides[0], 1))
    keys, scales = flat.split_with_sizes([page_size * key_bytes, page_size * _SCALE_BYTES], 1)
    vectors = keys.view(_FP8).as_strided((pages, page_size, key_bytes), (strides[0], key_bytes, 1))
    return vectors, scales.view(torch.float32)


def _new_logits(queries: Tensor, rows: int, cols: int, clean: bool) -> Tensor:
    """With each row's padding."""
    logits = queries.new_empty(rows, padded(cols), dtype=torch.float32)
    return logits.fill_(-torch.inf) if clean else logits


def padded(cols: int) -> int:
    return -(-cols // _ROW_ALIGNMENT) * _ROW_ALIGNMENT
