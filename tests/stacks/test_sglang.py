"""SGLang's own attention metadata and `Indexer`, with the plugin and on its torch paths without it."""

import dataclasses
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from serving import (
    DEVICE,
    DIM,
    HEADS,
    MAX_LENGTH,
    PAGE_SIZE,
    K,
    SmSetting,
    allow_any_device,
    assert_reported,
    assert_same_slots,
    draw_cache,
    draw_queries,
    gather,
    ints,
    modules_after,
    on_either_device,
    pretend_arch,
    spoil,
    too_wide_for_index,
    turned_off,
)
from sglang_stack import PLUGIN, plugin, torch_top_k  # noqa: F401
from stream_order import capture

from dsa_indexer.jit import cache
from dsa_indexer.warming import ScoredKeys, binaries_for

pytestmark = on_either_device

from sglang.kernels.ops.attention import dsv4
from sglang.kernels.ops.attention.dsv4 import topk as kernels
from sglang.srt.layers.attention import dsa_backend
from sglang.srt.layers.attention.dsa import dsa_indexer as layer
from sglang.srt.layers.attention.dsa.dsa_fp4_indexer import Fp4Indexer
from sglang.srt.layers.attention.dsa.dsa_topk_backend import DSATopKBackend, TopkTransformMethod
from sglang.srt.layers.attention.dsv4.indexer import topk_transform_pytorch_vectorized
from sglang.srt.layers.attention.dsv4.v41_indexer.selector import TopKSelector
from sglang.srt.layers.deep_gemm_wrapper import entrypoint
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context

# Each request's length and new tokens.
PREFILL = [(700, 9), (90, 90), (1000, 5)]
DECODE = [(1024, 1), (129, 1), (5, 1), (640, 1)]
DRAFTS = [(1024, 3), (130, 3), (3, 3)]
STEPS = {
    "decode": (ForwardMode.DECODE, DECODE),
    "verify": (ForwardMode.TARGET_VERIFY, DRAFTS),
    "draft_extend": (ForwardMode.DRAFT_EXTEND_V2, DRAFTS),
    "paged_prefill": (ForwardMode.EXTEND, PREFILL),
    "ragged_prefill": (ForwardMode.EXTEND, PREFILL, True),
}


@pytest.fixture(autouse=True)
def _metadata_kernels(monkeypatch):
    """The plan and the schedule are for its compiled kernels. Neither its torch paths nor ours read them."""
    monkeypatch.setattr(layer, "resolve_paged_mqa_logits_metadata_fn", lambda: lambda *_: None)
    monkeypatch.setattr(layer, "resolve_num_sms", lambda: 4)
    allow_any_device(monkeypatch, dsa_backend, "seqlens_expand_triton")
    monkeypatch.setattr(kernels, "plan_topk_v2", lambda lengths: lengths.new_empty(len(lengths) + 1, 2))


class OnNumberedDevice(torch.Tensor):
    """A prefill asserts that the queries' device has an index, which torch drops for the CPU."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    device = torch.device(DEVICE.type, 0)


def build_indexer(kind=layer.Indexer, heads=HEADS, enable_flashindexer=False, **config):
    indexer = kind(
        hidden_size=64, index_n_heads=heads, index_head_dim=DIM, rope_head_dim=0, index_topk=K, q_lora_rank=16,
        max_position_embeddings=MAX_LENGTH, rope_theta=1e4, layer_id=0, scale_fmt=None,
        config=SimpleNamespace(**config), enable_flashindexer=enable_flashindexer,
    )  # fmt: skip
    indexer.sm_count = 4
    return indexer


class Step:
    """One layer's call, from after its projections. `padding` rows follow the real ones, as in data parallelism."""

    def __init__(self, mode, requests, ragged=False, padding=0, indexer=None):
        self.mode, self.indexer = mode, indexer or build_indexer()
        self.cache, self.table = draw_cache(len(requests))
        self.rows = sum(new for _, new in requests)
        self.queries, self.weights = draw_queries(self.rows + padding, self.indexer.n_heads)
        slots = (self.table[:, :, None] * PAGE_SIZE + ints(range(PAGE_SIZE))).flatten(1)
        pool = SimpleNamespace(
            index_page_size=PAGE_SIZE, page_size=PAGE_SIZE, size=slots.numel(),
            get_index_k_with_scale_buffer=lambda layer_id: self.cache,
            get_index_k_scale_buffer=lambda layer_id, lengths, table, *_: gather(self.cache, table, lengths),
        )  # fmt: skip
        self.backend = object.__new__(dsa_backend.DeepseekSparseAttnBackend)  # the rest of it needs a model runner
        vars(self.backend).update(
            device=DEVICE, token_to_kv_pool=pool, req_to_token_pool=SimpleNamespace(req_to_token=slots),
            max_kv_len=MAX_LENGTH, physical_page_size=PAGE_SIZE, real_page_span=PAGE_SIZE, _arange_buf=ints([]),
            speculative_num_draft_tokens=requests[0][1], draft_decode_len=0, dsa_index_topk=K, dsa_index_kpool=1,
            dsa_topk_backend=DSATopKBackend.SGL_KERNEL, use_fused_topk=True, dsa_packed_extend_topk=False,
            dsa_kv_cache_store_fp8=ragged, dsa_prefill_impl="flashmla_sparse", dsa_decode_impl="fa3", use_mha=False,
            set_dsa_prefill_impl=lambda batch: None, runner_ids=None, _kv_shard_pool=None, hisparse_coordinator=None,
            dsa_shards_index_k=False, dsa_fp4_index_k=False, attn_dcp_size=1, _prims_ts_prefill_shard_q=False,
        )  # fmt: skip
        self.metadata = self.build(requests)

    def build(self, requests):
        lengths, new = torch.tensor(requests).T
        cached = lengths - new if self.mode.is_target_verify() else lengths
        self.batch = SimpleNamespace(
            forward_mode=self.mode, batch_size=len(requests), req_pool_indices=ints(range(len(requests))),
            seq_lens=cached.to(DEVICE), seq_lens_cpu=cached, seq_lens_sum=int(cached.sum()),
            extend_seq_lens=ints(new), extend_seq_lens_cpu=new.tolist(), extend_num_tokens=self.rows,
            extend_prefix_lens_cpu=(lengths - new).tolist(), attn_cp_metadata=None, global_num_tokens_cpu=None,
        )  # fmt: skip
        self.backend.init_forward_metadata(self.batch)
        return self.backend.get_indexer_metadata(0, self.batch)

    def run(self, **changes):
        is_prefill = self.mode.is_extend_without_speculative()
        get_top_k = self.indexer._get_topk_ragged if is_prefill else self.indexer._get_topk_paged
        queries = self.queries.as_subclass(OnNumberedDevice) if is_prefill else self.queries
        with forward_context(ForwardContext(self.backend)), torch.no_grad():
            return get_top_k(
                self.batch, 0, queries, self.weights[..., None], dataclasses.replace(self.metadata, **changes)
            )

    def stock_positions(self):
        with turned_off(PLUGIN):
            return self.run(topk_backend=DSATopKBackend.TORCH, force_unfused_topk=True)

    def stock(self):
        """Its torch path gives positions, which its attention then looks up."""
        positions, metadata = self.stock_positions(), self.metadata.attn_metadata
        live = positions[: self.rows]
        if self.metadata.topk_transform_method == TopkTransformMethod.RAGGED:
            slots = live + metadata.topk_indices_offset[:, None]
        else:
            requests = slice(None) if metadata.token_to_batch_idx is None else metadata.token_to_batch_idx
            slots = metadata.page_table_1[requests].gather(1, live.long().clamp(min=0))
        live.copy_(slots.where(live >= 0, -1))
        return positions

    def check(self):
        assert_same_slots(self.run(), self.stock())


def test_it_is_off_and_light_without_the_variable():
    modules = modules_after("sglang", "from sglang.srt.plugins import load_plugins; load_plugins()")
    assert "dsa_indexer_plugins" in modules and not modules & {"dsa_indexer", "cutlass"}


@pytest.mark.parametrize("padding", [0, 3])
@pytest.mark.parametrize("step", STEPS)
def test_a_step_is_one_call_of_index(step, padding, calls, said):
    Step(*STEPS[step], padding=padding).check()
    assert (calls, said()) == ({"index": 1}, [])
    assert calls.keywords["next_n"] == (3 if step == "verify" else 1)


def test_a_verify_step_as_its_graphs_describe_it(calls):
    step = Step(*STEPS["verify"])
    step.metadata.attn_metadata.dsa_extend_seq_lens_list[:] = [1] * step.rows
    step.check()
    assert calls.keywords["next_n"] == 3


@pytest.mark.parametrize("step", STEPS)
def test_a_call_that_index_refuses_is_scored_and_then_selected(step, calls, monkeypatch):
    too_wide_for_index(monkeypatch)
    Step(*STEPS[step]).check()
    assert calls == {"score": 1, "top_k": 1}


@pytest.mark.parametrize("step", ["paged_prefill", "ragged_prefill"])
def test_a_prefill_in_the_servers_chunks(step, calls, monkeypatch):
    monkeypatch.setattr(layer, "mqa_logits_should_chunk", lambda num_cols, **_: (True, 40 * 4 * num_cols))
    Step(*STEPS[step]).check()
    assert calls == {"index": 3}


@pytest.mark.parametrize("step", ["verify", "paged_prefill"])
def test_unfused_selection_gives_positions(step, calls):
    step = Step(*STEPS[step])
    assert_same_slots(step.run(force_unfused_topk=True), step.stock_positions())
    assert calls == {"index": 1}


@pytest.mark.parametrize("step", ["decode", "paged_prefill"])
def test_forced_tokens_are_written_into_real_scores(step, calls):
    step = Step(*STEPS[step], indexer=build_indexer(index_init_tokens=4, index_local_tokens=8))
    step.check()
    assert calls == {"score": 1, "top_k": 1}
    assert torch.isin(step.table[0, 0] * PAGE_SIZE + ints(range(4)), step.run()[0]).all()


@pytest.mark.parametrize("step", ["decode", "paged_prefill"])
def test_a_backend_that_was_asked_for_selects(step, calls, said):
    step = Step(*STEPS[step])
    assert_same_slots(step.run(topk_backend=DSATopKBackend.TORCH, force_unfused_topk=True), step.stock_positions())
    assert calls == {"score": 1} and "'torch' was asked for by name" in said()[0]


def test_the_legacy_kernels_get_real_scores(calls, monkeypatch):
    """They are torch ops, and serve a prefill whose rows are spread over ranks."""

    @torch.library.custom_op("stacks::legacy_top_k", mutates_args=())
    def legacy(scores: torch.Tensor, lengths: torch.Tensor, starts: torch.Tensor) -> torch.Tensor:
        with turned_off(PLUGIN):
            return DSATopKBackend.TORCH.topk_func(scores, lengths, K, starts)

    def fused(score, lengths, row_starts, **_):
        return torch.ops.stacks.legacy_top_k(score, lengths, row_starts)

    module = SimpleNamespace(fast_topk_transform_fused=fused, fast_topk_transform_ragged_fused=None)
    monkeypatch.setitem(sys.modules, "sgl_kernel", module)
    step = Step(*STEPS["paged_prefill"])
    sharded = dataclasses.replace(step.metadata.attn_metadata, prefill_cp_sharded=True)
    assert_same_slots(step.run(attn_metadata=sharded), step.stock_positions())
    assert calls == {"score": 1}


@pytest.mark.parametrize("step", ["verify", "paged_prefill"])
def test_too_many_heads_keep_the_servers_scoring(step, calls, said):
    step = Step(*STEPS[step], indexer=build_indexer(heads=65))
    step.check()
    step.check()
    (line,) = said()
    assert calls == {"top_k": 2} and "1 to 64 heads" in line


def test_a_subclass_keeps_its_scoring(calls, said):
    class Negating(layer.Indexer):
        def _paged_mqa_logits(self, *args, **kwargs):
            return -super()._paged_mqa_logits(*args, **kwargs)

    Step(*STEPS["decode"], indexer=build_indexer(Negating)).check()
    assert calls == {"top_k": 1} and "Negating scores in its own way" in said()[0]


@pytest.mark.parametrize("target", PLUGIN._reports)
def test_a_model_whose_scoring_is_not_served_says_so_as_it_is_built(target, said):
    assert_reported(target, said)


def test_the_selection_of_pools_stays_with_the_server(calls, said, monkeypatch):
    compiled = mock.Mock()
    monkeypatch.setattr(kernels, "_jit_topk_v2_module", lambda: compiled)
    dsv4.topk_transform_kpool_v2("scores", "lengths", "out", 4, "plan")
    assert compiled.topk_transform_kpool.call_count == 1 and not calls and "expansion of pools" in said()[0]


def test_v4_gets_columns_beside_slots(calls):
    scores, lengths, (_, table) = torch.randn(4, MAX_LENGTH).to(DEVICE), ints([1024, 0, 128, 500]), draw_cache(4)
    slots, columns, their_slots, their_columns = ints(0).repeat(4, 4, K)
    dsv4.topk_transform_paged_v2(scores, lengths, table, slots, PAGE_SIZE, None, columns)
    topk_transform_pytorch_vectorized(scores, lengths, table, their_slots, PAGE_SIZE, their_columns)
    assert torch.equal(slots.gather(1, columns.argsort()), their_slots.gather(1, their_columns.argsort()))
    assert_same_slots(columns, their_columns)
    assert calls == {"top_k": 1}


def test_v41s_selector(calls):
    scores = torch.stack([torch.randperm(256) for _ in range(3)]).float().to(DEVICE)  # distinct in bf16 too
    lengths, offsets, blocks = ints([256, 7, 200]), ints([0, 300, 900]), ints(torch.randperm(96).view(3, 32))
    raw, ragged, sparse, slots, columns = ints(0).repeat(5, 3, K)
    selector = TopKSelector(DSATopKBackend.SGL_KERNEL)
    selector.raw(scores, lengths, out=raw, plan=lengths)
    selector.ragged(scores, lengths, out=ragged, offsets=offsets)
    selector.sparse(scores.bfloat16(), lengths, [(blocks, sparse)])
    topk_transform_pytorch_vectorized(scores, lengths, blocks, slots, 8, columns)
    assert_same_slots(raw, columns)
    assert_same_slots(ragged, (columns + offsets[:, None]).where(columns >= 0, -1))
    assert_same_slots(sparse, slots)
    assert calls == {"top_k": 3}


@pytest.mark.parametrize("step", STEPS)
def test_the_order_is_fixed(step, calls):
    Step(*STEPS[step]).run()
    assert calls.keywords["deterministic"]


@pytest.mark.parametrize("is_index", [True, False])
def test_a_pipeline_stage_keeps_an_sm_for_its_receive(is_index, calls, monkeypatch):
    library = SmSetting()
    monkeypatch.setattr(entrypoint, "ENABLE_JIT_DEEPGEMM", True)
    monkeypatch.setattr(entrypoint, "deep_gemm", library, raising=False)
    too_wide_for_index(monkeypatch, not is_index)
    step = Step(*STEPS["paged_prefill"])
    step.indexer.sm_count = 132
    for step.indexer.logits_with_pp_recv in True, False:
        step.check()
    assert calls.sm_limits == [131, 132]


def test_the_context_parallel_merge_gets_the_first_ties():
    out = ints(0).repeat(1, K)
    with torch.inference_mode():
        scores = torch.zeros(1, MAX_LENGTH, device=DEVICE)
        kernels.topk_transform_paged_v2(scores, ints([MAX_LENGTH]), None, out, 1, None, deterministic=True)
    assert out.tolist() == [list(range(K))]


def test_under_torch_compile(calls):
    step = Step(*STEPS["verify"])
    assert_same_slots(torch.compile(step.run, backend="eager")(), step.stock())
    assert calls == {"index": 1}


@pytest.mark.parametrize(("enable_flashindexer", "prefill_heads"), [(False, HEADS), (True, 8)])
def test_building_an_indexer_loads_its_binaries(enable_flashindexer, prefill_heads, loaded, monkeypatch):
    pretend_arch(monkeypatch, "sm_90a")
    build_indexer(enable_flashindexer=enable_flashindexer)
    packed = ScoredKeys("float8_e4m3fn", DIM, prefill_heads, "packed")
    paged = ScoredKeys("float8_e4m3fn", DIM, HEADS, "paged")
    assert loaded == set(binaries_for("sm_90a", [K], ["float32"], [packed, paged]))


def test_fp4_keys_load_only_the_selection(loaded, monkeypatch):
    pretend_arch(monkeypatch, "sm_90a")
    build_indexer(Fp4Indexer)
    assert loaded == set(binaries_for("sm_90a", [K], ["float32"], []))


def test_an_untested_release_is_served_after_a_trial(untested, torch_top_k, calls, said):
    indexer = build_indexer()
    assert said() == [] and calls == {"score": 2, "top_k": 6}
    calls.clear()
    Step(*STEPS["verify"], indexer=indexer).check()
    assert calls == {"index": 1}


@pytest.mark.parametrize(
    ("name", "check"),
    [
        ("top_k", "the ragged selection"),
        ("fp8_mqa_logits", "a prefill's scores"),
        ("fp8_paged_mqa_logits", "a decode step's scores"),
    ],
)
def test_a_trial_that_disagrees_leaves_all_to_the_server(name, check, untested, torch_top_k, calls, said, monkeypatch):
    spoil(monkeypatch, name)
    step = Step(*STEPS["verify"])
    calls.clear()
    step.check()
    (line,) = said()
    assert not calls and line.startswith("dsa_indexer is off") and f"the trial failed on {check}" in line


@pytest.mark.gpu
def test_nothing_is_loaded_after_an_indexer_is_built(unprepared, monkeypatch):
    monkeypatch.setattr(cache, "_loaded", {})
    build_indexer()
    monkeypatch.setattr(cache, "_fetch", pytest.fail)
    for step in STEPS.values():
        Step(*step).check()


@pytest.mark.gpu
@pytest.mark.parametrize("wide", [False, True])
@pytest.mark.parametrize(("mode", "new"), [(ForwardMode.DECODE, 1), (ForwardMode.TARGET_VERIFY, 3)])
def test_a_decode_graph(mode, new, wide, monkeypatch):
    too_wide_for_index(monkeypatch, wide)
    step, outputs = Step(mode, [(MAX_LENGTH, new)] * 4, padding=2), []
    step.run()
    graph, captured = capture(lambda: outputs.append(step.run())), step.metadata.attn_metadata
    for lengths in [1024, 300, 129, 3], [640, 1000, 4, 128]:
        step.metadata = step.build([(length, new) for length in lengths])
        captured.dsa_seqlens_expanded.copy_(step.metadata.get_seqlens_expanded())
        graph.replay()
        assert_same_slots(outputs[0], step.stock())
