"""DeepSeek V4.1's candidate blocks in vLLM: in the shared op, and in the class that takes its place on Hopper."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from dsa_indexer.integrations.servers import calls, startup
from dsa_indexer.integrations.servers.calls import PendingScores, Scores
from dsa_indexer.integrations.servers.plugin import Check, module
from dsa_indexer.integrations.servers.vllm import step
from dsa_indexer.integrations.servers.vllm.plugin import MODELS, OP, PLUGIN, allowed_sms

_SPARSE = f"{MODELS}.deepseek_v41.nvidia.ops.candidate_indexer"
_HOPPER = f"{MODELS}.deepseek_v41.nvidia.specialized_decode.hopper.indexer"
_HEADS = 32
_LEAST_COLS_PER_CANDIDATE = 4  # in a shorter prefill, scoring all keys for many rows at once beats each row's gather

PLUGIN.optional(_HOPPER)
PLUGIN.reports(f"{_SPARSE}:CandidateIndexer", "its own kernel reads the blocks as fast as ours, so we only select")


@PLUGIN.once_built(f"{OP}:SparseAttnIndexer")
def _built(layer: Any) -> None:
    blocks = getattr(layer, "candidate_blocks", None)
    if blocks is not None and not layer.use_fp4_cache:
        PLUGIN.prepare(_start, layer.topk_tokens, layer.head_dim, blocks.shape[1], layer.candidate_block_size)


@PLUGIN.around(f"{OP}:_select_candidate_blocks")
def _write_blocks(
    original: Callable[..., None],
    logits: Scores,
    row_ks: Tensor | None,
    row_ke: Tensor,
    topk_blocks: int,
    block_size: int,
    out: Tensor,
    row_repeat: int = 1,
    score_dtype: torch.dtype | None = None,
) -> None:
    def by_server(scores: Tensor) -> None:
        original(scores, row_ks, row_ke, topk_blocks, block_size, out, row_repeat, score_dtype)

    if _can_wait(logits, row_ks, row_repeat):
        logits.put_off(by_server, candidate_out=out[:, :topk_blocks], candidate_block_size=block_size)  # type: ignore[union-attr]
    else:
        by_server(calls.computed(logits))


@PLUGIN.around(f"{OP}:_apply_candidate_mask")
def _read_blocks(
    original: Callable[..., None],
    logits: Scores,
    row_ks: Tensor | None,
    row_ke: Tensor,
    candidate_blocks: Tensor,
    block_size: int,
    row_repeat: int = 1,
) -> None:
    def by_server(scores: Tensor) -> None:
        original(scores, row_ks, row_ke, candidate_blocks, block_size, row_repeat)

    if _can_wait(logits, row_ks, row_repeat) and _gathering_pays(logits, candidate_blocks.shape[1] * block_size):  # type: ignore[arg-type]
        logits.put_off(by_server, candidate_blocks=candidate_blocks, candidate_block_size=block_size)  # type: ignore[union-attr]
    else:
        by_server(calls.computed(logits))


def _can_wait(logits: Scores, starts: Tensor | None, row_repeat: int) -> bool:
    """Say whether the scores are pending, and the step has the windows that the selection will have."""
    return isinstance(logits, PendingScores) and logits.scores is None and starts is None and row_repeat == 1


def _gathering_pays(pending: PendingScores, candidates: int) -> bool:
    return pending.call.key_table is not None or pending.shape[1] >= _LEAST_COLS_PER_CANDIDATE * candidates


@PLUGIN.instead_of(f"{_HOPPER}:_candidate_source")
def _decode_and_write(
    meta: Any,
    num_tokens: int,
    kv_cache: Tensor,
    q_fp8: Tensor,
    weights: Tensor,
    topk_tokens: int,
    head_dim: int,
    max_model_len: int,
    topk_indices_buffer: Tensor,
    candidate_blocks: Tensor,
    candidate_block_size: int,
    topk_backend: str,
) -> bool:
    slots = topk_indices_buffer[:num_tokens]
    blocks = {"candidate_out": candidate_blocks[: meta.num_decode_tokens], "candidate_block_size": candidate_block_size}
    return _decode(meta, kv_cache, q_fp8, weights, slots, topk_tokens, blocks)


@PLUGIN.instead_of(f"{_HOPPER}:_compact_consumer")
def _decode_and_read(
    meta: Any,
    num_tokens: int,
    kv_cache: Tensor,
    q_fp8: Tensor,
    weights: Tensor,
    topk_tokens: int,
    topk_indices_buffer: Tensor,
    candidate_blocks: Tensor,
    candidate_block_size: int,
) -> bool:
    slots = topk_indices_buffer[:num_tokens]
    blocks = {
        "candidate_blocks": candidate_blocks[: meta.num_decode_tokens],
        "candidate_block_size": candidate_block_size,
    }
    return _decode(meta, kv_cache, q_fp8, weights, slots, topk_tokens, blocks)


def _decode(
    metadata: Any, cache: Tensor, queries: Tensor, weights: Tensor, slots: Tensor, k: int, blocks: dict[str, Any]
) -> bool:
    """Serve a step of only decodes and return True. For any other return False, and the layer runs the shared op."""
    PLUGIN.require_tested()
    if metadata.num_prefills or not metadata.num_decodes or not step.is_usual_decode(metadata):
        return False
    calls.require_scoring(queries.device, *queries.shape[1:])
    slots[metadata.num_decode_tokens :] = -1
    with calls.setting(calls.SM_LIMIT, allowed_sms()):
        step.serve_decodes(metadata, cache, queries, weights, slots[:, :k], **blocks)
    return True


def _start(device: torch.device, k: int, dim: int, slots: int, block_size: int) -> Iterable[Check]:
    startup.load_scoring(device, k, torch.float8_e4m3fn, _HEADS, dim, "packed", "paged", blocks=slots)
    return _checks(startup.TrialKeys(device, _HEADS, dim), k, block_size)


def _checks(trial: startup.TrialKeys, k: int, block_size: int) -> Iterator[Check]:
    """Write blocks and read them again, as the op does, and compare the chosen scores."""
    op = module(OP)
    selector = op.get_indexer_topk("auto")
    slots = max(k // block_size + 1, trial.width // block_size // _LEAST_COLS_PER_CANDIDATE)

    def score() -> Scores:
        inputs = ((trial.queries, None), trial.kv, trial.weights, trial.starts, trial.ends, trial.width)
        with calls.setting(step.only_selected, True):
            return op.fp8_fp4_mqa_logits(*inputs)

    def write() -> Tensor:
        blocks, columns = (trial.lengths.new_empty(len(trial.lengths), width) for width in (slots, k))
        scores = score()
        op._select_candidate_blocks(scores, None, trial.lengths, slots, block_size, blocks)
        selector.forward_prefill(scores, None, trial.lengths, columns, k)
        maxima = trial.within_windows(score(), fill=-torch.inf).unflatten(1, (-1, block_size)).amax(2)
        return startup.chosen(maxima, blocks)

    def read() -> Tensor:
        blocks = torch.arange(slots, dtype=torch.int32, device=trial.lengths.device).repeat(len(trial.lengths), 1)
        columns = trial.lengths.new_empty(len(blocks), k)
        scores = score()
        op._apply_candidate_mask(scores, None, trial.lengths, blocks, block_size)
        selector.forward_prefill(scores, None, trial.lengths, columns, k)
        return startup.chosen(trial.within_windows(score()), columns)

    yield "the candidate blocks", write
    yield "a selection among blocks", read
