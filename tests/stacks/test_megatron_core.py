"""Megatron's attention layers, patched and unpatched. Torch stands in for the kernels of cuDNN and FlashMLA.

Queries, keys and weights are small integers. Every way of scoring then gives the same bits, and there are many ties.
"""

import contextlib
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
from megatron.core.transformer.experimental_attention_variant import csa, dsa, dsa_cudnn_kernels, dsa_gqa
from megatron.core.transformer.experimental_attention_variant.csa_utils import (
    cp_utils,
    fused_sparse_attention,
    packed_sparse_attention,
)
from megatron.core.transformer.transformer_config import MLATransformerConfig

import dsa_indexer.compat.cudnn
from dsa_indexer.integrations import megatron
from dsa_indexer.integrations.fallback import say_once
from dsa_indexer.integrations.megatron import serving
from dsa_indexer.jit import cache

K, SEQ, HEADS, DIM = 16, 96, 4, 64
LATENT, ROPE = 512, 64  # the only widths that FlashMLA takes
PACK = [0, 8, 8, 60, SEQ]
assert_equal = functools.partial(torch.testing.assert_close, rtol=0, atol=0)
# A sum over a row's slots rounds differently in another order.
assert_close = functools.partial(torch.testing.assert_close, rtol=1e-5, atol=1e-5)


class TorchKernels:
    """Stands in for cuDNN's namespace, and notes which of the indexer's two kernels were called."""

    def __init__(self):
        self.called = set()

    def indexer_top_k_wrapper(self, scores, lengths, top_k, next_n, return_val):
        """Give ties to the first column, and list the slots in the order of the scores."""
        self.called.add("cudnn top-k")
        is_hidden = torch.arange(scores.shape[1], device=scores.device) >= lengths[:, None]
        ranked = scores.masked_fill(is_hidden, -torch.inf).sort(descending=True, stable=True)
        indices = ranked.indices[:, :top_k].int()
        return {"indices": indices.masked_fill(indices >= lengths[:, None], -1), "values": ranked.values[:, :top_k] + 0}

    def indexer_forward_wrapper(self, q, k, w, ratio, cu_seqlens_q=None, cu_seqlens_k=None, max_seqlen_k=None, **_):
        self.called.add("cudnn scorer")
        if cu_seqlens_q is not None:
            scores = q.new_full((len(q), max_seqlen_k), -torch.inf, dtype=torch.float32)
            for i in range(len(cu_seqlens_q) - 1):
                rows = slice(*cu_seqlens_q[i : i + 2])
                keys = k[slice(*cu_seqlens_k[i : i + 2])][:max_seqlen_k]
                scores[rows, : len(keys)] = dsa._compute_index_scores(q[rows, None], w[rows, None], keys)[0]
            return {"scores": scores}
        scores = dsa._compute_index_scores(q.transpose(0, 1), w.transpose(0, 1), k[:, :, 0].transpose(0, 1))
        seq, cols = scores.shape[1:]
        ends = (torch.arange(1, seq + 1, device=q.device) + max(cols * ratio - seq, 0)) // ratio
        return {"scores": scores.masked_fill(torch.arange(cols, device=q.device) >= ends[:, None], -torch.inf)}

    def sparse_attn_score_recompute_wrapper(self, q, k, lse, indices, scale, **_):
        target = self.dense_attn_score_recompute_wrapper(q, k[:, :, None], lse, scale)["out"]
        return {"target": target.gather(2, indices.long().clamp(min=0))}

    def dense_attn_score_recompute_wrapper(self, q, k, lse, scale, **_):
        logits = torch.einsum("bshd,bkd->bshk", q, k[:, :, 0]) * scale
        target = (logits - lse[..., None]).clamp(max=0).exp().sum(2)
        if target.shape[1] == target.shape[2]:
            target = target.tril()
        return {"out": target, "denom": target.sum(2)}

    def compactify_wrapper(self, indices):
        """Move each row's padding to its end. Megatron calls this on a GPU alone."""
        order = (indices < 0).int().argsort(dim=1, stable=True)
        return {"indices": indices.gather(1, order), "topk_length": (indices >= 0).sum(1).int()}

    def indexer_backward_wrapper(self, q, w, k, *_, **__):
        """The gradients are not compared: they come from the same scores and indices as the loss."""
        return {"d_index_q": torch.zeros_like(q), "d_weights": torch.zeros_like(w), "d_index_k": torch.zeros_like(k)}

    dense_indexer_backward_wrapper = indexer_backward_wrapper


def torch_flash_mla(q, kv, indices, scale, d_v=LATENT, attn_sink=None, topk_length=None, **_):
    """Attend to the first `topk_length` slots of each row alone, as FlashMLA does."""
    is_used = (torch.arange(indices.shape[1], device=q.device) < topk_length[:, None]) & (indices >= 0)
    keys = kv[indices.long().clamp(min=0)]
    logits = (q @ keys.transpose(1, 2) * scale).masked_fill(~is_used[:, None], -torch.inf)
    return logits.softmax(2) @ keys[..., :d_v], logits.logsumexp(2)


@pytest.fixture(autouse=True)
def kernels(monkeypatch):
    """Gives Megatron the stand-ins, and adds the operators that the patch calls to their `called`."""
    stand_ins = TorchKernels()
    monkeypatch.setattr(dsa_cudnn_kernels, "_cudnn_dsa", stand_ins)
    monkeypatch.setattr(dsa_cudnn_kernels, "_dsa_fwd_flash_mla", torch_flash_mla)
    monkeypatch.setattr(fused_sparse_attention, "_DSA", stand_ins)
    monkeypatch.setattr(packed_sparse_attention, "_DSA", stand_ins, raising=False)
    monkeypatch.setattr(
        fused_sparse_attention, "_csa_fwd_flash_mla", lambda *a, **kw: (*torch_flash_mla(*a, **kw), None)
    )

    def noting(name, operator, *args, **kwargs):
        result = operator(*args, **kwargs)
        stand_ins.called.add(name)
        return result

    for name in ("index", "score", "top_k"):
        monkeypatch.setattr(serving, name, functools.partial(noting, name, getattr(serving, name)))
    say_once.cache_clear()
    yield stand_ins
    with contextlib.suppress(ValueError):
        megatron.unpatch()


@pytest.fixture(autouse=True)
def _without_compile_warnings(monkeypatch):
    """On a GPU with a cold cache they would join the messages that the tests expect."""
    monkeypatch.setattr(cache, "log", logging.Logger("unheard"))


@pytest.fixture
def both_ways(kernels):
    """Gives a call's results patched and unpatched. `kernels.called` is then that of the patched call."""

    def run(call):
        expected = call()
        kernels.called.clear()
        megatron.patch()
        return call(), expected

    return run


@pytest.fixture
def losses(monkeypatch):
    """The indexer's losses that the layers have reported since the list was last cleared."""
    reported = []
    monkeypatch.setattr(
        dsa.DSAIndexerLossLoggingHelper, "save_loss_to_tracker", lambda loss, **_: reported.append(loss)
    )
    return reported


def pretend_gpu(monkeypatch, major):
    monkeypatch.setattr(serving, "compute_capability", lambda device: (major, 0))


def draw(device="cpu", seq=SEQ, cols=SEQ, batch=1, heads=HEADS, dim=DIM, dtype=torch.bfloat16):
    """Return queries, keys and weights, with the sequence first. They require gradients, as in training."""
    shapes = (seq, batch, heads, dim), (cols, batch, dim), (seq, batch, heads)
    return [torch.randint(-2, 3, shape).to(device, dtype).requires_grad_() for shape in shapes]


class GivenIndexer(torch.nn.Module):
    """Megatron's own has projections that need a GPU and process groups."""

    def __init__(self, config, pg_collection, **_):
        super().__init__()
        self.pg_collection = pg_collection
        self.index_topk = config.dsa_indexer_topk
        self.softmax_scale = 0.125
        self.index_kpool = config.dsa_indexer_kpool
        self.index_kpool_always_select_tail = True
        self.index_kpool_use_quantization = False

    def forward_before_topk(self, x, qr, packed_seq_params=None):
        keys = self.inputs[1]
        self._kpool_gate_score = torch.zeros_like(keys)
        self.index_kpool_compress_ape = keys.new_zeros(self.index_kpool, keys.shape[2], dtype=torch.float32)
        return self.inputs


def configure(loss, **changes):
    config = MLATransformerConfig(num_layers=2, hidden_size=32, num_attention_heads=2)
    settings = {
        "dsa_kernel_backend": "cudnn",
        "dsa_indexer_topk": K,
        "dsa_indexer_loss_coeff": 1.0 if loss else 0.0,
        "dsa_indexer_use_sparse_loss": loss == "sparse",
        "dsa_indexer_rotate_activation": False,
        "kv_lora_rank": LATENT,
        "qk_pos_emb_head_dim": ROPE,
    }
    vars(config).update(settings | changes)  # its checks would ask for cuDNN and FlashMLA
    return config


def group(size=1, rank=0):
    return SimpleNamespace(size=lambda: size, rank=lambda: rank)


@pytest.fixture
def token_layers(losses, monkeypatch):
    """Builds a model's `DSAttention` layers. Gives a call that runs them in training, for their outputs and losses."""
    monkeypatch.setattr(dsa, "get_pg_size", lambda each: each.size())

    def build(device="cpu", loss=None, pack=None, rank=None, absorbed=True, mask=None, sizes=None, **changes):
        ranks = 1 if rank is None else 2  # under context parallelism, with the keys already gathered
        config = configure(loss, context_parallel_size=ranks, **changes)
        groups = SimpleNamespace(tp=group(), cp=group(ranks, rank or 0))
        seq = SEQ // ranks
        batch = 1 if pack else 2
        make = functools.partial(dsa.DSAttention, config, dsa.DSAttentionSubmodules(GivenIndexer))
        layers = [
            make(number + 1, AttnMaskType.causal, "self", cp_comm_type="allgather", pg_collection=groups)
            for number in range(config.dsa_indexer_topk_freq or 1)
        ]
        layers[0].indexer.inputs = draw(device, seq, batch=batch, **sizes or {})

        query = torch.randn(seq, batch, 2, LATENT + ROPE, device=device) / 4
        key = torch.randn(SEQ, batch, 1 if absorbed else 2, LATENT + ROPE, device=device)
        options = {"x": query.flatten(2), "qr": query.flatten(2)}
        if absorbed:
            options["up_v_weight"] = torch.randn(2, 8, LATENT, device=device) / 16
        if mask is None:
            options["attn_mask_type"] = AttnMaskType.causal
        if pack:
            bounds = torch.tensor(pack, dtype=torch.int32, device=device)
            longest = max(end - start for start, end in itertools.pairwise(pack))
            options["packed_seq_params"] = PackedSeqParams("thd", bounds, bounds, None, None, longest, longest)

        def run():
            losses.clear()
            return [layer(query, key, None if absorbed else key, mask, **options) for layer in layers], list(losses)

        return run

    return build


WHOLE, WITH_SCORES, SELECTION = {"index"}, {"score", "top_k"}, {"cudnn scorer", "top_k"}
SERVED = {  # a layer, and what scores and selects for it on SM90 and on SM100
    "causal": ({}, WHOLE, SELECTION),
    "one key": ({"dsa_indexer_topk": 1}, WHOLE, SELECTION),
    "all keys": ({"dsa_indexer_topk": 2 * SEQ}, WHOLE, SELECTION),
    "sparse loss": ({"loss": "sparse"}, WHOLE, SELECTION),
    "dense loss": ({"loss": "dense"}, WITH_SCORES, SELECTION),
    "not absorbed": ({"absorbed": False}, WHOLE, WHOLE),
    "packed": ({"pack": PACK}, WHOLE, WHOLE),
    "packed, sparse loss": ({"pack": PACK, "loss": "sparse"}, WHOLE, WHOLE),
    "shared": ({"dsa_indexer_topk_freq": 2}, WHOLE, WHOLE),
    "shared, sparse loss": ({"dsa_indexer_topk_freq": 2, "loss": "sparse"}, WHOLE, WHOLE),
    "parallel": ({"rank": 0}, WHOLE, WHOLE),
    "parallel, sparse loss": ({"rank": 1, "loss": "sparse"}, WHOLE, WHOLE),
    "parallel, pack of one": ({"rank": 0, "pack": [0, SEQ]}, WHOLE, SELECTION),
    "parallel, pack of one, sparse loss": ({"rank": 1, "pack": [0, SEQ], "loss": "sparse"}, WHOLE, SELECTION),
    "parallel, packed": ({"rank": 1, "pack": [0, 24, SEQ]}, WHOLE, SELECTION),
    "parallel, packed, sparse loss": ({"rank": 0, "pack": [0, 24, SEQ], "loss": "sparse"}, WHOLE, SELECTION),
}


@pytest.mark.parametrize("major", [9, 10])
@pytest.mark.parametrize("case", SERVED)
def test_a_served_layer_gives_megatrons_output_and_loss(
    case, major, device, token_layers, both_ways, kernels, caplog, monkeypatch
):
    changes, on_sm90, on_sm100 = SERVED[case]
    pretend_gpu(monkeypatch, major)
    actual, expected = both_ways(token_layers(device, **changes))
    assert_close(actual, expected)
    assert [loss > 0 for loss in actual[1]] == ([True] if "loss" in changes else [])
    assert kernels.called == (on_sm90 if major == 9 else on_sm100)
    assert not caplog.messages


@pytest.mark.parametrize("case", SERVED)
def test_on_sm100_the_scoring_is_taken_only_from_torch(case, token_layers, kernels):
    changes, _, on_sm100 = SERVED[case]
    token_layers(**changes)()
    assert ("cudnn scorer" in kernels.called) == ("cudnn scorer" in on_sm100)


def test_on_sm100_a_sequence_that_megatron_would_score_in_chunks_is_taken_whole(
    token_layers, both_ways, kernels, monkeypatch
):
    pretend_gpu(monkeypatch, 10)
    monkeypatch.setattr(dsa_cudnn_kernels, "_INDEXER_SCORE_CHUNK_MAX_BYTES", 4 * SEQ * SEQ)
    run = token_layers()
    run()
    assert "cudnn scorer" not in kernels.called
    assert_close(*both_ways(run))
    assert kernels.called == WHOLE


@pytest.mark.parametrize(
    ("major", "sizes", "called"),
    [
        (11, {}, SELECTION),
        (8, {}, WHOLE),
        (12, {}, WHOLE),
        (10, {"heads": 6}, WHOLE),
        (10, {"dtype": torch.half}, WHOLE),
    ],
)
def test_the_scoring_is_left_only_where_cudnn_has_a_scorer(major, sizes, called, token_layers, kernels, monkeypatch):
    pretend_gpu(monkeypatch, major)
    megatron.patch()
    token_layers(sizes=sizes)()
    assert kernels.called == called


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"loss": "dense", "pack": PACK}, "the dense loss of packed sequences"),
        ({"loss": "dense", "rank": 1}, "the dense loss under context parallelism"),
        ({"loss": "dense", "dsa_indexer_topk_freq": 2}, "dsa_indexer_topk_freq shares a selection"),
        ({"loss": "dense", "absorbed": False}, "does not take this layout"),
        ({"loss": "sparse", "absorbed": False}, "does not take this layout"),
        ({"dsa_kernel_backend": "none"}, "dsa_kernel_backend is 'none'"),
        ({"attention_backend": "unfused"}, "attention_backend is unfused"),
        ({"dsa_indexer_kpool": 4}, "dsa_indexer_kpool pools the keys"),
        ({"mask": torch.ones(2, 1, SEQ, SEQ).triu(1).bool(), "absorbed": False}, "not given as windows"),
    ],
)
def test_a_layer_that_bypasses_the_patch_says_so_once(changes, reason, token_layers, both_ways, kernels, caplog):
    run = token_layers(**changes)
    assert_equal(*both_ways(run))
    run()
    assert not kernels.called
    ((_, level, message),) = caplog.record_tuples
    assert level == logging.WARNING and "keeps its own indexer" in message and reason in message


@pytest.mark.parametrize(
    ("sizes", "reason"),
    [
        ({"dtype": torch.float32}, "not torch.float32 queries"),
        ({"dim": 48}, "not 4 of 48"),
        ({"heads": 65}, "not 65 of"),
    ],
)
def test_a_layer_that_score_does_not_take_only_selects_and_says_so_once(
    sizes, reason, token_layers, both_ways, kernels, caplog
):
    run = token_layers(sizes=sizes)
    assert_close(*both_ways(run))
    run()
    assert kernels.called == SELECTION
    (message,) = caplog.messages
    assert "keeps its own scoring, and only selects" in message and reason in message


def test_a_k_that_is_refused_is_logged_but_a_bug_is_raised(token_layers, both_ways, kernels, caplog, monkeypatch):
    assert_close(*both_ways(token_layers(dsa_indexer_topk=5000, absorbed=False)))
    (message,) = caplog.messages
    assert "k must be from 1 to 4096, got 5000" in message
    monkeypatch.setattr(serving, "index", lambda *args, **kwargs: int("a bug"))
    with pytest.raises(ValueError, match="a bug"):
        token_layers()()


@pytest.fixture
def compressed_layer(losses):
    """Builds DeepSeek V4's layer. Gives a call that runs it, for its output and loss."""

    def build(device="cpu", loss=None, **changes):
        seq = SEQ + 3
        config = configure(loss, v_head_dim=LATENT, csa_window_size=4, **changes)
        compressed = torch.randn(seq // 4, 2, LATENT, device=device)
        compressor = torch.nn.Identity()
        compressor.forward = lambda x: compressed
        submodules = csa.CompressedSparseAttentionSubmodules(lambda **_: compressor, GivenIndexer)
        groups = SimpleNamespace(tp=group(), cp=group())
        layer = csa.CompressedSparseAttention(
            config, submodules, 1, AttnMaskType.causal, "self", pg_collection=groups, compress_ratio=4
        )
        layer.to(device).train(loss is not None)
        layer.indexer.inputs = draw(device, seq, seq // 4, batch=2)
        query = torch.randn(seq, 2, 2, LATENT, device=device) / 4
        key = torch.randn(seq, 2, 1, LATENT, device=device)

        def run():
            losses.clear()
            with torch.compiler.set_stance("force_eager"):  # Megatron compiles its small layout functions
                return layer(query, key, key, None, x=query, qr=query), list(losses)

        return run

    return build


@pytest.mark.parametrize("major", [9, 10])
@pytest.mark.parametrize("k", [K, SEQ])
@pytest.mark.parametrize("loss", [None, "sparse"])
def test_a_compressed_layer_gives_megatrons_output_and_loss(
    loss, k, major, device, compressed_layer, both_ways, kernels, caplog, monkeypatch
):
    pretend_gpu(monkeypatch, major)
    assert_close(*both_ways(compressed_layer(device, loss, dsa_indexer_topk=k)))
    assert kernels.called == (SELECTION if major == 10 else WITH_SCORES if loss else WHOLE)
    assert not caplog.messages


def test_an_unfused_compressed_layer_says_so(compressed_layer, both_ways, kernels, caplog):
    assert_equal(*both_ways(compressed_layer(loss="sparse", dsa_kernel_backend="none")))
    assert not kernels.called
    assert ["dsa_kernel_backend is 'none'" in message for message in caplog.messages] == [True]


@pytest.mark.parametrize("major", [9, 10])
@pytest.mark.parametrize("first_row", [0, SEQ // 2])
def test_packed_compressed_keys_are_the_same_set(first_row, major, device, both_ways, kernels, monkeypatch):
    """Through the function that the layer calls, since its packed branch needs process groups and Triton."""
    pretend_gpu(monkeypatch, major)
    queries, keys, weights = (each[:, 0] for each in draw(device, seq=SEQ // 2, cols=SEQ // 4))
    cu_seqlens = torch.tensor([[0, 2, 30, 90], [0, 0, 7, 22]], dtype=torch.int32, device=device)  # then padding
    arguments = queries, weights, keys, *cu_seqlens, first_row, 4, 4, 0.125, 60
    with torch.compiler.set_stance("force_eager"):
        (actual, _), (expected, _) = both_ways(lambda: cp_utils.compute_cp_indexer_topk(*arguments))
    assert (actual >= 0).any()
    assert_equal(actual.sort().values, expected.sort().values)
    assert kernels.called == (WHOLE if major == 9 else SELECTION)


def test_a_grouped_query_layer_says_that_it_is_not_served(caplog, monkeypatch):
    monkeypatch.setattr(dsa_gqa.DSGQACoreAttention, "forward", lambda self: "output")
    layer = dsa_gqa.DSGQACoreAttention.__new__(dsa_gqa.DSGQACoreAttention)  # its own forward needs a GPU
    torch.nn.Module.__init__(layer)
    megatron.patch()
    assert layer() == "output"
    megatron.unpatch()
    assert ["grouped-query attention is not served" in message for message in caplog.messages] == [True]


def test_one_unpatch_undoes_any_number_of_patches():
    owners = [dsa_cudnn_kernels, csa, cp_utils, fused_sparse_attention, dsa.DSAttention, csa.CompressedSparseAttention]
    before = [dict(vars(owner)) for owner in owners]
    megatron.patch()
    megatron.patch()
    assert all(vars(owner) != own for owner, own in zip(owners, before, strict=True))
    megatron.unpatch()
    assert [vars(owner) for owner in owners] == before
    with pytest.raises(ValueError, match="Megatron is not patched"):
        megatron.unpatch()


@pytest.mark.parametrize(
    ("module", "name", "value", "error"),
    [
        (package_info, "MINOR", 22, r"this patch is for megatron-core 0\.21"),
        (cp_utils, "indexer_topk", lambda q, k: None, r"cp_utils\.indexer_topk has changed.* but takes \(q, k\)"),
        (csa, "indexer_topk", None, r"csa\.indexer_topk is missing"),
    ],
)
def test_another_megatron_is_refused_and_left_alone(monkeypatch, module, name, value, error):
    original = dsa_cudnn_kernels._indexer_topk_bshd
    monkeypatch.setattr(module, name, value)
    with pytest.raises(RuntimeError, match=error):
        megatron.patch()
    assert dsa_cudnn_kernels._indexer_topk_bshd is original


def test_the_drop_in_serves_as_megatrons_whole_namespace(device, token_layers, kernels, monkeypatch):
    run = token_layers(device, loss="sparse")
    expected = run()
    kernels.called.clear()
    monkeypatch.setitem(sys.modules, "cudnn", SimpleNamespace(DSA=kernels))
    monkeypatch.setattr(dsa_cudnn_kernels, "_cudnn_dsa", dsa_indexer.compat.cudnn)
    assert_close(run(), expected)
    assert kernels.called == {"cudnn scorer"}


@pytest.mark.gpu
def test_cudnns_own_scorer_gives_the_same_output(token_layers, kernels, both_ways, monkeypatch):
    """Its top-k gives ties to any key, so the stand-in stays."""
    pytest.importorskip("cudnn.deepseek_sparse_attention")
    cudnn = sys.modules["cudnn"]
    if not hasattr(cudnn, "DSA"):
        pytest.skip("needs all of cuDNN's DSA, and the benchmark's peers hold only a part")
    monkeypatch.setattr(kernels, "indexer_forward_wrapper", cudnn.DSA.indexer_forward_wrapper)
    assert_close(*both_ways(token_layers("cuda", loss="dense", sizes={"heads": 64, "dim": 128})))


@pytest.mark.skipif(torch.cuda.is_available(), reason="on a GPU it runs at full size")
def test_the_timing_runs_at_toy_sizes(capsys):
    training_timing.main(["--stacks", "megatron"])
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines() if line.startswith("| Megatron")]
    assert len(rows) == 2 and all(float(row[3]) > 0 for row in rows)
