"""Megatron's own functions, patched and unpatched. Only cuDNN's two kernels are stood in for, by torch.

Queries, keys and weights are small integers. Every way of scoring then gives the same bits, and there are many ties.
"""

import functools
import itertools
import logging
import sys
from types import SimpleNamespace

import pytest
import torch
from loading import use

use("megatron_core")

import training_timing
from megatron.core import package_info
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.experimental_attention_variant import csa, dsa, dsa_kernels, dsa_masking
from megatron.core.transformer.experimental_attention_variant import dsa_cudnn_kernels as backend
from megatron.core.transformer.experimental_attention_variant.csa_utils import cp_utils, fused_sparse_attention
from megatron.core.transformer.transformer_config import MLATransformerConfig

from dsa_indexer.compat import cudnn as drop_in
from dsa_indexer.integrations import megatron
from dsa_indexer.integrations.notices import say_once

K, SEQ, HEADS, DIM = 16, 96, 4, 64
CUDNN = SimpleNamespace(dsa_kernel_backend="cudnn")
assert_equal = functools.partial(torch.testing.assert_close, rtol=0, atol=0)


def torch_top_k(scores, lengths, top_k, next_n, return_val):
    """Ties go to the first column, and the slots are in the order of the scores."""
    visible = scores.masked_fill(torch.arange(scores.shape[1], device=scores.device) >= lengths[:, None], -torch.inf)
    values, indices = (each[:, :top_k] for each in visible.sort(descending=True, stable=True))
    return {"indices": indices.int().masked_fill(indices >= lengths[:, None], -1), "values": values.contiguous()}


def torch_scores(q, k, w, ratio, sm_scale=1.0, cu_seqlens_q=None, cu_seqlens_k=None, max_seqlen_k=None, **others):
    if cu_seqlens_q is not None:
        scores = q.new_full((len(q), max_seqlen_k), -torch.inf, dtype=torch.float32)
        for i in range(len(cu_seqlens_q) - 1):
            rows, keys = slice(*cu_seqlens_q[i : i + 2]), k[slice(*cu_seqlens_k[i : i + 2])][:max_seqlen_k]
            scores[rows, : len(keys)] = dsa._compute_index_scores(q[rows, None], w[rows, None], keys)[0]
        return {"scores": scores}
    scores = dsa._compute_index_scores(q.transpose(0, 1), w.transpose(0, 1), k[:, :, 0].transpose(0, 1))
    seq, cols = scores.shape[1:]
    ends = (torch.arange(1, seq + 1, device=q.device) + max(cols * ratio - seq, 0)) // ratio
    return {"scores": scores.masked_fill(torch.arange(cols, device=q.device) >= ends[:, None], -torch.inf)}


@pytest.fixture(autouse=True)
def _unpatched_and_silent():
    say_once.cache_clear()
    yield
    if megatron._originals:
        megatron.unpatch()


@pytest.fixture
def both_ways(monkeypatch):
    """Gives a call's result patched, with no cuDNN to fall back on, and unpatched."""

    def give_cudnn(namespace):
        monkeypatch.setattr(backend, "_cudnn_dsa", namespace)
        monkeypatch.setattr(fused_sparse_attention, "_DSA", namespace)

    def run(call, is_covered=True):
        give_cudnn(SimpleNamespace(indexer_top_k_wrapper=torch_top_k, indexer_forward_wrapper=torch_scores))
        expected = call()
        if is_covered:
            give_cudnn(SimpleNamespace())
        megatron.patch()
        return call(), expected

    return run


def draw(device="cpu", seq=SEQ, cols=SEQ, batch=1, heads=HEADS, dim=DIM, dtype=torch.bfloat16):
    """Queries, keys and weights, with the sequence first. They require gradients, as in training."""
    shapes = (seq, batch, heads, dim), (cols, batch, dim), (seq, batch, heads)
    return [torch.randint(-2, 3, shape).to(device, dtype).requires_grad_() for shape in shapes]


def batch_first(inputs):
    return backend._sbhd_to_bshd_indexer_inputs(*(each.detach() for each in inputs))


def windows(boundaries, device, positions=None):
    positions = torch.arange(boundaries[-1]) if positions is None else positions
    bounds = dsa_masking.generate_varlen_mask_params_for_positions(torch.tensor(boundaries), positions)
    return [each.to(device, torch.int32) for each in bounds]


def chosen_scores(scores, indices):
    return scores.gather(2, indices.long().clamp(min=0)).masked_fill(indices < 0, -torch.inf).sort().values


@pytest.mark.parametrize("k", [1, K, 2 * SEQ])
@pytest.mark.parametrize(("batch", "boundaries"), [(1, [0, SEQ]), (3, [0, SEQ]), (1, [0, 5, 5, 60, SEQ])])
def test_the_selection_is_megatrons(device, both_ways, batch, boundaries, k):
    inputs, (starts, ends) = draw(device, batch=batch), windows(boundaries, device)
    actual, expected = both_ways(lambda: dsa_kernels.run_fused_qk_topk(CUDNN, *inputs, k, starts, ends, 8192))
    assert_equal(actual, expected)
    scores, indices = dsa.fused_qk_topk_naive(*inputs, k, varlen_starts=starts, varlen_ends=ends)
    assert_equal(chosen_scores(scores, actual[0][..., :SEQ]), chosen_scores(scores, indices))


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("boundaries", [[0, SEQ], [0, 24, SEQ]], ids=["single", "several"])
def test_context_parallel_ranks_select_as_megatron_does(device, both_ways, boundaries, rank):
    quarters = [torch.arange(*pair).chunk(4) for pair in itertools.pairwise(boundaries)]
    positions = torch.cat([each[place] for each in quarters for place in (rank, 3 - rank)])
    inputs, bounds = draw(device, seq=SEQ // 2), windows(boundaries, device, positions)
    cu_seqlens, longest = torch.tensor(boundaries, dtype=torch.int32, device=device), SEQ - boundaries[-2]
    layout = {
        "use_local_indexer_varlen": True,
        "single_packed_thd_sequence": len(boundaries) == 2,
        "local_packed_cp_rank": rank,
        "cp_size": 2,
        "packed_seq_params": PackedSeqParams("thd", cu_seqlens, cu_seqlens, None, None, longest, longest),
    }
    assert_equal(*both_ways(lambda: dsa_kernels.run_fused_qk_topk(CUDNN, *inputs, K, *bounds, 8192, **layout)))


@pytest.mark.parametrize("boundaries", [None, [0, 5, 60, SEQ]], ids=["causal", "packed"])
@pytest.mark.parametrize("loss", ["none", "sparse", "dense"])
def test_either_loss_gets_its_scores(device, both_ways, loss, boundaries):
    """Megatron leaves these slots in any order, so its own sort comes before the comparison."""
    inputs, bounds = batch_first(draw(device, batch=2)), windows(boundaries, device) if boundaries else ()
    wanted = {"return_scores": loss == "dense", "return_topk_scores": loss == "sparse"}
    actual, (indices, counts, scores) = both_ways(lambda: backend._indexer_topk_bshd(*inputs, K, *bounds, **wanted))
    if loss == "sparse":
        indices, scores = backend._sort_valid_topk_indices_and_scores_by_index(indices, scores, counts, SEQ)
        assert actual[2].shape == scores.shape and (actual[2] - scores).abs().max() < 1e-9  # its tie-break's residue
    else:
        assert_equal(actual[2], scores)
    assert_equal(actual[:2], (backend._sort_valid_topk_indices_by_index(indices, counts, SEQ), counts))
    assert all(each is None or each.is_contiguous() for each in actual)


@pytest.mark.parametrize("k", [K, SEQ])
@pytest.mark.parametrize("deterministic", [False, True])
def test_compressed_keys_are_the_same_set_with_and_without_a_loss(device, both_ways, deterministic, k):
    inputs = draw(device, seq=SEQ + 3, cols=SEQ // 4, batch=2)

    def select():
        *prepared, _, scaled = fused_sparse_attention._sbhd_to_bshd_indexer_inputs(*inputs, 0.125)
        for_loss = fused_sparse_attention._indexer_topk_bshd(*prepared, scaled, k, 4, deterministic)
        return csa.indexer_topk(*inputs, k, 4, 0.125, deterministic), for_loss

    ((indices, counts), for_loss), (_, expected) = both_ways(select)
    assert_equal((indices, counts), for_loss[:2])
    assert_equal((indices.sort().values, *for_loss[1:]), (expected[0].sort().values, *expected[1:]))


@pytest.mark.parametrize("first_row", [0, SEQ // 2])
def test_packed_compressed_keys_are_the_same_set(device, both_ways, first_row):
    queries, keys, weights = (each[:, 0] for each in draw(device, seq=SEQ // 2, cols=SEQ // 4))
    cu_seqlens = torch.tensor([[0, 2, 30, 90], [0, 0, 7, 22]], dtype=torch.int32, device=device)  # then padding
    arguments = queries, weights, keys, *cu_seqlens, first_row, 4, 4, 0.125, 60
    with torch.compiler.set_stance("force_eager"):  # Megatron compiles its small layout functions
        (actual, _), (expected, _) = both_ways(lambda: cp_utils.compute_cp_indexer_topk(*arguments))
    assert (actual >= 0).any()
    assert_equal(actual.sort().values, expected.sort().values)


class GivenIndexer(torch.nn.Module):
    """Megatron's own has projections that need a GPU and process groups."""

    def __init__(self, config, pg_collection):
        super().__init__()

    def forward_before_topk(self, x, qr, packed_seq_params):
        return self.inputs


def attention_layer(device, **changes):
    sizes = {"num_layers": 1, "hidden_size": 32, "num_attention_heads": 2, "dsa_indexer_topk": K}
    config = MLATransformerConfig(**sizes)
    vars(config).update(changes)  # its checks would ask for cuDNN and FlashMLA
    submodules, groups = dsa.DSAttentionSubmodules(GivenIndexer), SimpleNamespace(tp=None, cp=None)
    layer = dsa.DSAttention(config, submodules, 1, AttnMaskType.causal, "self", pg_collection=groups)
    layer.indexer.inputs = draw(device, batch=2)
    query, key, value = torch.randn(3, SEQ, 2, 2, 16, device=device, requires_grad=True)

    def run(attention_mask=None, attn_mask_type=AttnMaskType.causal):
        x = query.flatten(2)
        output = layer(query, key, value, attention_mask, x=x, qr=x, attn_mask_type=attn_mask_type)
        return output, torch.autograd.grad(output.square().sum(), key)

    return run


def test_an_attention_layer_gives_the_same_output_and_gradients(device, both_ways, caplog):
    torch.testing.assert_close(*both_ways(attention_layer(device, dsa_kernel_backend="cudnn")))
    assert not caplog.messages


@pytest.mark.parametrize(
    ("changes", "mask", "reason"),
    [
        ({"dsa_kernel_backend": "none"}, None, "dsa_kernel_backend is 'none'"),
        ({"dsa_kernel_backend": "cudnn", "attention_backend": "unfused"}, None, "attention_backend is unfused"),
        ({"dsa_kernel_backend": "cudnn"}, torch.ones(2, 1, SEQ, SEQ).triu(1).bool(), "not given as windows"),
    ],
)
def test_a_layer_that_takes_another_path_says_so_once(both_ways, caplog, changes, mask, reason):
    run = functools.partial(attention_layer("cpu", **changes), mask, AttnMaskType.causal if mask is None else None)
    assert_equal(*both_ways(run))
    run()
    assert [reason in message for message in caplog.messages] == [True]


@pytest.mark.parametrize(
    ("changes", "k", "reason"),
    [
        ({"dtype": torch.float32}, K, "not torch.float32 queries"),
        ({"dim": 48}, K, "not 4 of 48"),
        ({"heads": 65}, K, "not 65 of 64"),
        ({}, 5000, "1 to 4096 keys, not 5000"),
    ],
)
def test_a_call_that_the_kernels_do_not_take_stays_with_megatron(both_ways, caplog, changes, k, reason):
    call = functools.partial(dsa_kernels.run_fused_qk_topk, CUDNN, *draw(**changes), k, *windows([0, SEQ], "cpu"), 8192)
    with torch.no_grad():
        assert_equal(*both_ways(call, is_covered=False))
        call()
    assert [(record.levelno, reason in record.message) for record in caplog.records] == [(logging.WARNING, True)]


def test_one_unpatch_undoes_any_number_of_patches():
    modules = backend, csa, cp_utils, fused_sparse_attention, dsa_kernels, dsa_masking
    before = [dict(vars(module)) for module in modules]
    megatron.patch()
    megatron.patch()
    assert all(vars(module) != own for module, own in zip(modules, before, strict=True))
    megatron.unpatch()
    assert [vars(module) for module in modules] == before
    with pytest.raises(ValueError, match="Megatron is not patched"):
        megatron.unpatch()


@pytest.mark.parametrize(
    ("module", "name", "value", "error"),
    [
        (package_info, "MINOR", 22, r"this patch is for megatron-core 0\.21"),
        (cp_utils, "indexer_topk", lambda q, k: None, r"cp_utils\.indexer_topk has changed.* but takes \(q k\)"),
        (csa, "indexer_topk", None, r"csa\.indexer_topk has changed.* but is missing"),
    ],
)
def test_another_megatron_is_refused_and_left_alone(monkeypatch, module, name, value, error):
    original = backend._indexer_topk_bshd
    monkeypatch.setattr(module, name, value)
    with pytest.raises(RuntimeError, match=error):
        megatron.patch()
    assert backend._indexer_topk_bshd is original


def test_the_drop_in_serves_as_megatrons_whole_namespace(device, monkeypatch):
    call = functools.partial(backend._indexer_topk_bshd, *batch_first(draw(device)), K, return_scores=False)
    cudnn = SimpleNamespace(indexer_top_k_wrapper=torch_top_k, indexer_forward_wrapper=torch_scores)
    monkeypatch.setattr(backend, "_cudnn_dsa", cudnn)
    expected = call()
    del cudnn.indexer_top_k_wrapper
    monkeypatch.setitem(sys.modules, "cudnn", SimpleNamespace(DSA=cudnn))
    monkeypatch.setattr(backend, "_cudnn_dsa", drop_in)
    assert_equal(call(), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("boundaries", [None, [0, 700, 4096]], ids=["causal", "packed"])
def test_cudnn_itself_selects_the_same_scores(boundaries):
    pytest.importorskip("cudnn.deepseek_sparse_attention")
    if not hasattr(sys.modules["cudnn"], "DSA"):
        pytest.skip("needs all of cuDNN's DSA, and the benchmark's peers hold only a part")
    inputs = batch_first(draw("cuda", seq=4096, cols=4096, heads=64, dim=128))
    bounds = windows(boundaries, "cuda") if boundaries else ()
    indices, counts, scores = backend._indexer_topk_bshd(*inputs, 512, *bounds)
    megatron.patch()
    actual = backend._indexer_topk_bshd(*inputs, 512, *bounds, return_scores=False)
    assert_equal((chosen_scores(scores, actual[0]), actual[1]), (chosen_scores(scores, indices), counts))


@pytest.mark.skipif(torch.cuda.is_available(), reason="on a GPU it runs at full size")
def test_the_timing_runs_at_toy_sizes(capsys):
    training_timing.main(["--stacks", "megatron"])
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines() if line.startswith("| Megatron")]
    assert len(rows) == 2 and all(float(row[3]) > 0 for row in rows)
