"""The indexer layers of vLLM's models that have adapters of their own, with the plugin and without it."""

import functools
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from layers import STEPS, batch_of, build, but_for, check, check_graph, on_the_cpu_too, stock  # noqa: F401
from serving import DEVICE, allow_any_device, assert_same_slots, on_either_device, pretend_arch, spoil
from vllm_stack import PLUGIN, AnyDevice, plugin, torch_kernels  # noqa: F401

from dsa_indexer.jit import cache
from dsa_indexer.warming import ScoredKeys, binaries_for, binaries_for_blocks
from scripts.benchmark.servers import vllm_layers
from scripts.benchmark.servers.batch import DIM, FP8, Layer
from scripts.benchmark.servers.vllm_layers import POOL

pytestmark = on_either_device

# GLM's package imports its linear attention, which asks what GPU there is.
with mock.patch.object(AnyDevice, "get_device_capability", lambda *_, **__: SimpleNamespace(major=9, minor=0)):
    from vllm.third_party.flash_linear_attention import ops  # noqa: F401

from vllm import _custom_ops
from vllm.model_executor.layers import indexer_topk
from vllm.models.deepseek_v41.nvidia.ops import candidate_indexer
from vllm.models.glm5next.nvidia import sparse_indexer as glm_indexer
from vllm.models.hy_v4_flash.nvidia import compressed_indexer
from vllm.models.qwen4_exp.common.qsa_indexer import QSAIndexerMetadataBuilder
from vllm.models.qwen4_exp.nvidia import qsa_indexer
from vllm.models.qwen4_exp.nvidia.ops import qsa as qsa_storing
from vllm.models.qwen4_exp.nvidia.ops import qsa_indexer as qsa_kernels

# Qwen's scores have no scales, so small integers would tie. Hy4's layer makes its own queries.
ROUNDING = {"qwen": but_for(1), "qwen-whole": but_for(1), "hy4-flash": but_for(POOL)}
# The kernels of V4.1's class for Hopper need vLLM's library, so it is compared with the shared op.
V41 = ["v4.1-halved", "v4.1-writes", "v4.1-reads"]
LAYERS = {name: vllm_layers.LAYERS[name] for name in ("glm-5.3-flash", "hy4-flash", "qwen")}
LAYERS |= {name: functools.partial(vllm_layers.LAYERS[name], option="shared") for name in V41}


@pytest.fixture(autouse=True)
def _models_kernels(monkeypatch):
    def top_k(scores, lengths, tokens, ratio, out, *_, **__):
        padded = torch.nn.functional.pad(scores, (0, out.shape[1]))
        indexer_topk.get_indexer_topk("torch").forward.__wrapped__(
            indexer_topk.get_indexer_topk("torch"), padded, lengths, 1, out, out.shape[1], scores.shape[1]
        )

    def rows(bounds, lengths, row_lengths, requests, ratio):
        requests.copy_(torch.repeat_interleave(bounds.diff()))
        later_rows = bounds[1:][requests] - 1 - torch.arange(len(requests), device=bounds.device)
        row_lengths.copy_((lengths[requests] - later_rows) // ratio)

    def pad_heads(queries, weights, positions, rope, heads):
        padding = heads - weights.shape[1]
        pad = torch.nn.functional.pad
        return pad(queries, (0, 0, 0, padding)).to(FP8), pad(weights, (0, padding))

    monkeypatch.setattr(qsa_kernels, "_topk", top_k)
    monkeypatch.setattr(candidate_indexer, "_candidate_rows", rows)
    monkeypatch.setattr(candidate_indexer, "current_platform", SimpleNamespace(is_device_capability_family=(90).__eq__))
    monkeypatch.setattr(compressed_indexer, "has_deep_gemm", lambda: True)
    monkeypatch.setattr(glm_indexer, "ops", _custom_ops, raising=False)
    if DEVICE.type == "cpu":  # these two need CUDA's library of functions
        monkeypatch.setattr(compressed_indexer, "pool_quantize_write", lambda *args: None)
        monkeypatch.setattr(compressed_indexer, "quantize_query", pad_heads)
        for name in "qsa_compress_groups_with_ratio", "qsa_store_cache_rows":
            allow_any_device(monkeypatch, qsa_storing, name)


def batch_for(name, step):
    return batch_of(step, is_exact=not name.startswith("qwen"))


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_is_one_call_of_index(name, step, calls, said):
    check(PLUGIN, calls, LAYERS[name], batch_for(name, step), ROUNDING.get(name, assert_same_slots))
    assert (calls, said()) == ({"index": 1}, [])


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("name", V41)
def test_v41s_class_for_hopper_chooses_as_the_shared_op_does(name, step, calls, said):
    shared = build(LAYERS[name], batch_of(step))
    layer = build(functools.partial(LAYERS[name], option="hopper"), batch_of(step))
    calls.clear()
    assert_same_slots(layer.run(), stock(PLUGIN, shared))
    assert_same_slots(layer.records[1], shared.records[1])
    assert (calls, said()) == ({"index": 1}, [])


@pytest.mark.parametrize("name", ["glm-5.3-flash", "hy4-flash", "v4.1-writes"])
def test_drafts_that_the_server_has_made_requests_read_their_keys_together(name, calls):
    build(LAYERS[name], batch_of("drafts")).run()
    assert len(calls.keywords["key_table"]) == 3 and calls.keywords["requests"].tolist() == [0, 0, 0, 1, 1, 1, 2, 2, 2]


def test_hy4_scores_its_real_heads_in_the_servers_chunks(calls, monkeypatch):
    def in_chunks_of_8_rows(batch):
        with monkeypatch.context() as patched:
            patched.setattr(compressed_indexer, "envs", SimpleNamespace(VLLM_SPARSE_INDEXER_MAX_LOGITS_MB=1 / 32))
            layer = LAYERS["hy4-flash"](batch)
        return layer

    monkeypatch.setattr(compressed_indexer, "max", lambda *sizes: int(max(sizes)), raising=False)
    check(PLUGIN, calls, in_chunks_of_8_rows, batch_of("prefills"), but_for(POOL))
    assert calls == {"index": 3} and calls.arguments[0].shape == (6, 16, DIM)
    assert calls.keywords["requests"].tolist() == [1, 2, 2, 2, 2, 2]


def whole_qwen(batch, page_size=16, **options):
    """Qwen's whole layer, which also compresses and stores the new keys. Its rotation is none."""
    config = SimpleNamespace(
        indexer_n_heads=4, indexer_kv_heads=1, indexer_head_dim=DIM, indexer_budget=batch.k * POOL,
        indexer_compress_ratio=POOL, hidden_size=64,
    )  # fmt: skip
    rotation = SimpleNamespace(
        rotary_dim=64, _match_cos_sin_cache_dtype=lambda like: like.new_zeros(batch.longest, 2),
        apply_rotary_emb=SimpleNamespace(forward_cuda=lambda vectors, *_: vectors),
    )  # fmt: skip
    metadata = {}
    with vllm_layers.building(batch) as server:
        server.cache_config.block_size = page_size * POOL
        vars(server.kernel_config).update(options)
        layer = qsa_indexer.QSAIndexer(vllm_config=server, config=config, layer_id=0, rotary_emb=rotation)
        tables = (batch.ints(range(1, len(batch.requests) + 1))[:, None], batch.table(page_size * POOL))
        for side, table in zip((layer.raw_key_cache, layer.compressed_key_cache), tables, strict=True):
            spec = side.get_kv_cache_config(server).spec
            side.bind_kv_cache(batch.vectors(table.numel() + 1, 1, spec.num_states, DIM, dtype=torch.bfloat16))
            builder = QSAIndexerMetadataBuilder(spec, [side.prefix], server, DEVICE)
            with torch.device("cpu"):
                metadata[side.prefix] = builder.build(0, vllm_layers.common_metadata(batch, table))
    inputs = (batch.vectors(batch.rows, 5 * DIM, dtype=torch.bfloat16), batch.positions())
    attention = SimpleNamespace(use_fused_qsa_prepare=False)
    return Layer(vllm_layers.in_step(metadata, lambda: layer(*inputs, attn=attention)[0]), [metadata, inputs[1]])


def mixed_step():
    return batch_for("qwen", "prefills")._replace(requests=STEPS["decode"] + STEPS["prefills"])


def test_qwens_whole_layer_in_a_mixed_step(calls, said):
    check(PLUGIN, calls, whole_qwen, mixed_step(), but_for(1))
    assert (calls, said()) == ({"index": 2}, [])


@pytest.mark.parametrize("page_size", [100, 144])
def test_on_uneven_pages_only_qwens_prefill_is_ours(page_size, calls, said):
    check(PLUGIN, calls, functools.partial(whole_qwen, page_size=page_size), mixed_step(), but_for(1))
    (line,) = said()
    assert calls == {"index": 1} and f"in a decode step on pages of {page_size} keys" in line


def test_v41s_default_reader_keeps_its_scorer_with_one_line_as_it_is_built(said):
    build(vllm_layers.LAYERS["v4.1-reads"], batch_of("decode"))
    (line,) = said()
    assert "leaves the scoring of CandidateIndexer to the server" in line


def test_qwen_in_fp8(calls):
    check(PLUGIN, calls, functools.partial(LAYERS["qwen"], dtype=FP8), batch_for("qwen", "drafts"), but_for(1))
    assert calls == {"index": 1}


def test_a_setting_that_is_not_served_gets_one_line_as_the_layer_is_built(calls, said):
    layer = whole_qwen(batch_for("qwen", "decode"), sparse_indexer_topk_backend="persistent")
    (line,) = said()
    layer.run()
    assert "leaves the scoring of QSAIndexer to the server: the backend 'persistent'" in line
    assert not calls and said() == [line]


@pytest.mark.parametrize(
    "builder", [whole_qwen, LAYERS["hy4-flash"], functools.partial(vllm_layers.v41, role="writes")]
)
def test_another_gpu_gets_one_line_as_the_layer_is_built(builder, loaded, said, monkeypatch):
    pretend_arch(monkeypatch, "sm_100a")
    builder(batch_of("decode"))
    (line,) = said()
    assert "leaves the scoring of" in line and "this GPU is sm_100a" in line


def test_building_v41_loads_the_binaries_for_blocks(loaded, monkeypatch):
    pretend_arch(monkeypatch, "sm_90a")
    LAYERS["v4.1-writes"](batch_of("decode", blocks=2048))
    scored = [ScoredKeys("float8_e4m3fn", DIM, 32, layout) for layout in ("packed", "paged")]
    assert loaded == {*binaries_for("sm_90a", [128], ["float32"], scored), *binaries_for_blocks("sm_90a", scored, 2048)}


TRIED = {
    "Qwen's decode step": whole_qwen,
    "a decode step's scores": LAYERS["hy4-flash"],
    "the candidate blocks": LAYERS["v4.1-writes"],
}


@pytest.mark.parametrize("builder", TRIED.values())
def test_an_untested_release_is_served_after_a_trial(builder, untested, calls, said):
    check(PLUGIN, calls, builder, batch_of("decode", is_exact=False), but_for(POOL))
    assert (calls, said()) == ({"index": 1}, [])


@pytest.mark.parametrize("name", TRIED)
def test_a_trial_that_disagrees_turns_the_plugin_off(name, untested, said, monkeypatch):
    spoil(monkeypatch, "index")
    spoil(monkeypatch, "fp8_paged_mqa_logits")
    TRIED[name](batch_of("decode"))
    (line,) = said()
    assert not PLUGIN.is_on and f"the trial failed on {name}" in line


def test_an_adapter_without_a_trial_leaves_an_untested_release_alone(untested, calls, said, monkeypatch):
    stock_step = "vllm.models.deepseek_v41.nvidia.specialized_decode.hopper.indexer.supports_cooperative_candidates"
    monkeypatch.setattr(stock_step, lambda *sizes: False)  # that kernel needs vLLM's library
    check(PLUGIN, calls, vllm_layers.LAYERS["v4.1-writes"], batch_of("decode"))
    assert "leaves _candidate_source to the server: its adapter has no trial" in said()[0]


@pytest.mark.gpu
@pytest.mark.parametrize("step", ["decode", "drafts"])
@pytest.mark.parametrize("name", [*LAYERS, "qwen-whole"])
def test_a_decode_graph(name, step):
    check_graph(PLUGIN, LAYERS.get(name, whole_qwen), batch_for(name, step), ROUNDING.get(name, assert_same_slots))


@pytest.mark.gpu
@pytest.mark.parametrize("name", V41)
def test_a_decode_graph_of_v41s_class_for_hopper(name):
    check_graph(PLUGIN, functools.partial(LAYERS[name], option="hopper"), batch_of("drafts"), control=LAYERS[name])


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["hy4-flash", "qwen-whole", "v4.1-reads"])
def test_nothing_is_loaded_after_a_layer_is_built(name, unprepared, monkeypatch):
    monkeypatch.setattr(cache, "_loaded", {})
    layers = [build(LAYERS.get(name, whole_qwen), batch_of(step)) for step in STEPS]
    monkeypatch.setattr(cache, "_fetch", pytest.fail)
    assert all(layer.run().max() > 0 for layer in layers)
