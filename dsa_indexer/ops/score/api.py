"""`score`: the public call, its checks, and its way to the kernel or the reference."""

import torch
from torch import Tensor

from dsa_indexer.kernels.score.config import (
    DIMS,
    KEY_ITEM_BYTES,
    MAX_HEADS,
    MAX_KEYS,
    MAX_PAGE_SIZE,
    MAX_QUERY_ROWS,
    ScoreConfig,
)
from dsa_indexer.ops.arguments import INDEX_DTYPES, INT32_MAX, ArgumentValueError, require_tensor, validate_buffer
from dsa_indexer.ops.calls import ScoreCall, ScoreResult, result_shape
from dsa_indexer.ops.dispatch import (
    Buffers,
    Dispatcher,
    explain_failure,
    is_watched,
    record,
    recorders,
    refuse_gradients,
)
from dsa_indexer.ops.operator import Operator, Output
from dsa_indexer.ops.paging import validate_table
from dsa_indexer.ops.score.launch import (
    KEY_ALIGNMENT,
    describe_score,
    has_aligned_strides,
    launch_score,
    require_aligned_keys,
)
from dsa_indexer.ops.score.reference import expected_scores, find_score_fault, write_scores
from dsa_indexer.ops.windows import bounds, validate_windows

VECTOR_DTYPES = tuple(getattr(torch, name) for name in KEY_ITEM_BYTES)
WEIGHT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
PAGE_SIZES = tuple(1 << bits for bits in range(MAX_PAGE_SIZE.bit_length()))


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
    columns: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Compute the indexer's scores, as fp32 `[rows, cols]` with -inf outside each row's window.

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
        columns: int32 or int64 `[rows, n]`. Only these are scored, and the result has their shape. They may repeat and
            come in any order. One outside its row's window, such as -1, scores -inf.
        out: An fp32 buffer of the result's shape. Without `columns`, only its windows are written.

    Raises:
        TypeError, ValueError: An argument is outside the contract, or requires gradients. Nothing was launched.
    """
    call = ScoreCall(
        queries, keys, weights, seq_lens, key_scales, key_table, starts, next_n, compress_ratio, requests, relative,
        columns,
    )  # fmt: skip
    refuse_gradients("score", queries=queries, keys=keys, weights=weights, key_scales=key_scales)
    (scores,) = _DISPATCHER.call(call, (out,))
    assert scores is not None
    return scores


def score_from_starts(call: ScoreCall, out: Tensor) -> Tensor:
    """Write each window at the front of its row of `out`, as far as it fits. vLLM's prefill asks DeepGEMM for that."""
    if out.is_cuda and out.numel() and not recorders and not is_watched(call):
        refuse_gradients(
            "score", queries=call.queries, keys=call.keys, weights=call.weights, key_scales=call.key_scales
        )
        try:
            launch_score(call, out, from_start=True)
        except Exception:
            explain_failure(validate_score, call)
            raise
        return out
    # The reference, the custom op and a capture know only the keys' own columns.
    scores = score(**call._asdict())
    rows, cols = scores.shape
    if cols:
        start, end = bounds(call, rows, cols, out.device)
        column = start[:, None] + torch.arange(out.shape[1], device=out.device)
        out.copy_(scores.gather(1, column.clamp(max=cols - 1)).where(column < end[:, None], out))
    return out


def validate_score(call: ScoreCall) -> tuple[int, int]:
    """Raise a `Refusal` that names the argument, unless `call` is within the contract. Return its scores' shape."""
    queries, keys, weights, _, key_scales, key_table = call[:6]
    require_tensor("queries", queries, VECTOR_DTYPES, None)
    shape = queries.shape
    device = queries.device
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
    if rows > MAX_QUERY_ROWS or cols > MAX_KEYS:
        raise ArgumentValueError(
            f"there may be at most {MAX_QUERY_ROWS} rows of queries and {MAX_KEYS} keys for each, got {rows} and {cols}"
        )
    if not keys.is_contiguous():
        _require_readable_in_place(keys)
    if key_scales is not None:
        require_tensor("key_scales", key_scales, (torch.float32,), device)
        if key_scales.shape != shape[:-1]:
            raise ArgumentValueError(
                f"key_scales must have shape {list(shape[:-1])}, one for each key, got {list(key_scales.shape)}"
            )
    if call.columns is not None:
        _require_columns(call.columns, rows, device)
    return result_shape(call)


def _require_columns(columns: Tensor, rows: int, device: torch.device) -> None:
    require_tensor("columns", columns, INDEX_DTYPES, device)
    if columns.dim() != 2 or columns.shape[0] != rows or columns.shape[1] > MAX_KEYS:
        raise ArgumentValueError(
            f"columns must have shape [rows={rows}, n] with n up to {MAX_KEYS}, got {list(columns.shape)}"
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
            f"keys are read in place, so each must be contiguous and their strides multiples of {KEY_ALIGNMENT} "
            f"bytes, got strides {list(keys.stride())} of {keys.dtype}. A server's page holds all its keys, then all "
            "their scales."
        )


def _validate(call: ScoreCall, buffers: Buffers) -> None:
    shape = validate_score(call)
    if buffers[0] is not None:
        validate_buffer("out", buffers[0], shape, torch.float32, call.queries.device)


def _allocate(call: ScoreCall, buffers: Buffers) -> tuple[Tensor]:
    (out,) = buffers
    return (call.queries.new_empty(*result_shape(call), dtype=torch.float32) if out is None else out,)


def _run(call: ScoreCall, buffers: Buffers) -> Buffers:
    """Write the windows of the caller's buffer, or all of a new one."""
    (out,) = _allocate(call, buffers)
    if recorders:
        record(call, buffers)
    run_score_variant(call, out, masks=buffers[0] is None)
    return (out,)


def run_score_variant(call: ScoreCall, out: Tensor, masks: bool, config: ScoreConfig | None = None) -> None:
    """Write the windows of `out`, and if it `masks`, -inf around them, by the kernel or the reference."""
    queries = call.queries
    if queries.is_cuda:
        launch_score(call, out, masks, config)
    elif queries.is_cpu:
        require_aligned_keys(call.keys)  # so that a test on the CPU finds what a GPU would refuse
        write_scores(call, out.fill_(-torch.inf) if masks else out)
    elif not queries.is_meta:
        raise ArgumentValueError(f"queries must be on a CUDA device or the CPU, got {queries.device}")


_INPUTS = (
    "Tensor queries, Tensor keys, Tensor? weights, Tensor? seq_lens, Tensor? key_scales, Tensor? key_table, "
    "Tensor? starts, SymInt next_n, SymInt compress_ratio, Tensor? requests, str? relative"
)
_DISPATCHER = Dispatcher(
    functional_schema=f"score({_INPUTS}, Tensor? columns=None) -> Tensor",
    into_schema=f"score.into({_INPUTS}, Tensor(a!) out, Tensor? columns=None) -> ()",
    call_type=ScoreCall,
    validate=_validate,
    allocate=_allocate,
    run=_run,
)

SCORE = Operator(
    call_type=ScoreCall,
    result_type=ScoreResult,
    outputs=lambda call: {"out": Output(result_shape(call), torch.float32)},
    row_inputs=("queries", "weights", "seq_lens", "key_table", "starts", "requests", "columns"),
    validate=validate_score,
    run=lambda call, result, config: run_score_variant(call, result.scores, True, config),
    describe=describe_score,
    reference=expected_scores,
    find_fault=find_score_fault,
)
