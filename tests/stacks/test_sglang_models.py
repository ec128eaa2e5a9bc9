"""The indexer layers of SGLang's models that have adapters of their own, with the plugin and without it."""

import sys
from types import SimpleNamespace

import pytest
import torch
from layers import STEPS, batch_of, build, but_for, check, check_graph, on_the_cpu_too, stock  # noqa: F401
from serving import DEVICE, assert_same_slots, on_either_device, pretend_arch, spoil, turned_off
from sglang_stack import DEEP_GEMM, PLUGIN, plugin, torch_top_k  # noqa: F401

from dsa_indexer.jit import cache
from dsa_indexer.kernels.score.config import MX_MAGNITUDES
from dsa_indexer.warming import ScoredKeys, binaries_for
from scripts.benchmark.servers import sglang_layers
from scripts.benchmark.servers.batch import DIM
from scripts.benchmark.servers.sglang_layers import LAYERS, POOL

pytestmark = [*on_either_device, pytest.mark.usefixtures("torch_top_k")]

from sglang.kernels.ops.attention import fast_topk
from sglang.kernels.ops.attention.dsv4 import candidate_blocks, fp4_indexer, topk
from sglang.srt.layers.attention.dsa import dsa_indexer_kpool, kpool_fp8_index
from sglang.srt.layers.attention.dsa.dsa_topk_backend import DSATopKBackend
from sglang.srt.layers.attention.dsv4 import dsv41_sparse, v41_indexer
from sglang.srt.layers.attention.dsv4 import indexer as v4_indexer
from sglang.srt.runtime_context import override_platform


def torch_columns(scores, lengths, k=None, row_starts=None, *, topk=None):
    with turned_off(PLUGIN):
        return DSATopKBackend.TORCH.topk_func(scores, lengths, k or topk, row_starts)


@pytest.fixture(autouse=True)
def _models_kernels(monkeypatch):
    """The compiled kernels, by way of the server's torch and Triton statements of them, as on Hopper."""

    def select_pools(*, page_table, page_table_row_index, topk_v2_plan, **inputs):
        table = page_table if page_table_row_index is None else page_table[page_table_row_index]
        return kpool_fp8_index._kpool_topk_unfused(
            **inputs, group_topk=inputs["topk"] // POOL, page_table=table, page_table_row_index=None
        )

    magnitudes = torch.tensor(MX_MAGNITUDES, device=DEVICE)  # a graph could not copy them

    def pack_queries(queries, angles, positions, weights, scale):
        rotations = torch.view_as_complex(angles.unflatten(-1, (-1, 2)))[positions]
        rounded = dsv41_sparse.fake_quant_fp4(dsv41_sparse.rope_tail(queries, rotations, 64))
        groups = rounded.float().unflatten(-1, (4, -1))
        exponents = (groups.abs().amax(-1, keepdim=True) / MX_MAGNITUDES[-1]).log2().ceil()
        sizes = torch.bucketize(groups.abs() / exponents.exp2(), magnitudes)
        codes = (sizes + 8 * (groups < 0)).flatten(-2).to(torch.uint8)
        packed = (codes[..., ::2] | codes[..., 1::2] << 4).view(torch.int8)
        return packed, (exponents[..., 0] + 127).to(torch.uint8).view(torch.int32), (weights * scale).float()

    def block_maxima(scores, lengths, *_, **__):
        columns = torch.arange(scores.shape[1], device=scores.device)
        maxima = scores.where(columns < lengths[:, None], -torch.inf).unflatten(1, (-1, 8)).amax(2)
        return maxima.where(columns[::8] // 8 != (lengths[:, None] - 1) // 8, torch.inf)

    flashinfer = SimpleNamespace(
        top_k=lambda scores, k: scores.topk(k),
        top_k_ragged_transform=lambda scores, offsets, lengths, k, **_: torch_columns(scores, lengths, k),
    )
    for name in "flashinfer", "flashinfer.topk":
        monkeypatch.setitem(sys.modules, name, flashinfer)
    monkeypatch.setitem(sys.modules, "sgl_kernel", SimpleNamespace(fast_topk_v2=torch_columns))
    monkeypatch.setattr(fast_topk, "fast_topk", torch_columns)
    monkeypatch.setattr(dsa_indexer_kpool, "deep_gemm", DEEP_GEMM, raising=False)
    monkeypatch.setattr(dsa_indexer_kpool, "_mqa_logits_row_chunks", lambda num_rows, **_: (slice(0, num_rows),))
    monkeypatch.setattr(kpool_fp8_index, "topk_from_pooled_history_logits", select_pools)
    monkeypatch.setenv("SGLANG_FP8_PAGED_MQA_LOGITS_TORCH", "0")
    for module in sglang_layers, topk, candidate_blocks, v41_indexer.scoring, v4_indexer:
        monkeypatch.setattr(module, "plan_topk_v2", lambda lengths: lengths.new_zeros(len(lengths) + 1, 2))
    monkeypatch.setattr(v41_indexer.scoring, "index_q_rope_pack_weights", pack_queries)
    monkeypatch.setattr(candidate_blocks, "amax_block_keys", block_maxima)
    monkeypatch.setattr(dsv41_sparse, "_fused_dsv41_kernels", lambda x: False)
    monkeypatch.setattr(dsv41_sparse, "_tiny_gemm_max_m", lambda n, k: -1)
    monkeypatch.setattr(v41_indexer, "_use_sm90_prefill_scores", lambda: True)
    monkeypatch.setattr(v41_indexer.full_topk, "is_deep_select_supported", lambda: False)
    monkeypatch.setattr(fp4_indexer, "current_arch", lambda: SimpleNamespace(num_sms=2, is_sm=(9).__eq__))
    with override_platform(is_sm90=True):
        yield


def batch_for(name, step):
    return batch_of(step, k=512, is_exact=False) if name == "qwen" else batch_of(step)


def comparison(name, step):
    """Qwen's scores have no scales, so small integers would tie. SGLang rounds most of V4.1's scores to bf16."""
    if name.startswith("v4.1"):
        return but_for(1 if step.startswith("prefill") and name != "v4.1-reads" else 8)
    return but_for(POOL) if name == "qwen" else assert_same_slots


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_is_one_call(name, step, calls, said):
    check(PLUGIN, calls, LAYERS[name], batch_for(name, step), comparison(name, step))
    assert (calls, said()) == ({"score" if name == "glm-5.3-flash" else "index": 1}, [])


@pytest.mark.parametrize("name", ["qwen", "v4.1-halved"])
def test_drafts_read_their_keys_together(name, calls):
    build(LAYERS[name], batch_for(name, "drafts")).run()
    assert len(calls.keywords["key_table"]) == 3


def test_v4s_prefill_of_several_requests_reads_each_ones_keys_together(calls):
    batch = batch_of("prefills")._replace(requests=[(2000, 250), (10, 3), (1000, 5)], longest=2048)
    check(PLUGIN, calls, LAYERS["v4"], batch)
    assert calls.keywords["requests"].tolist() == [0] * 250 + [250] * 3 + [253] * 5


def test_v4s_long_prefill_on_gathered_keys(calls, monkeypatch):
    monkeypatch.setattr(v4_indexer, "is_cuda", lambda: True)
    monkeypatch.setenv("SGLANG_OPT_DSV4_NONPAGED_INDEXER_MIN_QUERY_TOKENS", "1")
    check(PLUGIN, calls, LAYERS["v4"], batch_of("prefill"))
    assert calls == {"index": 1} and calls.keywords["key_table"] is None


def test_v41s_readers_take_a_plain_call_while_every_block_is_a_candidate(calls):
    batch = batch_of("prefills")._replace(requests=[(256, 5), (9, 9)])
    check(PLUGIN, calls, LAYERS["v4.1-reads"], batch, but_for(2))
    assert calls == {"index": 1} and "candidate_blocks" not in calls.keywords


def test_v41s_blocks_are_the_servers(calls):
    layer = build(LAYERS["v4.1-reads"], batch_of("prefills"))
    stock(PLUGIN, layer)
    layer.run()
    published = layer.records[2]
    assert_same_slots(published[True].blocks, published[False].blocks)
    assert published[True].rows_per_request == published[False].rows_per_request


def test_another_models_call_of_deepgemm_stays_with_it(calls, said):
    batch = batch_of("decode")
    table = batch.table(64)
    inputs = (batch.vectors(4, 1, 32, DIM), batch.fp8_cache(table, 64).view(-1, 64, 1, DIM + 4), batch.weights(32))
    scores = DEEP_GEMM.fp8_paged_mqa_logits(*inputs, batch.ints(batch.lengths), table, None, batch.longest, False)
    assert type(scores) is torch.Tensor and not calls and "not the call of a model that we know" in said()[0]


@pytest.mark.parametrize("name", ["glm-5.3-flash", "hy4-flash", "qwen", "v4.1-writes"])
def test_another_gpu_gets_one_line_as_the_layer_is_built(name, loaded, calls, said, monkeypatch):
    pretend_arch(monkeypatch, "sm_100a")
    layer = build(LAYERS[name], batch_for(name, "decode"))
    (line,) = said()
    layer.run()
    assert "leaves the scoring of" in line and "this GPU is sm_100a" in line
    assert said() == [line] and not calls["index"] + calls["score"]


@pytest.mark.parametrize("has_fp4_keys", [False, True])
def test_building_v4_loads_its_binaries_or_says_why_not(has_fp4_keys, loaded, said, monkeypatch):
    pretend_arch(monkeypatch, "sm_90a")
    build_v4(monkeypatch, has_fp4_keys)
    scored = [ScoredKeys("float8_e4m3fn", DIM, 64, layout) for layout in ("packed", "paged")]
    assert loaded == (set() if has_fp4_keys else set(binaries_for("sm_90a", [512], ["float32"], scored)))
    assert ["FP4 keys" in line for line in said()] == [True] * has_fp4_keys


@pytest.mark.parametrize("setting", ["flag", "variable"])
def test_another_fused_top_k_gets_one_line_as_the_layer_is_built(setting, said, monkeypatch):
    if setting == "flag":
        settings = SimpleNamespace(kernel=SimpleNamespace(dsa_topk_backend="flashinfer"))
        monkeypatch.setattr(sys.modules[DSATopKBackend.__module__], "get_exec", lambda: settings)
    else:
        monkeypatch.setenv("SGLANG_OPT_USE_TOPK_V2", "0")
    build_v4(monkeypatch)
    build_v4(monkeypatch)
    (line,) = said()
    assert "leaves fused selection to the server" in line


def build_v4(monkeypatch, has_fp4_keys=False):
    settings = SimpleNamespace(kernel=SimpleNamespace(enable_deepseek_v4_fp4_indexer=has_fp4_keys))
    monkeypatch.setattr(v4_indexer, "get_exec", lambda: settings)
    monkeypatch.setattr(v4_indexer, "Compressor", lambda *args, **kwargs: None)
    sizes = {"index_n_heads": 64, "index_head_dim": DIM, "index_topk": 512, "qk_rope_head_dim": 64}
    v4_indexer.C4Indexer(SimpleNamespace(**sizes, hidden_size=64, q_lora_rank=64), 0, None)


@pytest.mark.parametrize("is_spoilt", [False, True])
@pytest.mark.parametrize("name", ["glm-5.3-flash", "qwen", "v4"])
def test_an_untested_release_gets_a_trial(name, is_spoilt, untested, calls, said, monkeypatch):
    for call in ("index", "fp8_mqa_logits") if is_spoilt else ():
        spoil(monkeypatch, call)
    build_v4(monkeypatch) if name == "v4" else build(LAYERS[name], batch_for(name, "decode"))
    assert calls.total() == (1 if is_spoilt else 2) and PLUGIN.is_on != is_spoilt
    assert ["the trial failed" in line for line in said()] == [True] * is_spoilt


@pytest.mark.parametrize("name", ["hy4-flash", "v4.1-writes"])
def test_an_adapter_without_a_trial_leaves_an_untested_release_alone(name, untested, calls, said):
    check(PLUGIN, calls, LAYERS[name], batch_of("decode"), comparison(name, "decode"))
    (line,) = said()
    assert not calls["index"] and "leaves the scoring of" in line and "its adapter has no trial" in line


@pytest.mark.gpu
@pytest.mark.parametrize("step", ["decode", "drafts"])
@pytest.mark.parametrize("name", LAYERS)
def test_a_decode_graph(name, step):
    check_graph(PLUGIN, LAYERS[name], batch_for(name, step), comparison(name, step))


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name in LAYERS if name != "v4"])
def test_nothing_is_loaded_after_a_layer_is_built(name, unprepared, monkeypatch):
    monkeypatch.setattr(cache, "_loaded", {})
    layers = [build(LAYERS[name], batch_for(name, step)) for step in STEPS]
    monkeypatch.setattr(cache, "_fetch", pytest.fail)
    assert all(layer.run().max() > 0 for layer in layers)
