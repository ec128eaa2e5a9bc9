"""Patched models against the same models unpatched, with random weights and a context well above `index_topk`."""

import copy
import functools

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import dsa_indexer
from dsa_indexer import capture
from dsa_indexer.integrations import transformers as integration
from dsa_indexer.integrations.transformers import patch, unpatch

K, CONTEXT = 8, 96
SMALL = {
    "vocab_size": 200,
    "hidden_size": 32,
    "moe_intermediate_size": 16,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "q_lora_rank": 16,
    "index_topk": K,
    "index_head_dim": 16,
    "index_n_heads": 32,  # with few heads, ReLU ties many scores at zero
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "eos_token_id": None,
}
LATENT_ATTENTION = {
    "intermediate_size": 32,
    "num_key_value_heads": 2,
    "kv_lora_rank": 16,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 8,
    "v_head_dim": 8,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
}
FAMILIES = {  # each with two indexers and at least one router
    "deepseek_v32": LATENT_ATTENTION | {"num_hidden_layers": 2},
    "glm_moe_dsa": LATENT_ATTENTION | {"indexer_types": ["full", "shared", "full"]},
    "deepseek_v4": {
        "head_dim": 16,
        "partial_rotary_factor": 0.5,
        "o_groups": 2,
        "o_lora_rank": 8,
        "sliding_window": 8,
        "layer_types": ["compressed_sparse_attention", "heavily_compressed_attention", "compressed_sparse_attention"],
        "mlp_layer_types": ["moe"] * 3,
    },
}
every_family = pytest.mark.parametrize("family", FAMILIES)
assert_close = functools.partial(torch.testing.assert_close, rtol=1e-4, atol=1e-4)


def build(family, device="cpu", **changes):
    config = AutoConfig.for_model(family, **SMALL | FAMILIES[family] | changes)
    return AutoModelForCausalLM.from_config(config, experts_implementation="eager").to(device).eval()


def prompts(device="cpu", length=CONTEXT):
    """No token repeats in a prompt, since equal keys could tie."""
    return (torch.rand(3, SMALL["vocab_size"] - 1).argsort()[:, :length] + 1).to(device)


@pytest.fixture
def selections(monkeypatch):
    """The scores and chosen columns of every call that reaches top_k."""
    seen = []

    def recording(scores, *args, **kwargs):
        result = dsa_indexer.top_k(scores, *args, **kwargs)
        seen.append((scores, result.indices))
        return result

    monkeypatch.setattr(integration, "top_k", recording)
    return seen


@every_family
def test_prefill_matches_and_only_the_indexers_are_patched(family, device, selections):
    model, tokens = build(family, device), prompts(device)
    expected = model(tokens).logits
    patch(model)
    assert_close(model(tokens).logits, expected)
    assert [indices.shape[1] for _, indices in selections] == [K, K]


@every_family
def test_the_logits_depend_on_the_selection(family, monkeypatch):
    model, tokens = build(family), prompts()
    expected = model(tokens).logits
    patch(model)
    monkeypatch.setattr(integration, "top_k", lambda scores, *args, **kw: dsa_indexer.top_k(-scores.abs(), *args, **kw))
    assert (model(tokens).logits - expected).abs().max() > 0.1


@every_family
@pytest.mark.parametrize(
    ("length", "padding"),
    [(CONTEXT, [0, 0, 0]), (CONTEXT, [0, 37, 93]), (2, [0, 0, 0])],
    ids=["full", "padded", "tiny"],
)
def test_cached_generation_matches(family, device, length, padding, selections):
    model = build(family, device)
    mask = (torch.arange(length) >= torch.tensor(padding)[:, None]).long().to(device)
    options = {"max_new_tokens": 10, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    generate = functools.partial(model.generate, prompts(device, length), attention_mask=mask, **options)
    expected = generate()
    patch(model)
    actual = generate()
    assert torch.equal(actual.sequences, expected.sequences)
    assert_close(actual.logits, expected.logits)
    assert len(selections) >= 16


@every_family
def test_tied_selections_have_the_scores_of_torch_topk(family, device, selections):
    model = build(family, device, index_n_heads=1)
    patch(model, deterministic=True)
    model(prompts(device))
    assert len(selections) == 2
    for scores, indices in selections:
        best = scores.topk(K + 1).values
        assert ((best[:, -1] == 0) & (best[:, -2] == 0)).any(), "no tie at the cutoff"
        assert torch.equal(scores.gather(1, indices.long()).sort(descending=True).values, best[:, :K])
        assert (indices.diff() > 0).all()


@every_family
def test_training_gradients_match(family):
    model, tokens = build(family).train(), prompts()

    def gradient():
        return torch.autograd.grad(model(tokens, labels=tokens).loss, model.get_input_embeddings().weight)

    expected = gradient()
    patch(model)
    assert_close(gradient(), expected)


@pytest.mark.parametrize(("mode", "fixed"), [(torch.no_grad, True), (torch.inference_mode, False)])
def test_the_order_is_fixed_by_default_except_for_inference(mode, fixed, tmp_path):
    model = build("deepseek_v32", num_hidden_layers=1)
    patch(model)
    with mode(), capture.Recorder(tmp_path):
        model(prompts())
    assert [capture.load(path)["deterministic"] for path in tmp_path.iterdir()] == [fixed]


def test_one_unpatch_undoes_any_number_of_patches(selections):
    model = build("deepseek_v32")
    patch(model)
    patch(model, deterministic=True)
    unpatch(model)
    model(prompts())
    assert not selections
    with pytest.raises(ValueError, match="DeepseekV32ForCausalLM is not patched"):
        unpatch(model)


def test_a_deep_copy_is_patched_and_runs_its_own_weights(selections):
    model, tokens = build("deepseek_v32"), prompts()
    expected = model(tokens).logits
    patch(model)
    twin = copy.deepcopy(model)
    for weight in model.parameters():
        weight.detach().zero_()
    assert_close(twin(tokens).logits, expected)
    assert len(selections) == 2


def test_a_patched_model_compiles_to_one_graph_with_the_op():
    model, tokens, graphs = build("deepseek_v32", num_hidden_layers=1), prompts(), []
    expected = model(tokens, use_cache=False).logits
    patch(model)
    compiled = torch.compile(model, fullgraph=True, backend=lambda graph, _: graphs.append(graph.code) or graph)
    assert_close(compiled(tokens, use_cache=False).logits, expected)
    assert "dsa_indexer.top_k" in graphs[0]


def test_a_failing_indexer_leaves_torch_topk_alone():
    model = build("deepseek_v32")
    patch(model)
    with pytest.raises(TypeError):
        model.model.layers[0].self_attn.indexer()
    assert torch.arange(5.0).topk(2).values.tolist() == [4, 3]


def test_an_indexer_that_selects_some_other_way_is_an_error():
    class DeepseekV32Indexer(torch.nn.Module):
        index_topk = K

        def forward(self, scores):
            return scores.argsort(descending=True)[:, :K]

    indexer = DeepseekV32Indexer()
    patch(indexer)
    with pytest.raises(RuntimeError, match=r"never called Tensor\.topk"):
        indexer(torch.randn(2, 20))


def test_unsupported_models_are_refused():
    with pytest.raises(ValueError, match="Linear has no indexer of a supported model: deepseek_v32, glm_moe_dsa"):
        patch(torch.nn.Linear(2, 2))
    with pytest.raises(ValueError, match="index_topk must be from 1 to 4096, got 5000"):
        patch(build("deepseek_v32", index_topk=5000))
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, got str"):
        patch("deepseek_v32")
