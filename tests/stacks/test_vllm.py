"""vLLM's own metadata builder and indexer op, with the plugin and without it."""

import functools
from types import SimpleNamespace

import pytest
import torch
from serving import (
    DEVICE,
    DIM,
    HEADS,
    MAX_LENGTH,
    PAGE_SIZE,
    K,
    assert_reported,
    assert_same_slots,
    draw_cache,
    draw_queries,
    ints,
    modules_after,
    on_either_device,
    pretend_arch,
    spoil,
    too_wide_for_index,
    turned_off,
)
from stream_order import capture
from vllm_stack import PLUGIN, plugin, torch_kernels  # noqa: F401

from dsa_indexer import top_k
from dsa_indexer.integrations.patching import apply_patches
from dsa_indexer.jit import cache
from dsa_indexer.warming import ScoredKeys, binaries_for

pytestmark = on_either_device

import vllm
from vllm import forward_context
from vllm.config import AttentionConfig, CUDAGraphMode, KernelConfig, ParallelConfig
from vllm.distributed import parallel_state
from vllm.model_executor.layers import indexer_topk, sparse_attn_indexer
from vllm.utils import deep_gemm
from vllm.utils.torch_utils import _encode_layer_name
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends.mla import indexer as metadata_module
from vllm.v1.kv_cache_interface import MLAAttentionSpec
from vllm.v1.worker import ubatch_utils
from vllm_judge import Judge

from dsa_indexer.integrations import servers
from dsa_indexer.integrations.servers.vllm import step as vllm_step
from scripts.vllm_peers import PEERS

# Each request's length and new tokens.
PREFILL = [(700, 9), (90, 90), (1000, 5)]
DECODE = [(1024, 1), (129, 1), (5, 1), (640, 1)]
MIXED = DECODE + PREFILL


@pytest.fixture(params=["whole", "through_the_op"])
def either_way(request, monkeypatch):
    """A usual step is served whole, unless the op's source is another than the one that we know."""
    if request.param == "through_the_op":
        monkeypatch.setattr(vllm_step, "serve_step", lambda *args, **kwargs: None)


class Step:
    """One layer's call of the op. `options` are the op's own."""

    def __init__(self, requests, drafts=0, compress_ratio=1, page_size=PAGE_SIZE, heads=HEADS, k=K, **options):
        self.cache, self.table = draw_cache(len(requests), page_size)
        self.cache = self.cache.unflatten(1, (page_size, DIM + 4))
        self.queries, self.weights = draw_queries(sum(new for _, new in requests), heads)
        self.buffer = ints(-2).repeat(len(self.queries) + 3, k + 8)
        self.k, self.options = k, options
        spec = MLAAttentionSpec(
            block_size=page_size * compress_ratio, num_kv_heads=1, head_size=DIM + 4, dtype=torch.uint8,
            tokens_per_state=compress_ratio,
        )  # fmt: skip
        speculation = SimpleNamespace(num_speculative_tokens=drafts, enable_adaptive_verification=False)
        config = SimpleNamespace(
            model_config=SimpleNamespace(max_model_len=MAX_LENGTH * compress_ratio, hf_text_config=None),
            scheduler_config=SimpleNamespace(max_num_batched_tokens=256, max_num_seqs=8),
            attention_config=AttentionConfig(sparse_mla_prefill_workspace_factor=5),
            parallel_config=ParallelConfig(),
            compilation_config=SimpleNamespace(static_forward_context={}),
            speculative_config=speculation if drafts else None,
            num_speculative_tokens=drafts,
        )
        self.builder = metadata_module.DeepseekV32IndexerMetadataBuilder(
            spec, ["layer"], config, DEVICE, block_table_width=self.table.shape[1]
        )
        self.seq_lens = ints([0] * len(requests))
        self.build(requests)

    def build(self, requests):
        """Into the same tensors each time, as for a CUDA graph."""
        lengths, new = torch.tensor(requests, dtype=torch.int32).T
        bounds = torch.nn.functional.pad(new.cumsum(0, dtype=torch.int32), (1, 0))
        common = CommonAttentionMetadata(
            query_start_loc=bounds.to(DEVICE), query_start_loc_cpu=bounds, seq_lens=self.seq_lens.copy_(lengths),
            seq_lens_cpu_upper_bound=lengths, num_reqs=len(requests), num_actual_tokens=int(new.sum()),
            max_query_len=int(new.max()), max_seq_len=int(lengths.max()), block_table_tensor=self.table,
            slot_mapping=torch.zeros(int(new.sum()), dtype=torch.int64, device=DEVICE),
        )  # fmt: skip
        self.metadata = {"layer": self.builder.build(0, common)}

    def launch(self, queries=None):
        queries = self.queries if queries is None else queries
        torch.ops.vllm.sparse_attn_indexer(
            self.weights, _encode_layer_name("layer"), self.cache, queries, None, None, self.weights, DIM, "ue8m0",
            self.k, DIM, MAX_LENGTH, 8 * MAX_LENGTH, self.buffer, True, False, False, _encode_layer_name(""),
            **{"candidate_blocks": None} | self.options,
        )  # fmt: skip

    def context(self):
        context = SimpleNamespace(
            attn_metadata=self.metadata, no_compile_layers={}, cudagraph_runtime_mode=CUDAGraphMode.NONE
        )
        return forward_context.override_forward_context(context)

    def run(self):
        with self.context(), torch.inference_mode():
            self.launch()
        assert self.buffer[len(self.queries) :].eq(-2).all()
        return self.buffer[: len(self.queries)].clone()

    def profile(self):
        """The run at start-up that measures memory."""
        self.metadata = None
        self.run()

    def stock(self):
        with turned_off(PLUGIN):
            return self.run()

    def check(self):
        assert_same_slots(self.run(), self.stock())


def test_it_is_off_and_light_without_the_variable():
    modules = modules_after("vllm", "from vllm.plugins import load_general_plugins; load_general_plugins()")
    assert "dsa_indexer_plugins" in modules and not modules & {"dsa_indexer", "cutlass", "wrapt"}


@pytest.mark.parametrize("compress_ratio", [1, 4])
@pytest.mark.parametrize(("requests", "count"), [(PREFILL, 1), (DECODE, 1), (MIXED, 2)])
def test_a_step_is_one_call_of_index_for_each_phase(requests, count, compress_ratio, either_way, calls, said):
    Step([(length * compress_ratio - 1, new - (new == 90)) for length, new in requests], 0, compress_ratio).check()
    assert (calls, said()) == ({"index": count}, [])


@pytest.mark.parametrize(
    ("drafts", "requests", "next_n"),
    [
        (1, [(1024, 2), (129, 2), (0, 2)], 2),  # the last pads a graph's batch
        (2, [(1024, 3), (130, 3), (3, 3)], 1),  # flattened
        (2, [(1024, 3), (130, 1), (700, 2)], 1),
    ],
)
def test_speculative_decoding(drafts, requests, next_n, either_way, calls):
    Step(requests, drafts).check()
    assert (calls, calls.keywords["next_n"]) == ({"index": 1}, next_n)


@pytest.mark.skipif(vllm.__version__ != "0.36.0", reason="another release may have changed the op")
@pytest.mark.parametrize(
    ("requests", "drafts"), [(PREFILL, 0), (DECODE, 0), (MIXED, 0), ([(1024, 2), (0, 2), *PREFILL], 1), (MIXED, 2)]
)
def test_a_usual_step_is_served_whole_with_the_same_slots(requests, drafts, monkeypatch):
    step = Step(requests, drafts)
    step.weights.normal_()  # so that the sums round
    with monkeypatch.context() as patched:
        patched.setattr(sparse_attn_indexer, "use_fused_mqa_topk", lambda **_: pytest.fail("the op ran"))
        whole = step.run()
    monkeypatch.setattr(vllm_step, "serve_step", lambda *args, **kwargs: None)
    step.buffer.fill_(-2)
    assert torch.equal(whole, step.run())


def test_a_request_without_tokens_makes_the_server_pad_its_queries(calls):
    step = Step([(1024, 2), (300, 2), (0, 2)], drafts=1)
    step.build([(1024, 2), (300, 2), (0, 0)])
    step.buffer = step.buffer[:, :K].contiguous()  # its unpacking takes no wider one
    assert step.metadata["layer"].decode.requires_padding
    step.check()
    assert calls == {"index": 1}


def test_a_prefill_in_the_servers_chunks(calls, monkeypatch):
    monkeypatch.setenv("VLLM_SPARSE_INDEXER_MAX_LOGITS_MB", "1")
    step = Step([(1024, 100), (1000, 100), (1024, 50)])
    step.check()
    assert calls["index"] == len(step.metadata["layer"].prefill.chunks) > 1


def test_a_call_that_index_refuses_is_scored_and_then_selected(calls, monkeypatch):
    too_wide_for_index(monkeypatch)
    Step(MIXED).check()
    assert calls == {"score": 2, "top_k": 2}


@pytest.mark.parametrize("is_index", [True, False])
@pytest.mark.parametrize("writes", [False, True])
def test_candidate_blocks_are_a_part_of_the_call(writes, is_index, calls, monkeypatch):
    too_wide_for_index(monkeypatch, not is_index)
    requests = [(1024, 1), (600, 1), (700, 3)]
    blocks = ints(torch.stack([torch.randperm(600 // 8)[:32] for _ in range(5)]))
    step = Step(requests, candidate_blocks=blocks, candidate_block_size=8, candidate_write=writes)
    ours, our_blocks = step.run(), blocks.clone()
    assert_same_slots(ours, step.stock())
    assert_same_slots(our_blocks, blocks)
    if not is_index:  # the server's own step then gets real scores
        assert calls == {"score": 2, "top_k": 2}
    else:  # as it does in a prefill so short that most keys are candidates
        assert calls == ({"index": 2} if writes else {"index": 1, "score": 1, "top_k": 1})


def test_the_context_parallel_merge_gets_real_scores(calls, monkeypatch):
    step, merged = Step(MIXED), []
    step.metadata["layer"].decode.global_seq_lens = step.seq_lens
    monkeypatch.setattr(parallel_state, "_DCP", SimpleNamespace(world_size=2, rank_in_group=0))

    def merge(scores, chosen, *_, **__):
        assert type(scores) is torch.Tensor
        merged.append(scores.gather(1, chosen.long().clamp(min=0)).where(chosen >= 0, 0).sort().values)

    monkeypatch.setattr(sparse_attn_indexer, "_merge_dcp_topk_global", merge)
    step.check()
    torch.testing.assert_close(merged[:2], merged[2:])
    assert calls == {"score": 2, "top_k": 2}


def test_other_gpus_keep_the_servers_scoring(calls, said, loaded, monkeypatch):
    pretend_arch(monkeypatch, "sm_100a")
    step = Step(MIXED)
    step.check()
    step.check()
    assert calls == {"top_k": 4}
    assert len(said()) == 2 and all("tuned for sm_90a, and this GPU is sm_100a" in line for line in said())


@pytest.mark.parametrize(
    ("step", "ours", "reason"),
    [
        ({"heads": 65}, {"top_k": 1}, "1 to 64 heads"),
        ({"page_size": 8}, {"top_k": 1}, "pages of 8 keys"),
        ({"k": 4097}, {"score": 1}, "k must be from 1 to 4096"),
        ({"topk_backend": "torch"}, {"score": 1}, "'torch' was asked for by name"),
    ],
)
def test_an_uncovered_call_stays_with_the_server(step, ours, reason, calls, said):
    Step(DECODE, **step).check()
    (line,) = said()
    assert calls == ours and reason in line


@pytest.mark.parametrize("target", PLUGIN._reports)
def test_a_model_whose_scoring_is_not_served_says_so_as_it_is_built(target, said):
    assert_reported(target, said)


def test_fp4_keys_stay_with_the_server(calls, said, monkeypatch):
    monkeypatch.setattr(deep_gemm, "_fp8_fp4_mqa_logits_impl", lambda *args, **kwargs: args)
    arguments = ((torch.zeros(1, HEADS, 64, dtype=torch.int8), ints([[0] * HEADS])), "kv", "weights", 0, 1, 1)
    assert sparse_attn_indexer.fp8_fp4_mqa_logits(*arguments) == arguments
    assert not calls and "FP4" in said()[0]


def test_keys_that_are_refused_late_are_scored_by_the_server(calls, said):
    step = Step(DECODE)
    shifted = step.cache.new_empty(step.cache.numel() + 4)[4:]  # no longer on 16 bytes
    step.cache = shifted.view(step.cache.shape).copy_(step.cache)
    step.check()
    (line,) = said()
    assert calls == {"top_k": 1} and "leaves fp8_fp4_paged_mqa_logits to the server" in line


@pytest.mark.parametrize("is_index", [True, False])
def test_overlapped_batches_keep_their_sms_for_communication(is_index, either_way, calls, monkeypatch):
    too_wide_for_index(monkeypatch, not is_index)
    monkeypatch.setattr(ubatch_utils, "current_platform", SimpleNamespace(is_cuda=lambda: True, is_rocm=lambda: False))
    monkeypatch.setattr(ubatch_utils, "num_compute_units", lambda device: 132)
    monkeypatch.setattr(ubatch_utils, "has_deep_gemm", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 0)
    step = Step(MIXED)
    with ubatch_utils.create_sm_control_context(ParallelConfig()):
        step.check()
    step.check()
    assert calls.sm_limits == [112, 112, 132, 132]


def test_slots_are_in_ascending_order_and_ties_go_to_the_first(either_way):
    step = Step(MIXED)
    step.weights.zero_()
    assert step.run()[[0, -1], :K].tolist() == [list(range(K))] * 2


def test_a_row_is_the_same_in_every_kind_of_step(calls, monkeypatch):
    step = Step([(900, 4)])
    step.weights.normal_()  # so that the sums round
    in_prefill = step.run()[-1]
    step.queries, step.weights = step.queries[-1:], step.weights[-1:]
    step.buffer.fill_(-2)
    step.build([(900, 1)])
    assert torch.equal(step.run()[0], in_prefill)
    too_wide_for_index(monkeypatch)
    assert torch.equal(step.run()[0], in_prefill)
    assert calls == {"index": 2, "score": 1, "top_k": 1}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("lengths", "next_n"), [([[900], [1], [0]], 2), ([900, 5, 0, 200, 129, 128], 1)])
def test_other_models_select_through_the_dispatcher(lengths, next_n, dtype, calls):
    scores = torch.randn(6, MAX_LENGTH).to(DEVICE, dtype)
    ours, theirs = ints(0).repeat(2, 6, K)
    indexer_topk.get_indexer_topk("auto")(scores, ints(lengths), next_n, ours, K, MAX_LENGTH)
    indexer_topk.get_indexer_topk("torch")(scores, ints(lengths), next_n, theirs, K, MAX_LENGTH)
    values = [scores.gather(1, each.long().clamp(min=0)).where(each >= 0, -9).sort().values for each in (ours, theirs)]
    assert torch.equal(*values) and calls == {"top_k": 1}


@pytest.mark.parametrize("name", PEERS)
def test_the_benchmarks_adapters(name):
    scores, lengths, out = torch.randn(3, MAX_LENGTH).to(DEVICE), ints([1024, 0, 300]), ints(0).repeat(3, K)
    (launch,) = PEERS[name](scores, lengths, K, out)
    with turned_off(PLUGIN):
        launch()
    assert_same_slots(out, top_k(scores, lengths, K).indices)


def test_under_torch_compile(either_way, calls):
    step = Step(MIXED)
    with step.context(), torch.no_grad():
        torch.compile(step.launch, backend="aot_eager", fullgraph=True)(step.queries)
    assert_same_slots(step.buffer[: len(step.queries)].clone(), step.stock())
    assert calls == {"index": 2}


def test_the_profiling_run_loads_the_models_binaries(loaded, monkeypatch):
    pretend_arch(monkeypatch, "sm_90a")
    Step(DECODE).profile()
    packed, paged = (ScoredKeys("float8_e4m3fn", DIM, HEADS, layout) for layout in ("packed", "paged"))
    assert loaded == set(binaries_for("sm_90a", [K], ["float32"], [packed, paged]))


@pytest.mark.parametrize(
    ("logits", "has_deep_select", "backend", "dtypes"),
    [
        ("bfloat16", True, "auto", ["bfloat16"]),
        ("bfloat16", False, "auto", ["bfloat16", "float32"]),  # a prefill then selects from a copy
        ("float32", True, "auto", ["float32"]),
        ("float32", True, "persistent", []),
    ],
)
def test_blackwell_loads_the_binaries_for_the_scores_in_use(
    logits, has_deep_select, backend, dtypes, loaded, monkeypatch
):
    pretend_arch(monkeypatch, "sm_100a")
    selector = indexer_topk.get_indexer_topk("auto")
    for name, value in {
        "_is_cuda": True,
        "_cooperative_capable": True,
        "_prefill_deep_select": has_deep_select,
    }.items():
        monkeypatch.setattr(selector, name, value)
    monkeypatch.setattr(indexer_topk, "get_deep_select_stride_requirement", lambda: (1024, 32))
    config = SimpleNamespace(
        attention_config=AttentionConfig(indexer_logits_dtype=logits),
        kernel_config=KernelConfig(sparse_indexer_topk_backend=backend),
    )
    monkeypatch.setattr("vllm.config.get_current_vllm_config_or_none", lambda: config)
    Step(DECODE, k=512).profile()
    assert loaded == set(binaries_for("sm_100a", [512], dtypes, []))


def test_an_untested_release_is_served_after_a_trial(untested, calls, said):
    random_state = torch.get_rng_state()
    sparse_attn_indexer.use_fused_mqa_topk(query_shape=(HEADS, DIM), topk=K, fp4_cache=False, full_context=True)
    assert calls == {"score": 2, "top_k": 6} and torch.equal(torch.get_rng_state(), random_state)
    calls.clear()
    Step(MIXED).check()
    assert (calls, said()) == ({"index": 2}, [])


@pytest.mark.parametrize(
    ("name", "check"),
    [
        ("top_k", "a prefill's selection"),
        ("fp8_mqa_logits", "a prefill's scores"),
        ("fp8_paged_mqa_logits", "a decode step's scores"),
    ],
)
def test_a_trial_that_disagrees_leaves_all_to_the_server(name, check, untested, calls, said, monkeypatch):
    spoil(monkeypatch, name)
    step = Step(MIXED)
    step.run()  # the first call has the trial, even if no profiling run came before it
    calls.clear()
    step.check()
    (line,) = said()
    assert not calls and line.startswith("dsa_indexer is off") and f"the trial failed on {check}" in line


def test_a_model_that_only_selects_gets_a_trial_too(untested, said, monkeypatch):
    spoil(monkeypatch, "top_k")
    out = ints(0).repeat(1, K)
    indexer_topk.get_indexer_topk("auto")(torch.arange(512.0, device=DEVICE)[None], ints([[512]]), 1, out, K, 512)
    assert sorted(out[0].tolist()) == list(range(512 - K, 512)) and "the trial failed" in said()[0]


def judged(step, phases=("prefill", "decode")):
    judge = Judge()
    with apply_patches(judge.patches):
        step.run()
    return {phase: tally for (_, phase), tally in judge.tallies.items() if phase in phases}


@pytest.mark.parametrize(("requests", "drafts"), [(MIXED, 0), ([(1024, 2), (300, 2), *PREFILL], 1)])
def test_the_engine_comparison_tells_ties_from_faults(requests, drafts, monkeypatch):
    step = Step(requests, drafts)
    assert [(each.rows, each.differing) for each in judged(step).values()] == [(104, 0), (4, 0)]
    assert not any(each.faults for each in judged(step, ["whole steps"]).values())

    select = servers.vllm.op.select
    monkeypatch.setattr(servers.vllm.op, "select", functools.partial(select, ties="last"))
    weights = step.weights.clone()
    step.weights.zero_()
    assert all(each.ties == each.differing > 0 for each in judged(step).values())

    step.weights.copy_(weights)
    monkeypatch.setattr(servers.vllm.op, "select", lambda scores, *args, **more: select(-scores[:], *args, **more))
    for each in judged(step).values():
        assert each.faults == each.differing > 0 and each.stock_worst_miss < 1e-6
    assert all(each.faults for each in judged(step, ["whole steps"]).values())


@pytest.mark.gpu
def test_nothing_is_loaded_after_the_profiling_run(unprepared, monkeypatch):
    monkeypatch.setattr(cache, "_loaded", {})
    Step(DECODE).profile()
    monkeypatch.setattr(cache, "_fetch", pytest.fail)
    Step(MIXED).check()


@pytest.mark.gpu
@pytest.mark.parametrize("wide", [False, True])
@pytest.mark.parametrize("drafts", [0, 1, 2])
def test_decode_graphs_that_share_a_pool(drafts, wide, either_way, monkeypatch):
    too_wide_for_index(monkeypatch, wide)
    steps, graphs, pool = (
        [Step([(9, drafts + 1)] * batch, drafts) for batch in (4, 2)],
        [],
        torch.cuda.graph_pool_handle(),
    )
    for step in steps:
        step.run()
        with step.context(), torch.inference_mode():
            graphs.append(capture(step.launch, pool=pool))
    for lengths in [1024, 300, 129, 3], [640, 1000, 4, 128]:
        for step, graph in zip(steps, graphs, strict=True):
            step.build([(length, drafts + 1) for length in lengths[: len(step.table)]])
            graph.replay()
            assert_same_slots(step.buffer[: len(step.queries)].clone(), step.stock())
