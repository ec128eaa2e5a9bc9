"""Repeats each selection of a running vLLM without the plugin, and judges the rows that differ by their fp64 scores."""

import collections
import contextlib
import dataclasses
import functools
import inspect
import sys
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from dsa_indexer.integrations.patching import Function, Patch
from dsa_indexer.integrations.servers.calls import PendingScores, computed
from dsa_indexer.integrations.servers.vllm import PLUGIN

OP = "vllm.model_executor.layers.sparse_attn_indexer"
SELECTOR = "vllm.model_executor.layers.indexer_topk:SparseIndexerTopk"
POOLED_OP = "vllm.models.glm5next.nvidia.sparse_indexer"
HY4 = "vllm.models.hy_v4_flash.nvidia.compressed_indexer"
QWEN = "vllm.models.qwen4_exp.nvidia.ops.qsa_indexer"
V41 = "vllm.models.deepseek_v41.nvidia.specialized_decode.hopper.indexer"
ROUNDING = 1e-2  # of a row's largest score. Hopper's FP8 products come close to that if some channels are outliers.
MAX_JUDGED_ROWS = 256  # of one call. Those that differ the most go first.


def switched(is_on: bool) -> contextlib.AbstractContextManager[Any]:
    return mock.patch.object(PLUGIN, "is_on", is_on)


def in_order(slots: Tensor) -> Tensor:
    """Sort each row in ascending order with the padding last, which is the plugin's order."""
    last = torch.iinfo(slots.dtype).max
    ordered = slots.where(slots >= 0, last).sort().values
    return ordered.where(ordered != last, -1)


@dataclasses.dataclass
class Tally:
    """The selections of one layer in one phase. A miss is how far a wrong choice lies from the exact cutoff."""

    rows: int = 0
    differing: int = 0
    most_slots: int = 0
    ties: int = 0
    rounding: int = 0
    faults: int = 0
    our_worst_miss: float = 0.0
    stock_worst_miss: float = 0.0


class Judge:
    """While its patches are applied, repeats each selection of vLLM's op without the plugin, and tallies the rows."""

    def __init__(self) -> None:
        self.tallies: dict[tuple[str, str], Tally] = collections.defaultdict(Tally)
        self._layer = "all"
        self._served_whole: Tensor | None = None  # the slots that the next selection must give again
        self.patches = [
            Patch("dsa_indexer.integrations.servers.vllm.step:serve_step", None, self._repeating_step),
            Patch(f"{OP}:_resolve_layer_name", None, self._noting_layer),
            Patch(f"{SELECTOR}.forward_prefill", None, functools.partial(self._repeating, "prefill")),
            Patch(f"{SELECTOR}.forward", None, functools.partial(self._repeating, "decode")),
        ]
        of_models: dict[str, Function] = {
            "fp8_fp4_mqa_logits": functools.partial(self._noting_inputs, exact_packed),
            "fp8_fp4_paged_mqa_logits": functools.partial(self._noting_inputs, exact_paged),
            "qsa_select_paged_decode": self._repeating_qwen,
            "qsa_select_paged_prefill": self._repeating_qwen,
        }
        for module in OP, POOLED_OP, HY4, QWEN:  # those that this engine has imported
            own = [name for name in of_models if hasattr(sys.modules.get(module), name)]
            self.patches += [Patch(f"{module}:{name}", None, of_models[name]) for name in own]
        if V41 in sys.modules:
            self.patches.append(Patch(f"{V41}:_candidate_source", None, self._repeating_writer))

    def _repeating_step(self, original: Function) -> Function:
        """Repeat a step that the plugin serves whole through the op, where it is judged. Both must give the same."""

        def serve(is_prepared: Function, *args: Any, **kwargs: Any) -> Tensor | None:
            buffer = original(is_prepared, *args, **kwargs)
            if buffer is not None:
                whole = buffer.clone()
                inspect.unwrap(sys.modules[OP].sparse_attn_indexer)(*args, **kwargs)
                self._tally_whole(whole[: len(args[0])], buffer[: len(args[0])])
            return buffer

        return serve

    def _repeating_writer(self, original: Function) -> Function:
        """Repeat through the op a decode step of V4.1's layer that picks blocks. Returning False makes it run that."""

        def serve(metadata: Any, *args: Any) -> bool:
            if original(metadata, *args):
                self._served_whole = args[7][: metadata.num_decode_tokens].clone()
            return False

        return serve

    def _tally_whole(self, whole: Tensor, through_op: Tensor) -> None:
        tally = self.tallies[self._layer, "whole steps"]
        differing = int((whole != through_op).any(1).sum())
        tally.rows += len(whole)
        tally.differing += differing
        tally.faults += differing

    def _noting_layer(self, original: Function) -> Function:
        def resolve(encoded: Any) -> str:
            name = original(encoded)
            if "indexer" in name:
                self._layer = name
            return name

        return resolve

    def _noting_inputs(self, exact: Function, original: Function) -> Function:
        def score(*args: Any, **kwargs: Any) -> Any:
            self._score_again = functools.partial(original, *args, **kwargs)
            self._exact_row = functools.partial(exact, *args[:5])
            return original(*args, **kwargs)

        return score

    def _repeating(self, phase: str, original: Function) -> Function:
        def select(selector: Any, scores: Any, *args: Any) -> None:
            # Scores that exist already may have been masked. Both select from those, so they count as the exact ones.
            is_ours = isinstance(scores, PendingScores) and scores.scores is None
            original(selector, scores, *args)  # first, so that it meets the kernels before it as it would unwatched
            ours = args[2]
            if self._served_whole is not None:
                self._tally_whole(self._served_whole[:, : ours.shape[1]], ours)
                self._served_whole = None
            theirs = ours.new_full(ours.shape, -1)
            with switched(False):
                stock = self._score_again() if is_ours else computed(scores)
                if is_ours and "candidate_blocks" in scores.blocks:
                    scores._step(stock)
                original(selector, stock, *args[:2], theirs, *args[3:])
            lengths = args[1] if phase == "prefill" else selector._row_ends(*args[:2], len(ours))

            def exact_row(row: int, length: int) -> Tensor:
                """Score a row in fp64, with the keys outside its candidate blocks as low as any."""
                exact = self._exact_row(row, length) if is_ours else stock[row, :length].double()
                is_candidate = stock[row, :length] != -torch.inf
                return exact.where(is_candidate, exact[is_candidate].min())

            self._tally(self.tallies[self._layer, phase], ours, in_order(theirs), lengths.tolist(), exact_row)

        return select

    def _repeating_qwen(self, original: Function) -> Function:
        def select(*args: Any) -> None:
            original(*args)
            given = inspect.signature(original).bind(*args).arguments
            ours, lengths = given["block_indices"], given["visible_blocks"].tolist()
            theirs = torch.empty_like(ours)
            with switched(False):
                original(**given | {"block_indices": theirs})
            if is_decode := "decode_query_len" in given:
                requests = torch.arange(len(ours)) // given["decode_query_len"]
            else:
                requests = torch.repeat_interleave(given["query_start_loc"].diff())

            def exact_row(row: int, length: int) -> Tensor:
                keys = given["k_cache"][given["page_table"][requests[row]].long()].flatten(0, 2)[:length]
                return (given["q"][row].double() @ keys.double().T).relu().sum(0)

            tally = self.tallies[self._layer, "decode" if is_decode else "prefill"]
            if is_decode:  # it may be left to the server, whose order is free
                ours = in_order(ours)
            self._tally(tally, ours, in_order(theirs), lengths, exact_row)

        return select

    def _tally(self, tally: Tally, ours: Tensor, theirs: Tensor, lengths: list[int], exact_row: Function) -> None:
        rows = (ours != theirs).any(1).nonzero().flatten()
        tally.rows += len(ours)
        tally.differing += len(rows)
        together = torch.cat([ours[rows], theirs[rows]], dim=1).sort().values
        shared = ((together.diff() == 0) & (together[:, 1:] >= 0)).sum(1)
        other_slots = (ours[rows] >= 0).sum(1) - shared
        tally.most_slots = max([tally.most_slots, *other_slots.tolist()])
        for row in rows[other_slots.argsort(descending=True)[:MAX_JUDGED_ROWS]].tolist():
            exact = exact_row(row, lengths[row])
            our_miss = miss_of(ours[row], exact)
            stock_miss = miss_of(theirs[row], exact)
            tally.our_worst_miss = max(tally.our_worst_miss, our_miss)
            tally.stock_worst_miss = max(tally.stock_worst_miss, stock_miss)
            if our_miss == stock_miss == 0:
                tally.ties += 1
            elif our_miss <= ROUNDING:
                tally.rounding += 1
            else:
                tally.faults += 1


def exact_packed(q: Any, kv: Any, weights: Tensor, starts: Tensor, ends: Tensor, row: int, length: int) -> Tensor:
    start = int(starts[row])
    keys, scales = (each[start : start + length] for each in kv)
    return exact_scores(q[0][row], weights[row], keys, scales)


def exact_paged(
    q: Any, cache: Tensor, weights: Tensor, lengths: Tensor, table: Tensor, row: int, length: int
) -> Tensor:
    _, next_n, _, dim = q[0].shape
    request, draft = divmod(row, next_n)
    page_size = cache.shape[1]
    pages = cache[table[request, : -(-length // page_size)].long()].flatten(1)  # all keys, and then all scales
    keys = pages[:, : page_size * dim].reshape(-1, dim).view(torch.float8_e4m3fn)
    scales = pages[:, page_size * dim :].reshape(-1).view(torch.float32)
    return exact_scores(q[0][request, draft], weights[row], keys[:length], scales[:length])


def exact_scores(query: Tensor, weights: Tensor, keys: Tensor, scales: Tensor) -> Tensor:
    return weights.double() @ (query.double() @ keys.double().T).relu() * scales.double()


def miss_of(slots: Tensor, exact: Tensor) -> float:
    """Return by how much the best score left out beats the worst one chosen, as a share of the row's largest.

    It is infinite unless the slots name as many different columns as they should, in the plugin's order.
    """
    count = min(len(slots), len(exact))
    chosen = slots[:count].long()
    is_valid = (chosen.diff() > 0).all() and (chosen >= 0).all() and (chosen < len(exact)).all()
    if not is_valid or (slots[count:] != -1).any() or not exact.isfinite().all():
        return torch.inf
    if count == len(exact):
        return 0.0
    lead = exact.index_fill(0, chosen, -torch.inf).max() - exact[chosen].min()
    return float(lead / exact.abs().max()) if lead > 0 else 0.0
