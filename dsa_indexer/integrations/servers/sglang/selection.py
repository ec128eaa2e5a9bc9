"""Selection wherever a model of SGLang calls its top-k v2 kernels, or their like."""

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from dsa_indexer.integrations.servers import startup
from dsa_indexer.integrations.servers.calls import PAGE_SIZE, Scores, select
from dsa_indexer.integrations.servers.plugin import Check, module
from dsa_indexer.integrations.servers.sglang.plugin import ATTENTION, PLUGIN
from dsa_indexer.ops.arguments import Refusal

KERNELS = "sglang.kernels.ops.attention.dsv4.topk"
_BACKEND = f"{ATTENTION}.dsa.dsa_topk_backend"

_UNFUSED_K = 2048  # the only k of the server's unfused kernel
_MAX_SMALL_COLS = 16384  # of its bf16 kernel

PLUGIN.leaves(f"{KERNELS}:topk_transform_kpool_v2", "it is fused with the expansion of pools")
PLUGIN.leaves(f"{KERNELS}:topk_transform_kpool_ragged_v2", "it is fused with the expansion of pools")
PLUGIN.leaves(f"{KERNELS}:topk_transform_candidates_v2", "context-parallel candidates are not covered")
PLUGIN.leaves(f"{KERNELS}:topk_transform_paged_candidates_v2", "context-parallel candidates are not covered")


@PLUGIN.instead_of(f"{_BACKEND}:DSATopKBackend.topk_func")
def _select_unfused(self: Any, score: Scores, lengths: Tensor, topk: int, row_starts: Tensor | None = None) -> Tensor:
    if not self.is_sgl_kernel():
        raise Refusal(f"the backend {self.value!r} was asked for by name")
    return _select(score, lengths, topk, starts=row_starts)


@PLUGIN.instead_of(f"{KERNELS}:topk_transform_paged_v2")
def _select_paged(
    scores: Scores,
    seq_lens: Tensor,
    page_tables: Tensor | None,
    out_page_indices: Tensor,
    page_size: int,
    metadata: Tensor,
    out_raw_indices: Tensor | None = None,
    *,
    deterministic: bool = False,
    trigger_at_entry: bool = False,
) -> None:
    if trigger_at_entry:
        raise Refusal("the next kernel is meant to run beside it")
    _select(
        scores,
        seq_lens,
        out_page_indices.shape[1],
        page_table=page_tables,
        page_size=None if page_tables is None else page_size,
        out=out_page_indices,
        out_columns=out_raw_indices,
    )


@PLUGIN.instead_of(f"{KERNELS}:topk_transform_ragged_v2")
def _select_ragged(
    scores: Scores,
    seq_lens: Tensor,
    *,
    out_offsets: Tensor,
    out_indices: Tensor,
    row_starts: Tensor | None = None,
    deterministic: bool = False,
) -> None:
    _select(scores, seq_lens, out_indices.shape[1], starts=row_starts, offsets=out_offsets, out=out_indices)


@PLUGIN.instead_of(f"{KERNELS}:topk_transform_packed_v2")
def _select_packed(
    scores: Scores,
    seq_lens: Tensor,
    page_tables: Tensor,
    out_page_indices: Tensor,
    page_size: int,
    *,
    row_starts: Tensor,
    row_to_batch: Tensor | None = None,
    deterministic: bool = False,
) -> None:
    _select(
        scores,
        seq_lens,
        out_page_indices.shape[1],
        starts=row_starts,
        page_table=page_tables,
        page_size=page_size,
        requests=row_to_batch,
        out=out_page_indices,
    )


@PLUGIN.instead_of(f"{KERNELS}:topk_transform_bf16_small")
def _select_bf16(
    scores: Tensor, seq_lens: Tensor, page_table: Tensor, out_page_indices: Tensor, page_size: int
) -> None:
    k = out_page_indices.shape[1]
    _select(scores, seq_lens, k, page_table=page_table, page_size=page_size, out=out_page_indices)


def report_settings() -> None:
    """Log, as a model is built, if the server is set to select with fused kernels that have no hook."""
    if not PLUGIN.is_tested():  # another release may keep its settings elsewhere
        return
    backend = module(_BACKEND).DSATopKBackend.resolve(SimpleNamespace(is_draft_worker=False))
    if not backend.should_use_topk_v2():
        PLUGIN.note_left("fused selection", "--dsa-topk-backend or SGLANG_OPT_USE_TOPK_V2 asks for another kernel")


def _select(scores: Scores, lengths: Tensor, k: int, **options: Any) -> Tensor:
    """Select, unless a trial objects. Some models select without an `Indexer`, and so are first seen here."""
    if not PLUGIN.prepare(startup.start_selection, k, scores.dtype, selection_checks):
        raise Refusal("it was turned off at start-up")
    return select(scores, lengths, k, **options)


def selection_checks(trial: startup.TrialScores) -> Iterator[Check]:
    """Yield a check for each kernel that takes such scores. Those with starts write into them, so they get a copy."""
    k = trial.k
    cols = trial.scores.shape[1]
    dtype = trial.scores.dtype
    kernels = module(KERNELS)
    lengths = trial.lengths
    starts = trial.starts
    table = trial.page_table

    def ragged() -> Tensor:
        slots = trial.new_slots()
        scores = trial.scores.clone()
        kernels.topk_transform_ragged_v2(scores, lengths, out_offsets=starts, out_indices=slots, row_starts=starts)
        return trial.chosen(slots)

    def paged() -> Tensor:
        slots = trial.new_slots()
        plan = kernels.plan_topk_v2(lengths)
        kernels.topk_transform_paged_v2(trial.scores, lengths, table, slots, PAGE_SIZE, plan)
        return trial.chosen(trial.columns_of(slots))

    def packed() -> Tensor:
        slots = trial.new_slots()
        scores = trial.scores.clone()
        kernels.topk_transform_packed_v2(scores, lengths, table, slots, PAGE_SIZE, row_starts=starts)
        return trial.chosen(trial.columns_of(slots), starts)

    def unfused() -> Tensor:
        columns = module(_BACKEND).DSATopKBackend.SGL_KERNEL.topk_func(trial.scores, lengths, k, starts)
        return trial.chosen(columns, starts)

    def small() -> Tensor:
        slots = trial.new_slots()
        kernels.topk_transform_bf16_small(trial.scores, lengths, table, slots, PAGE_SIZE)
        return trial.chosen(trial.columns_of(slots))

    yield f"the ragged selection from {cols} scores", ragged
    if dtype == torch.float32:
        yield f"the paged selection from {cols} scores", paged
        yield f"the packed selection from {cols} scores", packed
    if dtype == torch.float32 and k == _UNFUSED_K:
        yield f"the unfused selection from {cols} scores", unfused
    if dtype == torch.bfloat16 and cols <= _MAX_SMALL_COLS:
        yield f"the bf16 selection from {cols} scores", small
