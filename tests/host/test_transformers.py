"""Patched models against the same models unpatched. tests/stacks has every family, in the oldest and newest release."""

import copy
import functools
import re
import warnings

import mutants
import pytest
import torch
from small_models import CONTEXT, K, assert_close, both_ways, build, left_padding, prompts, record_calls

import dsa_indexer
from dsa_indexer import capture
from dsa_indexer.integrations.fallback import say_once
from dsa_indexer.integrations.transformers import deferred, indexers, patch, selecting, unpatch, watching

every_family = pytest.mark.parametrize("family", ["deepseek_v32", "glm_moe_dsa", "deepseek_v4"])
both_forms = pytest.mark.parametrize("family", ["deepseek_v32", "deepseek_v4"])
both_paths = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["scored", "only selected"])


@pytest.fixture
def calls(monkeypatch):
    return record_calls(monkeypatch)


@pytest.fixture(autouse=True)
def _nothing_said_yet():
    say_once.cache_clear()


def generation(model, tokens, **options):
    wanted = {"max_new_tokens": 6, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    # The padding token has an embedding of zeros, so all its scores would tie.
    return lambda: model.generate(tokens, suppress_tokens=[0], **wanted, **options).logits


@every_family
@both_paths
def test_prefill_matches_and_only_the_indexers_are_patched(family, dtype, device, calls):
    model, tokens = build(family, device, dtype), prompts(device)
    assert_close(*both_ways(model, lambda: model(tokens).logits))
    assert [result.indices.shape[1] for _, result in calls["top_k"]] == [K, K]
    assert len(calls["score"]) == (2 if dtype is torch.bfloat16 else 0)


@every_family
def test_the_logits_depend_on_the_scores(family, monkeypatch):
    model, tokens = build(family), prompts()
    monkeypatch.setattr(selecting, "score", lambda queries, **others: dsa_indexer.score(-queries, **others))
    monkeypatch.setattr(selecting, "index", lambda queries, **others: dsa_indexer.index(-queries, **others))
    actual, expected = both_ways(model, lambda: model(tokens).logits)
    assert (actual - expected).abs().max() > 0.1


@both_forms
@both_paths
@pytest.mark.parametrize(
    ("length", "padding"), [(CONTEXT, [0]), (CONTEXT, [0, 37, 93]), (2, [0, 0])], ids=["one", "padded", "tiny"]
)
def test_cached_generation_matches(family, dtype, device, length, padding, calls):
    model, tokens = build(family, device, dtype), prompts(device, length, len(padding))
    assert_close(*both_ways(model, generation(model, tokens, attention_mask=left_padding(padding, length, device))))
    assert len(calls["top_k"]) >= 8


@pytest.mark.parametrize("options", [{"cache_implementation": "static"}, {"num_beams": 2}], ids=["static", "beams"])
def test_other_caches_match(options):
    model, mask = build("deepseek_v32"), left_padding([0, 37, 5])
    assert_close(*both_ways(model, generation(model, prompts(), attention_mask=mask, **options)))


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("chunk_scores", [2**26, 2 * CONTEXT**2, 40 * CONTEXT], ids=["whole", "sequences", "rows"])
def test_a_mask_with_holes_matches_in_chunks_of_any_size(attention, chunk_scores, device, calls, monkeypatch):
    monkeypatch.setattr(selecting, "CHUNK_SCORES", chunk_scores)
    monkeypatch.setattr(selecting, "SKIPPING_ROWS", 1)
    model, tokens = build("deepseek_v32", device, attention=attention, num_hidden_layers=1), prompts(device)
    mask = torch.rand(tokens.shape, device=device) < 0.7
    assert_close(*both_ways(model, lambda: model(tokens, attention_mask=mask).logits[mask]))
    if indexers.VERSION >= (5, 26):  # the indexers have windows, and no mask
        assert len(calls["index"]) == len(calls["score"]) == 1
    else:
        assert max(scores.numel() for _, scores in calls["score"]) <= chunk_scores


@pytest.mark.skipif(indexers.VERSION >= (5, 26), reason="from 5.26 on, the indexers take no dense mask")
@pytest.mark.parametrize("kind", ["bool", "bias"])
def test_any_dense_mask_matches(kind, monkeypatch):
    monkeypatch.setattr(selecting, "SKIPPING_ROWS", 1)
    model, tokens = build("deepseek_v32"), prompts()
    bias = torch.randn(3, 1, CONTEXT, CONTEXT, dtype=torch.bfloat16)
    assert_close(*both_ways(model, lambda: model(tokens, attention_mask=bias if kind == "bias" else bias > 0).logits))


@every_family
def test_tied_selections_have_the_scores_of_torch_topk(family, device, calls, monkeypatch):
    def index(k, deterministic, drop_masked, **scoring):
        result = dsa_indexer.index(**scoring, k=k, deterministic=deterministic, drop_masked=drop_masked)
        calls["top_k"].append((dsa_indexer.score(**scoring), result))
        return result

    monkeypatch.setattr(selecting, "index", index)
    model = build(family, device, index_n_heads=1)
    patch(model, deterministic=True)
    model(prompts(device))
    assert len(calls["top_k"]) == 2
    for scores, result in calls["top_k"]:
        is_full = result.indices[:, -1] >= 0
        scores, indices = scores[is_full], result.indices[is_full]
        best = scores.topk(K + 1).values
        assert ((best[:, -1] == 0) & (best[:, -2] == 0)).any(), "no tie at the cutoff"
        assert torch.equal(scores.gather(1, indices.long()).sort(descending=True).values, best[:, :K])
        assert (indices.diff() > 0).all()


@both_forms
@both_paths
@pytest.mark.parametrize("reentrant", [None, False, True], ids=["plain", "checkpointed", "reentrant"])
def test_training_gradients_match(family, dtype, reentrant):
    model, tokens = build(family, dtype=dtype).train(), prompts(batch=2)
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})

    def gradient():
        model.zero_grad()
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        return model.get_input_embeddings().weight.grad

    assert_close(*both_ways(model, gradient))


def test_under_autocast_an_fp32_model_is_scored_in_16_bits(calls):
    model = build("deepseek_v32", dtype=torch.float32)
    patch(model)
    with torch.autocast("cpu", torch.float16):
        model(prompts())
    assert [queries.dtype for queries, _ in calls["score"]] == [torch.float16] * 2


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"dtype": torch.float32}, "not torch.float32 queries"),
        ({"index_head_dim": 48}, "not 32 of 48"),
        ({"index_n_heads": 65}, "not 65 of 64"),
    ],
)
def test_a_model_that_score_does_not_take_says_so_once(changes, reason, calls, caplog):
    model, tokens = build("deepseek_v32", **changes), prompts()
    assert_close(*both_ways(model, lambda: model(tokens).logits))
    assert (len(calls["score"]), len(calls["top_k"])) == (0, 2)
    assert [reason in message for message in caplog.messages] == [True]


@pytest.mark.parametrize("reader", ["hook", "wrapper"])
def test_whatever_reads_a_scorers_output_gets_real_scores(reader, calls, caplog):
    """Tensor parallelism is such a wrapper."""
    model, tokens = build("deepseek_v4"), prompts()
    scorer = indexers.find_indexers(model)[0].scorer
    if reader == "hook":
        scorer.register_forward_hook(lambda module, args, scores: scores.neg())
    else:
        scorer.forward = lambda *args, forward=scorer.forward: forward(*args).neg()
    assert_close(*both_ways(model, lambda: model(tokens).logits))
    assert (len(calls["score"]), len(calls["top_k"])) == (1, 2)
    assert "reads its scorer's output" in caplog.text


@both_forms
def test_a_decode_step_is_watched_only_from_its_scoring_on_and_copies_no_input(family, monkeypatch):
    model = build(family)
    seen = []
    handle = watching.Watch.__torch_function__
    monkeypatch.setattr(watching.Watch, "__torch_function__", lambda *args: seen.append(args[1]) or handle(*args))
    monkeypatch.setattr(deferred.SavedTensor, "__setattr__", _set_once)
    patch(model)
    generation(model, prompts())()
    assert seen[:2] == [torch.Tensor.float, torch.Tensor.transpose]
    assert seen.count(torch.Tensor.transpose) == 2 * 6


def _set_once(instance, name, value):
    assert name not in vars(instance)
    vars(instance)[name] = value


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("deterministic", "least_keys", "steps"), [(False, 2**18, 1), (None, 2**18, 6), (False, 64, 6)]
)
def test_a_small_decode_step_is_left_to_the_model_if_ties_are_free(
    deterministic, least_keys, steps, calls, monkeypatch
):
    monkeypatch.setattr(watching, "LEAST_DECODE_KEYS", least_keys)
    model = build("deepseek_v32", "cuda")
    run = generation(model, prompts("cuda"))
    expected = run()
    patch(model, deterministic=deterministic)
    assert_close(run(), expected)
    assert len(calls["top_k"]) == 2 * steps


@pytest.mark.gpu
@both_forms
@both_paths
def test_no_indexer_waits_for_the_gpu_more_than_it_did(family, dtype, calls):
    model, tokens = build(family, "cuda", dtype), prompts("cuda")
    for indexer in indexers.find_indexers(model):
        indexer.register_forward_pre_hook(lambda *_: torch.cuda.set_sync_debug_mode("warn"))
        indexer.register_forward_hook(lambda *_: torch.cuda.set_sync_debug_mode("default"), always_call=True)

    def count_waits():
        with warnings.catch_warnings(record=True, action="always") as caught:
            generation(model, tokens)()
        return sum("called a synchronizing" in str(each.message) for each in caught)

    patched, stock = both_ways(model, count_waits)
    assert patched <= stock


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(("deterministic", "is_fixed"), [(None, True), (True, True), (False, False)])
def test_the_order_is_fixed_in_every_mode_unless_it_is_freed(mode, deterministic, is_fixed, tmp_path):
    model = build("deepseek_v32", dtype=torch.float32, num_hidden_layers=1)
    patch(model, deterministic=deterministic)
    with mode(), capture.Recorder(tmp_path):
        model(prompts())
    assert [capture.load(path)["deterministic"] for path in tmp_path.iterdir()] == [is_fixed]


@both_forms
def test_one_unpatch_undoes_any_number_of_patches(family, calls):
    model = build(family)
    patch(model)
    patch(model, deterministic=True)
    unpatch(model)
    model(prompts())
    assert not calls["top_k"] and not any(module._forward_pre_hooks for module in model.modules())
    with pytest.raises(ValueError, match="ForCausalLM is not patched"):
        unpatch(model)


@both_forms
def test_a_deep_copy_is_patched_and_runs_its_own_weights(family, calls):
    model, tokens = build(family), prompts()
    expected = model(tokens).logits
    patch(model)
    twin = copy.deepcopy(model)
    unpatch(model)
    for weight in model.parameters():
        weight.detach().zero_()
    assert_close(twin(tokens).logits, expected)
    assert len(calls["score"]) == 2


@both_forms
@both_paths
def test_a_patched_model_compiles_to_one_graph_with_the_ops(family, dtype):
    one_layer = {"layer_types": ["compressed_sparse_attention"], "mlp_layer_types": ["moe"]} if "4" in family else {}
    model, tokens, graphs = build(family, dtype=dtype, num_hidden_layers=1, **one_layer), prompts(), []
    attention = model.model.layers[0].self_attn
    expected = model(tokens, use_cache=False).logits
    patch(model)
    torch.compiler.reset()
    attention.compile(fullgraph=True, backend=lambda graph, _: graphs.append(graph.code) or graph)
    assert_close(model(tokens, use_cache=False).logits, expected)
    scoring = ["index"] if indexers.VERSION >= (5, 26) else ["score", "top_k"]
    assert re.findall(r"ops\.dsa_indexer\.(\w+)", graphs[0]) == (scoring if dtype is torch.bfloat16 else ["top_k"])


def test_a_failing_indexer_leaves_torch_topk_alone():
    model = build("deepseek_v32")
    patch(model)
    with pytest.raises(TypeError):
        model.model.layers[0].self_attn.indexer()
    assert torch.arange(5.0).topk(2).values.tolist() == [4, 3]


@both_forms
@both_paths
def test_a_sample_of_an_indexers_mutants_is_refused_or_selects_as_unpatched(family, dtype):
    """tests/stacks takes other samples, of more families."""
    verdicts = mutants.judge_mutants(family, dtype, stride=13)
    assert {"refused", "followed", "unchanged"} <= set(verdicts)


def multiply(q, k):
    return torch.matmul(q.float(), k.transpose(-1, -2).float().unsqueeze(1))


def known_scores(q, k, w):
    return torch.matmul(w.unsqueeze(-2), multiply(q, k).relu()).squeeze(-2)


def forward_ending_in(select):
    """Return a `forward` that ends in `select(q, k, w)`. Its indices may point at future tokens, which stay masked."""

    def forward(self, hidden_states, q_resid, *args, **kwargs):
        q = self.wq_b(q_resid).unflatten(2, (self.n_heads, self.head_dim))
        return select(q, self.wk(hidden_states), self.weights_proj(hidden_states).float()).to(torch.int32)

    return forward


def gated_after_widening(q, k, w):
    widened = q.float()
    transposed = k.transpose(-1, -2).float().unsqueeze(1)
    products = torch.matmul(widened * mutants.ramp(q.shape[-1]), transposed)
    return torch.matmul(w.unsqueeze(-2), products.relu()).squeeze(-2).topk(K).indices


def gated_in_place(q, k, w):
    widened = q.float()
    transposed = k.transpose(-1, -2).float().unsqueeze(1)
    widened *= mutants.ramp(q.shape[-1])
    return torch.matmul(w.unsqueeze(-2), torch.matmul(widened, transposed).relu()).squeeze(-2).topk(K).indices


def with_inputs_overwritten(q, k, w):
    chosen = known_scores(q, k, w).topk(K)
    q.neg_()
    k[:, ::2] = 0
    torch.neg(w, out=w)
    return chosen.indices


def sorted_for_itself(q, k, w):
    return torch.einsum("bshd,bkd->bsk", q, k).argsort()[..., :K]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("owner", ["class", "subclass", "instance"])
@pytest.mark.parametrize(
    ("select", "operators", "notice"),
    [
        (gated_after_widening, ["top_k"], "does not multiply its queries and keys as they are"),
        (gated_in_place, ["top_k"], "does not multiply its queries and keys as they are"),
        (with_inputs_overwritten, ["score", "top_k", "index"], None),
        (sorted_for_itself, [], "keeps its own scoring and selection"),
    ],
)
def test_a_changed_forward_gives_its_own_answer(select, operators, notice, owner, mode, calls, caplog, monkeypatch):
    model, tokens = build("deepseek_v32", num_hidden_layers=1), prompts()
    (indexer,) = indexers.find_indexers(model)
    kind = type(indexer)
    forward = forward_ending_in(select)
    if owner == "class":
        patch(model)  # a class may also change after its instances were patched
        monkeypatch.setattr(kind, "forward", forward)
    elif owner == "subclass":
        indexer.__class__ = type(kind.__name__, (kind,), {"forward": forward})
    else:
        indexer.forward = functools.partial(forward, indexer)

    patch(model)
    with mode():
        actual = model(tokens, use_cache=False).logits
        unpatch(model)
        assert_close(actual, model(tokens, use_cache=False).logits)
    assert [name for name, made in calls.items() if made] == operators
    assert [notice in message for message in caplog.messages] == ([True] if notice else [])


def thresholded(q, k, w):
    values, indices = known_scores(q, k, w).topk(K)
    return indices.masked_fill(values < 3.0, 0)


def scaled_under_another_name(q, k, w):
    scores = alias = known_scores(q, k, w)
    alias *= -1.0
    return scores.topk(K).indices


@pytest.mark.parametrize(
    ("select", "error"),
    [
        (thresholded, "applies __lt__ to its topk's values"),
        (scaled_under_another_name, "applies __imul__ to its scores"),
        (lambda q, k, w: known_scores(q, k, w).topk(2 * K).indices[..., :K], "takes a part of its selection"),
        (lambda q, k, w: known_scores(q, k, w).topk(K).indices + torch.arange(K), "treats the slots .* differently"),
        (lambda q, k, w: known_scores(q, k, w).topk(K).values, r"uses \.values of its topk's result"),
        (lambda q, k, w: known_scores(q, k, w).topk(K, largest=False), "largest=False"),
        (lambda q, k, w: known_scores(q, k, w).sort(), r"uses \.sort of its scores"),
        (lambda q, k, w: known_scores(q, k, w).masked_fill(w[..., :1] > 0, 0.5), "something else than the lowest"),
        (lambda q, k, w: known_scores(q, k, w) + w[..., :1] + w[..., :1], "passes its masked scores to|__add__"),
        (lambda q, k, w: multiply(q, k).sum(2), r"uses \.sum of its products"),
        (lambda q, k, w: multiply(q, k) * -1.0, "something else than a positive number"),
        (lambda q, k, w: multiply(q, k).relu() * w[:, :1, :, None], r"tensor of shape \[3, 1, 32, 1\]"),
        (lambda q, k, w: torch.tanh(multiply(q, k)), "passes its products to tanh"),
        (lambda q, k, w: torch.nn.functional.relu(multiply(q, k), inplace=True), "takes the ReLU in place"),
    ],
)
def test_a_step_that_cannot_be_followed_is_named_in_an_error(select, error, monkeypatch):
    model = build("deepseek_v32", num_hidden_layers=1)
    (indexer,) = indexers.find_indexers(model)
    monkeypatch.setattr(type(indexer), "forward", forward_ending_in(select))
    patch(model)
    with pytest.raises(RuntimeError, match=f"({error}).*{mutants.REFUSED}"):
        model(prompts(), use_cache=False)


def test_arithmetic_on_the_indices_has_their_64_bits(monkeypatch):
    model, tokens = build("deepseek_v32", num_hidden_layers=1), prompts()
    (indexer,) = indexers.find_indexers(model)

    def select(q, k, w):
        return (known_scores(q, k, w).topk(K).indices * 2**30 >= 2**35) * 5

    monkeypatch.setattr(type(indexer), "forward", forward_ending_in(select))
    assert_close(*both_ways(model, lambda: model(tokens, use_cache=False).logits))


def test_an_untested_release_is_patched_with_a_warning(monkeypatch, caplog):
    monkeypatch.setattr(indexers, "VERSION", (6, 0))
    patch(build("deepseek_v32"))
    assert "is untested" in caplog.text


def test_unsupported_models_are_refused():
    with pytest.raises(ValueError, match="Linear has no indexer of a supported model: deepseek_v32, glm_moe_dsa"):
        patch(torch.nn.Linear(2, 2))
    with pytest.raises(ValueError, match="index_topk must be from 1 to 4096, got 5000"):
        patch(build("deepseek_v32", index_topk=5000))
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, got str"):
        patch("deepseek_v32")
