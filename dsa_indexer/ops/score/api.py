"""`score`: validate, allocate, run."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from dsa_indexer.kernels.score.config import DIMS, KEY_ITEM_BYTES, MAX_HEADS, ScoreConfig
from dsa_indexer.kernels.top_k.config import MAX_COLS
from dsa_indexer.ops.arguments import INT32_MAX, ArgumentValueError, require_tensor, validate_buffer
from dsa_indexer.ops.calls import ScoreCall, ScoreResult, shape_of
from dsa_indexer.ops.dispatch import is_watched, recorders, refuse_gradients, vmap_by_looping
from dsa_indexer.ops.operator import Operator, Output, tensors_of
from dsa_indexer.ops.paging import validate_table
from dsa_indexer.ops.score.launch import (
    KEY_ALIGNMENT,
    MAX_PAGE_SIZE,
    MAX_SCORE_ROWS,
    ScoreLauncher,
    describe_score,
    has_aligned_strides,
    launch_score,
    prepare_score,
    reads_in_place,
)
from dsa_indexer.ops.score.reference import expected_scores, find_score_fault, write_windows
from dsa_indexer.ops.score.repeats import Repeats
from dsa_indexer.ops.windows import bounds, validate_windows

_repeats: Repeats[ScoreLauncher] = Repeats()


def score(
    queries: Tensor,
    keys: Tensor,
    weights: Tensor | None,
    seq_lens: Tensor | None,
    *,
    key_scales: Tensor | None = None,
    key_table: Tensor | None = None,
    starts: Tensor | None = None,
    next_n: int = 1,
    compress_ratio: int = 1,
    requests: Tensor | None = None,
    relative: str | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The indexer's scores, as fp32 `[rows, cols]` with -inf outside each row's window.

        score[r, c] = key_scales[c] * sum over h of weights[r, h] * relu(queries[r, h] . keys[c])

    On one GPU architecture, a score's bits depend on its own query, weights, key and scale alone. CUDA tensors run the
    kernel on the current stream with no host sync; CPU tensors run the torch reference. It carries no gradients.

    Args:
        queries: `[rows, heads, dim]` in float8_e4m3fn, bf16 or fp16, with 1 to 64 heads and a dim of 64, 128 or 256.
        keys: In the queries' dtype: packed as `[cols, dim]`, or paged as `[pages, keys per page, dim]` with a power of
            two of keys up to 256. They are read in place, so each starts on 16 bytes.
        weights: `[rows, heads]` in fp32, bf16 or fp16, or None for ones.
        seq_lens: Where rows end, or None for whole rows, as in `top_k`.
        key_scales: fp32 `[cols]` or `[pages, keys per page]`, or None for ones.
        key_table: `[batch, n]` or `[rows, n]`, the page of each run of columns, for paged keys. The columns of an
            entry that names no page score -inf.
        starts: `[rows]`, the first column of each window.
        next_n: Rows per request, for speculative decoding.
        compress_ratio: Tokens per column.
        requests: `[batch]` or `[rows]`, the row of `key_table` that each uses. The table may then have any number of
            rows, and an entry that names none scores -inf.
        relative: "lengths" if they count from the window's start.
        out: An fp32 `[rows, cols]` buffer. Only its windows are written.

    Raises:
        TypeError, ValueError: An argument is outside the contract, or requires gradients. Nothing was launched.
    """
    call = ScoreCall(
        queries, keys, weights, seq_lens, key_scales, key_table, starts, next_n, compress_ratio, requests, relative
    )
    watched = is_watched(queries, keys, weights, seq_lens, key_scales, key_table, starts, requests, out)
    shape, launcher = (not watched and _repeats.recall(call, (out,))) or (validate_score(call), None)
    if out is not None and not launcher:
        validate_buffer("out", out, shape, torch.float32, queries)
    refuse_gradients("score", queries=queries, keys=keys, weights=weights, key_scales=key_scales)
    if watched:
        if out is None:
            return torch.ops.dsa_indexer.score(*call)
        torch.ops.dsa_indexer.score.into(*call, out)
        return out
    scores = queries.new_empty(shape, dtype=torch.float32) if out is None else out
    if launcher:
        launcher.run(call, scores)
    else:
        run_score(call, scores, masks=out is None)
        if scores.is_cuda and scores.numel() and reads_in_place(queries):
            _repeats.remember(call, (out,), shape, prepare_score(call, masks=out is None))
    if out is not None:
        increment_version(out)  # so that a backward pass that saved the old contents raises
    return scores


VECTOR_DTYPES = tuple(getattr(torch, name) for name in KEY_ITEM_BYTES)
WEIGHT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
PAGE_SIZES = tuple(1 << bits for bits in range(MAX_PAGE_SIZE.bit_length()))


def validate_score(call: ScoreCall) -> tuple[int, int]:
    """Raise TypeError or ValueError, naming the argument, unless `call` is within the contract.

    Returns the rows and columns of its scores, which are slow to read again.
    """
    queries, keys, weights, _, key_scales, key_table = call[:6]
    require_tensor("queries", queries, VECTOR_DTYPES, None)
    shape, device = queries.shape, queries.device
    if len(shape) != 3 or not 1 <= shape[1] <= MAX_HEADS or shape[2] not in DIMS:
        raise ArgumentValueError(
            f"queries must have shape [rows, heads, dim] with 1 to {MAX_HEADS} heads and a dim in {DIMS}, "
            f"got {list(shape)}"
        )
    rows, heads, dim = shape
    if weights is not None:
        require_tensor("weights", weights, WEIGHT_DTYPES, device)
        if weights.shape != (rows, heads):
            raise ArgumentValueError(f"weights must have shape [rows={rows}, heads={heads}], got {list(weights.shape)}")
    batch = validate_windows(call, rows, device)
    if call.relative is not None and call.relative != "lengths":
        raise ArgumentValueError(
            f"relative must be None or 'lengths', since scores have no indices, got {call.relative!r}"
        )

    require_tensor("keys", keys, (queries.dtype,), device)
    shape = keys.shape
    if key_table is None:
        if len(shape) != 2 or shape[1] != dim:
            raise ArgumentValueError(f"keys must have shape [cols, dim={dim}] without a key_table, got {list(shape)}")
        if call.requests is not None:
            raise ArgumentValueError("requests needs key_table too, got key_table=None")
        cols = shape[0]
    else:
        _require_pages(shape, dim)
        cols = validate_table("key_table", key_table, call.requests, rows, batch, device) * shape[1]
    if rows > MAX_SCORE_ROWS or cols > MAX_COLS:
        raise ArgumentValueError(
            f"there may be at most {MAX_SCORE_ROWS} rows of queries and {MAX_COLS} keys for each, got {rows} and {cols}"
        )
    if not keys.is_contiguous():
        _require_readable_in_place(keys)
    if key_scales is not None:
        require_tensor("key_scales", key_scales, (torch.float32,), device)
        if key_scales.shape != shape[:-1]:
            raise ArgumentValueError(
                f"key_scales must have shape {list(shape[:-1])}, one for each key, got {list(key_scales.shape)}"
            )
    return rows, cols


def require_aligned_keys(keys: Tensor) -> None:
    """Apart from the other checks, since a traced tensor has no address."""
    if keys.data_ptr() % KEY_ALIGNMENT:
        raise ArgumentValueError(
            f"keys must start on {KEY_ALIGNMENT} bytes to be read in place, got address {keys.data_ptr():#x}"
        )


def _require_pages(keys_shape: torch.Size, dim: int) -> None:
    if len(keys_shape) != 3 or keys_shape[2] != dim or keys_shape[1] not in PAGE_SIZES:
        raise ArgumentValueError(
            f"keys must have shape [pages, keys per page, dim={dim}] with a key_table, and a page a power of two of "
            f"keys up to {MAX_PAGE_SIZE}, got {list(keys_shape)}"
        )
    if keys_shape[0] > INT32_MAX:
        raise ArgumentValueError(f"keys may have at most {INT32_MAX} pages, got {keys_shape[0]}")


def _require_readable_in_place(keys: Tensor) -> None:
    if not has_aligned_strides(keys):
        raise ArgumentValueError(
            f"keys are read in place, so each must be contiguous and their strides multiples of {KEY_ALIGNMENT} bytes, got "
            f"strides {list(keys.stride())} of {keys.dtype}. A server's page holds all its keys, then all their scales."
        )


def run_score(call: ScoreCall, out: Tensor, masks: bool = False) -> Tensor:
    """Write the windows of `out` behind torch's back, and if it `masks`, -inf around them."""
    require_aligned_keys(call.keys)
    for recorder in recorders[-1:]:  # a copy, since another thread may just be leaving its block
        recorder.record(call, (None if masks else out,))
    if out.is_cuda:
        launch_score(call, out, masks)
    elif out.is_cpu:
        write_windows(call, out.fill_(-torch.inf) if masks else out)
    elif not out.is_meta:
        raise ArgumentValueError(f"queries must be on a CUDA device or the CPU, got {out.device}")
    return out


_INPUTS = (
    "Tensor queries, Tensor keys, Tensor? weights, Tensor? seq_lens, Tensor? key_scales, Tensor? key_table, "
    "Tensor? starts, SymInt next_n, SymInt compress_ratio, Tensor? requests, str? relative"
)


@torch.library.custom_op("dsa_indexer::score", mutates_args=(), schema=f"({_INPUTS}) -> Tensor")
def _functional(*arguments: Any) -> Tensor:
    """Both ops validate again: an exported program checks its inputs' shapes, but not their strides."""
    call = ScoreCall(*arguments)
    return run_score(call, _unwritten(call, validate_score(call)), masks=True)


@torch.library.custom_op("dsa_indexer::score.into", mutates_args=("out",), schema=f"({_INPUTS}, Tensor(a!) out) -> ()")
def _into(*arguments: Any) -> None:
    call, out = ScoreCall(*arguments[:-1]), arguments[-1]
    validate_buffer("out", out, validate_score(call), torch.float32, call.queries)
    run_score(call, out)


def _unwritten(call: ScoreCall, shape: tuple[int, int]) -> Tensor:
    return call.queries.new_empty(shape, dtype=torch.float32)


@_functional.register_fake
def _(*arguments: Any) -> Tensor:
    call = ScoreCall(*arguments)
    return _unwritten(call, shape_of(call))


@_functional.register_vmap
def _(*arguments: Any) -> tuple[Tensor, int]:
    (scores,), (dim,) = vmap_by_looping(lambda *member: [_functional(*member)])(*arguments)
    return scores, dim


_into.register_fake(lambda *arguments: None)  # an op that only fills a buffer has no shape to infer


def score_from_starts(call: ScoreCall, out: Tensor) -> Tensor:
    """Write as much of each window as fits into a new `out` of any width, and nothing else."""
    (rows, cols), tensors = validate_score(call), tensors_of(call)
    if out.is_cuda and not recorders and not is_watched(*tensors.values()):
        refuse_gradients("score", **tensors)
        require_aligned_keys(call.keys)
        launch_score(call, out, from_start=True)
    elif cols:  # the reference, the custom op and a capture know only the keys' own columns
        scores, (start, end) = score(**call._asdict()), bounds(call, rows, cols, out.device)
        column = start[:, None] + torch.arange(out.shape[1], device=out.device)
        out.copy_(scores.gather(1, column.clamp(max=cols - 1)).where(column < end[:, None], out))
    return out


def run_score_variant(
    call: ScoreCall, out: Tensor, masks: bool, config: ScoreConfig | None, sms: int | None = None
) -> None:
    """As `launch.launch`, but CPU tensors run the reference."""
    if out.is_cuda:
        launch_score(call, out, masks, config, sms)
    else:
        run_score(call, out, masks)


SCORE = Operator(
    call_type=ScoreCall,
    result_type=ScoreResult,
    outputs=lambda call: {"out": Output(shape_of(call), torch.float32)},
    row_inputs=("queries", "weights", "seq_lens", "key_table", "starts", "requests"),
    validate=validate_score,
    run=lambda call, result, config: run_score_variant(call, result.scores, True, config),
    describe=describe_score,
    reference=expected_scores,
    find_fault=find_score_fault,
)
