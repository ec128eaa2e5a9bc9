"""Does the work of `index`: scores a chunk of rows into a scratch and selects from it, chunk after chunk.

    | top_k's spill, if a row can be long | a chunk's scores, each row padded to a cache line |

A wide call that would take several chunks goes to the fused kernels. Then the scratch holds a list for each row.
The stream's order alone keeps one chunk from overwriting the scores of the one before.
"""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from dsa_indexer.kernels.fused.config import Config as FusedConfig
from dsa_indexer.kernels.indexer.config import Config as ScorerConfig
from dsa_indexer.kernels.top_k.config import Config as SelectorConfig
from dsa_indexer.ops.index import fused, fused_plan
from dsa_indexer.ops.index.call import Call, count_requests, scoring_of, selection_of
from dsa_indexer.ops.indexer import launch as scorer
from dsa_indexer.ops.indexer.call import shape_of
from dsa_indexer.ops.indexer.reference import write_windows
from dsa_indexer.ops.results import AnyResult, rows_of
from dsa_indexer.ops.top_k import launch as selector
from dsa_indexer.ops.top_k.plan import SCRATCH_BYTES as SPILL_BYTES
from dsa_indexer.ops.top_k.reference import fill
from dsa_indexer.ops.windows import is_staggered

SCRATCH_BYTES = 128 * 2**20
MAX_COLS = (SCRATCH_BYTES - SPILL_BYTES) // 4

# torch's allocator keeps a block of every larger size that it is asked for, so a growing context must ask for few.
_ALLOCATION_BYTES = (2**20, 8 * 2**20, SPILL_BYTES + 4 * 2**20, SCRATCH_BYTES)
_LINE_SCORES = 32
_TILE_ROWS = 16  # the scorer multiplies a tile of keys by so many rows at once, if they have 32 heads


class Variant(NamedTuple):
    """What the gate sets in place of the plan's choice."""

    scorer: ScorerConfig | None = None
    selector: SelectorConfig | None = None
    fused: FusedConfig | None = None  # in place of both. The scratch then holds each row's list, and not its scores.


class Plan(NamedTuple):
    rows: int
    request_rows: int
    cols: int
    chunk_rows: int
    pitch: int  # in scores
    spill_bytes: int
    allocation_bytes: int
    fused: FusedConfig | None


_PLANNED = Variant()


def run(call: Call, result: AnyResult, workspace: Tensor | None = None, variant: Variant = _PLANNED) -> None:
    """Fill the buffers of `result`, for CPU tensors or on the current stream. A smaller workspace takes more chunks."""
    plan = plan_of(call, bytes_of(workspace), variant)
    rows, request_rows, chunk_rows = plan.rows, plan.request_rows, plan.chunk_rows
    if not rows:
        return
    if plan.fused:
        variant = Variant(fused=plan.fused)
    scores, scratch = scratch_of(call, plan, workspace)
    if chunk_rows == rows:
        _run_chunk(call, result, scores, scratch, variant)
        return
    spill = scratch[: plan.spill_bytes // 4]
    for chunk in _cut(rows, request_rows, chunk_rows):
        part = _take(call, chunk, rows, request_rows)
        _run_chunk(part, rows_of(result, chunk), scores[: chunk.stop - chunk.start], spill, variant)


def bytes_of(workspace: Tensor | None) -> int:
    return SCRATCH_BYTES if workspace is None else workspace.nbytes


def scratch_of(call: Call, plan: Plan, workspace: Tensor | None) -> tuple[Tensor, Tensor]:
    """A chunk's scores, and the whole scratch as fp32, which starts with the spill."""
    if workspace is None:
        # Through a storage, since torch's deterministic mode would fill a new tensor.
        storage = torch.UntypedStorage(plan.allocation_bytes, device=call.queries.device)
        scratch = call.queries.new_empty(0, dtype=torch.float32).set_(storage)
    else:
        scratch = workspace.flatten()[: workspace.nbytes // 4 * 4].view(torch.float32)
    offset = scratch.storage_offset() + plan.spill_bytes // 4
    return scratch.as_strided((plan.chunk_rows, plan.cols), (plan.pitch, 1), offset), scratch


def min_length_of(call: Call, result: AnyResult) -> int:
    """A window of at most k is listed without its scores, unless they decide what is written."""
    return 1 if result.values is not None or call.drop_masked else call.k + 1


def plan_of(call: Call, available: int = SCRATCH_BYTES, variant: Variant = _PLANNED) -> Plan:
    """Within `available` bytes of scratch. Raises ValueError if they hold no row."""
    rows, cols = shape_of(scoring_of(call))
    requests, packed = count_requests(call, rows), call.key_table is None
    queries, config = call.queries, variant.fused if cols else None
    if rows * cols > MAX_COLS and variant == _PLANNED and queries.is_cuda and fused_plan.pays(cols, queries.itemsize):
        config = fused.config_for(call)
    return _plan(rows, requests, cols, call.k, packed, queries.device, available, bool(variant.selector), config)


def describe(call: Call) -> str:
    """How many chunks a CUDA call takes, which kernels run the first, and on which GPU."""
    plan, device = plan_of(call), call.queries.device
    if not plan.rows:
        return f"no kernel on {torch.cuda.get_device_name(device)}"
    chunks = list(_cut(plan.rows, plan.request_rows, plan.chunk_rows))
    if plan.fused:
        return f"{len(chunks)} x kernels {plan.fused.label} on {torch.cuda.get_device_name(device)}"
    first = _take(call, chunks[0], plan.rows, plan.request_rows)
    scores = torch.empty(1, device=device).expand(plan.chunk_rows, plan.cols)
    scoring = scorer.describe(scoring_of(first)).partition(" on ")[0]
    return f"{len(chunks)} x {scoring} and {selector.describe(selection_of(first, scores))}"


def _run_chunk(call: Call, result: AnyResult, scores: Tensor, spill: Tensor, variant: Variant) -> None:
    min_length = min_length_of(call, result)
    if scores.is_cuda and variant.fused and scores.numel():
        fused.launch(call, result, scores, variant.fused, min_length)
    elif scores.is_cuda:
        scorer.launch(scoring_of(call), scores, config=variant.scorer, min_length=min_length)
        selector.launch(selection_of(call, scores), result, variant.selector, workspace=spill)
    else:
        fill(selection_of(call, write_windows(scoring_of(call), scores)), result)


@functools.lru_cache(maxsize=4096)
def _plan(
    rows: int, requests: int, cols: int, k: int, packed: bool, device: torch.device, available: int,
    any_selector: bool, config: FusedConfig | None = None,
) -> Plan:  # fmt: skip
    pitch, request_rows = _round_up(max(cols, 1), _LINE_SCORES), rows // max(requests, 1)
    # Fewer rows never get smaller blocks, so a chunk needs no spill unless the whole call would.
    spill_bytes = selector.workspace_bytes(rows, cols, torch.float32, k, device)
    if any_selector and device.type == "cuda":
        spill_bytes = SPILL_BYTES
    max_rows = min(MAX_COLS // pitch, (available - spill_bytes) // (4 * pitch))
    if config:  # the lists take the place of the scores, and nothing spills
        cols = pitch = config.list_bytes(cols) // 4
        spill_bytes, max_rows = 0, min(available, SCRATCH_BYTES) // (4 * pitch)
    if rows <= max_rows:
        allocation_bytes = next(size for size in _ALLOCATION_BYTES if size >= spill_bytes + 4 * pitch * rows)
        return Plan(rows, request_rows, cols, rows, pitch, spill_bytes, allocation_bytes, config)
    if max_rows < 1:
        raise ValueError(f"workspace must have at least {spill_bytes + 4 * pitch} bytes, got {available}")
    if request_rows > max_rows:
        chunk_rows = _even_share(request_rows, max_rows, _TILE_ROWS)
    else:  # paged requests share no tile of keys
        multiple = _TILE_ROWS // math.gcd(_TILE_ROWS, request_rows) if packed else 1
        chunk_rows = request_rows * _even_share(requests, max_rows // request_rows, multiple)
    return Plan(rows, request_rows, cols, chunk_rows, pitch, spill_bytes, SCRATCH_BYTES, config)


def _even_share(total: int, limit: int, multiple: int) -> int:
    """The size of the fewest parts, as equal as can be, that stay within `limit` and, if it allows, are multiples."""
    multiple = multiple if multiple <= limit else 1
    parts = math.ceil(total / (limit - limit % multiple))
    return _round_up(math.ceil(total / parts), multiple)


def _cut(rows: int, request_rows: int, chunk_rows: int) -> Iterator[slice]:
    """Each chunk holds whole requests, or lies within one."""
    span = request_rows if chunk_rows < request_rows else rows
    for start in range(0, rows, span):
        for first in range(start, start + span, chunk_rows):
            yield slice(first, min(first + chunk_rows, start + span))


def _take(call: Call, chunk: slice, rows: int, request_rows: int) -> Call:
    """The call of one chunk, made of views: nothing is launched or copied."""
    request, done = divmod(chunk.start, request_rows)
    requests = slice(request, math.ceil(chunk.stop / request_rows))

    def own(tensor: Tensor | None) -> Tensor | None:
        return None if tensor is None else tensor[chunk if tensor.shape[0] == rows else requests]

    def own_table(table: Tensor | None) -> Tensor | None:
        return own(table) if call.requests is None else table

    # Staggered ends count back from a request's last row. So a chunk within one is the first rows of all that remain.
    seq_lens, next_n = own(call.seq_lens), request_rows - done
    if seq_lens is not None and not is_staggered(seq_lens, call.next_n):
        seq_lens, next_n = seq_lens[:, done : done + chunk.stop - chunk.start], 1
    return call._replace(
        queries=call.queries[chunk],
        weights=own(call.weights),
        seq_lens=seq_lens,
        key_table=own_table(call.key_table),
        starts=own(call.starts),
        next_n=next_n,
        offsets=own(call.offsets),
        page_table=own_table(call.page_table),
        requests=own(call.requests),
    )


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
