"""The two models that score pooled FP8 keys with DeepGEMM itself: DeepSeek V4 and GLM-5.3-Flash.

V4 then selects with the kernels of selection.py. GLM's top-k also expands the pools to tokens, in about the time that
ours takes alone, so we only score for it.
"""

from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dsa_indexer.integrations.servers import calls, startup, tables
from dsa_indexer.integrations.servers.calls import PAGE_SIZE, Scores
from dsa_indexer.integrations.servers.plugin import Check, module
from dsa_indexer.integrations.servers.sglang.plugin import ATTENTION, PLUGIN, allowed_sms, rows_per_request
from dsa_indexer.integrations.servers.sglang.selection import report_settings
from dsa_indexer.kernels.score.config import LARGEST_DECODE
from dsa_indexer.ops.arguments import Refusal

_V4 = f"{ATTENTION}.dsv4.indexer"
_GLM = f"{ATTENTION}.dsa.dsa_indexer_kpool"
_DEEP_GEMM = "deep_gemm"


class _Caller(NamedTuple):
    """The layer that is running, as far as its call of DeepGEMM does not say."""

    next_n: int  # rows of each request, which all have a row of the table
    selects_with_ours: bool


_caller: ContextVar[_Caller | None] = ContextVar("caller", default=None)

PLUGIN.optional(_V4, _GLM, _DEEP_GEMM)


@PLUGIN.once_built(f"{_V4}:C4Indexer")
def _built_v4(layer: Any) -> None:
    report_settings()
    if layer.use_fp4_indexer:
        raise Refusal("its FP4 keys are for Blackwell")
    PLUGIN.prepare(_start, layer.index_topk, layer.n_heads, layer.head_dim, _v4_prefill)


@PLUGIN.once_built(f"{_GLM}:IndexerKPool")
def _built_glm(layer: Any) -> None:
    PLUGIN.prepare(_start, None, layer.n_heads, layer.head_dim, _glm_prefill)


@PLUGIN.instead_of(f"{_V4}:C4IndexerBackendMixin._nonpaged_mqa_logits")
def _score_v4_prefill(
    *, q_indexer: Tensor, weights: Tensor, kv: tuple[Tensor, Tensor], plan: Any, rows: slice
) -> Scores:
    windows = (plan.ks[rows], plan.ke[rows])
    return calls.score_packed(q_indexer[rows], kv, weights[rows], *windows, allowed_sms(), plan.max_seqlen_k)


@PLUGIN.instead_of(f"{_GLM}:IndexerKPool._fp8_mqa_logits")
def _score_glm_prefill(
    q_fp8: Tensor, k_fp8: Tensor, k_scale: Tensor, weights: Tensor, starts: Tensor, ends: Tensor, *, clean_logits: bool
) -> Tensor:
    """Write the windows alone, since its top-k reads nothing else."""
    return calls.score_packed(q_fp8, (k_fp8, k_scale), weights, starts, ends, allowed_sms()).compute()


@PLUGIN.around(f"{_V4}:C4IndexerBackendMixin.forward_c4_indexer")
def _run_v4(original: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    metadata = getattr(self.forward_metadata, "indexer_metadata", None)
    with calls.setting(_caller, _Caller(getattr(metadata, "rows_per_request", 1), True)):
        original(self, *args, **kwargs)


@PLUGIN.around(f"{_GLM}:IndexerKPool._get_topk_paged")
def _decode_glm(
    original: Callable[..., Tensor],
    self: Any,
    forward_batch: Any,
    layer_id: int,
    q_fp8: Tensor,
    weights: Tensor,
    metadata: Any,
) -> Tensor:
    with calls.setting(_caller, _Caller(rows_per_request(forward_batch, metadata), False)):
        return original(self, forward_batch, layer_id, q_fp8, weights, metadata)


@PLUGIN.instead_of(f"{_DEEP_GEMM}:fp8_paged_mqa_logits")
def _score_paged(*args: Any, **kwargs: Any) -> Scores:
    """Serve these two models' calls, which both find the function in DeepGEMM itself. Its releases' signatures vary."""
    caller = _caller.get()
    if caller is None or len(args) < 7 or any(args[7:]) or any(each is not False for each in kwargs.values()):
        raise Refusal("it is not the call of a model that we know")
    queries, cache, weights, lengths, table, _, width = args[:7]
    rows = len(weights)
    next_n = 1 if rows % caller.next_n else caller.next_n
    if next_n > 1:
        queries, lengths, table = (
            queries.view(-1, next_n, *queries.shape[2:]),
            lengths.view(-1, next_n),
            table[::next_n],
        )
    scores = calls.score_paged(queries, cache, weights, lengths, table, width, allowed_sms())
    if not caller.selects_with_ours:
        return scores.compute()
    if len(table) == rows > LARGEST_DECODE:  # a prefill of several requests, or one in a graph
        scores.share_keys(table, tables.first_equal_rows(table))
    return scores


def _start(
    device: torch.device, k: int | None, heads: int, dim: int, prefill: Callable[[startup.TrialKeys], Tensor]
) -> Iterable[Check]:
    startup.load_scoring(device, k, torch.float8_e4m3fn, heads, dim, "packed", "paged")
    return _checks(startup.TrialKeys(device, heads, dim), prefill)


def _checks(trial: startup.TrialKeys, prefill: Callable[[startup.TrialKeys], Tensor]) -> Iterator[Check]:
    def decode() -> Tensor:
        library = module(_DEEP_GEMM)
        lengths = trial.lengths[:, None]
        schedule = library.get_paged_mqa_logits_metadata(lengths, PAGE_SIZE, library.get_num_sms())
        inputs = (trial.queries[:, None], trial.cache, trial.weights, lengths, trial.table, schedule, trial.width)
        with calls.setting(_caller, _Caller(1, False)):
            return trial.within_windows(library.fp8_paged_mqa_logits(*inputs, clean_logits=False))

    yield "a prefill's scores of pooled keys", lambda: prefill(trial)
    yield "a decode step's scores of pooled keys", decode


def _v4_prefill(trial: startup.TrialKeys) -> Tensor:
    plan = SimpleNamespace(ks=trial.starts, ke=trial.ends, max_seqlen_k=trial.width)
    inputs = {"q_indexer": trial.queries, "weights": trial.weights, "kv": trial.kv, "plan": plan, "rows": slice(None)}
    return trial.within_windows(module(_V4).C4IndexerBackendMixin._nonpaged_mqa_logits(**inputs))


def _glm_prefill(trial: startup.TrialKeys) -> Tensor:
    inputs = (trial.queries, *trial.kv, trial.weights, trial.starts, trial.ends)
    return trial.within_windows(module(_GLM).IndexerKPool._fp8_mqa_logits(*inputs, clean_logits=True), trial.starts)
