"""transformers' sparse-attention models at toy sizes, with random weights and a context well above their budget."""

import functools

import torch
from transformers import CONFIG_MAPPING, AutoModel, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from dsa_indexer.integrations.transformers import patch, selecting, unpatch
from dsa_indexer.integrations.transformers.indexers import VERSION

K = 8
CONTEXT = 96
VOCABULARY = 200
SMALL = {  # a family takes those that its config has
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 32,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
    "shared_experts_intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "n_routed_experts": 4,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "q_lora_rank": 16,
    "kv_lora_rank": 16,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 8,
    "v_head_dim": 8,
    "index_topk": K,
    "index_head_dim": 64,
    "index_n_heads": 32,  # with few heads, ReLU ties many scores at zero
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
INDEXED = {"layer_types": ["indexed_attention" if VERSION >= (5, 18) else "deepseek_sparse_attention"] * 2}
QWEN = {
    "layer_types": ["indexed_attention" if VERSION >= (5, 18) else "qwen_sparse_attention"] * 2,
    "head_dim": 64,
    "hc_lowrank": 8,
    "indexer_n_heads": 32,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 64,
    "indexer_budget": 4 * K,
    "indexer_compress_ratio": 4,
}
FAMILIES = {  # each with two indexers
    "deepseek_v32": {},
    "glm_moe_dsa": {"num_hidden_layers": 3, "indexer_types": ["full", "shared", "full"]},
    "deepseek_v4": {
        "num_hidden_layers": 3,
        "num_key_value_heads": 1,
        "head_dim": 16,
        "partial_rotary_factor": 0.5,
        "o_groups": 2,
        "o_lora_rank": 8,
        "sliding_window": 8,
        "layer_types": ["compressed_sparse_attention", "heavily_compressed_attention", "compressed_sparse_attention"],
        "mlp_layer_types": ["moe"] * 3,
    },
    "axk2": {},
    "dots3_note": INDEXED,
    "glm5_next": {"qk_rope_head_dim": 0, "index_kpool": 4, "index_topk": 4 * K, **INDEXED},
    "hy_v4": {"indexer_types": ["full"] * 2},
    "hy_v4_vl": {"indexer_types": ["full"] * 2, "qk_rope_head_dim": 64, "index_head_dim": 128},
    "mistral_large4": {"indexer_types": ["full"] * 2, **INDEXED},
    "qwen4": QWEN,
    "qwen4_moe": QWEN,
    "qwen4_exp": QWEN,
}
assert_close = functools.partial(torch.testing.assert_close, rtol=1e-4, atol=1e-4)


def configure(family, **changes):
    kind = CONFIG_MAPPING[f"{family}_text" if f"{family}_text" in CONFIG_MAPPING else family]
    own = {name: value for name, value in SMALL.items() if name in kind.__dataclass_fields__}
    return kind(**(own | FAMILIES.get(family, {}) | changes))


def build(family, device="cpu", dtype=torch.bfloat16, attention=None, **changes):
    """Return the language model, without a head if the family has none for text alone."""
    config = configure(family, **changes)
    auto = AutoModelForCausalLM if config.model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES else AutoModel
    model = auto.from_config(config, experts_implementation="eager", attn_implementation=attention, dtype=dtype)
    return model.to(device, dtype).eval()


def prompts(device="cpu", length=CONTEXT, batch=3):
    """Return random prompts. No token repeats in one, since equal keys could tie."""
    return (torch.rand(batch, VOCABULARY - 1).argsort()[:, :length] + 1).to(device)


def left_padding(padding, length=CONTEXT, device="cpu"):
    return (torch.arange(length) >= torch.tensor(padding)[:, None]).long().to(device)


def both_ways(model, run):
    """Return what `run` gives while the model is patched, and what it gave before."""
    expected = run()
    patch(model)
    actual = run()
    unpatch(model)
    return actual, expected


def record_calls(monkeypatch):
    """Record the first argument and the result of each call that the patch makes. `index` counts as all three."""
    seen = {"score": [], "top_k": [], "index": []}

    def recording(names, operator, *args, **kwargs):
        result = operator(*args, **kwargs)
        for name in names:
            seen[name].append((args[0] if args else kwargs["queries"], result))
        return result

    for name in seen:
        names = list(seen) if name == "index" else [name]
        monkeypatch.setattr(selecting, name, functools.partial(recording, names, getattr(selecting, name)))
    return seen
