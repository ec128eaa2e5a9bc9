"""The small random models that vllm_engine.py can start."""

import itertools
from typing import Any

import torch
from torch import Tensor

from dsa_indexer.integrations.patching import Function

VOCABULARY = 8192

# What is not given here has transformers' default, which is the real model's size.
SMALL = {"dtype": "bfloat16", "vocab_size": VOCABULARY, "num_hidden_layers": 2}
DENSE = SMALL | {
    "first_k_dense_replace": 99,
    "num_nextn_predict_layers": 1,
    "max_position_embeddings": 2**20,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
}
V4 = SMALL | {
    "n_routed_experts": 8, "num_hash_layers": 0, "expert_dtype": "fp8", "topk_method": "noaux_tc",
    "rope_scaling": {
        "type": "yarn", "factor": 16, "original_max_position_embeddings": 65536, "beta_fast": 32, "beta_slow": 1,
    },
    "quantization_config": {
        "quant_method": "fp8", "fmt": "e4m3", "scale_fmt": "ue8m0", "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
    },
}  # fmt: skip
# A plain layer on halved keys, the one that picks blocks, and one that chooses among them. V4.1 has no defaults.
V41 = V4 | {
    "num_hidden_layers": 3,
    "compress_ratios": [2, 1, 1], "kv_source_layer_ids": [0, 1], "index_source_layer_ids": [0, 1, 2],
    "candidate_source_layer_id": 1, "candidate_topk_blocks": 2048, "candidate_block_size": 8, "index_topk": 512,
    "index_n_heads": 32, "index_head_dim": 128, "hidden_size": 5120, "num_attention_heads": 64, "head_dim": 512,
    "num_key_value_heads": 1, "qk_rope_head_dim": 64, "q_lora_rank": 1280, "o_lora_rank": 1024, "o_groups": 8,
    "sliding_window": 128, "hc_mult": 4, "hc_eps": 1e-6, "hc_sinkhorn_iters": 20, "rms_norm_eps": 1e-6,
    "num_experts_per_tok": 6, "n_shared_experts": 1, "moe_intermediate_size": 2048, "norm_topk_prob": True,
    "routed_scaling_factor": 1.5, "scoring_func": "sqrtsoftplus", "swiglu_limit": 10.0, "hidden_act": "silu",
    "max_position_embeddings": 2**20, "rope_theta": 1e4, "compress_rope_theta": 1.6e5, "engram_layer_ids": [],
}  # fmt: skip
FLASH = SMALL | {
    "mlp_layer_types": ["dense"] * 2, "max_position_embeddings": 2**20, "pad_token_id": 0, "bos_token_id": 1,
    "eos_token_id": 1,
}  # fmt: skip
MODELS: dict[str, dict[str, Any]] = {
    "glm": DENSE | {
        "model_type": "glm_moe_dsa", "architectures": ["GlmMoeDsaForCausalLM"], "indexer_rope_interleave": True,
    },
    "v32": DENSE | {"model_type": "deepseek_v32", "architectures": ["DeepseekV32ForCausalLM"]},
    "v4": V4 | {"model_type": "deepseek_v4", "architectures": ["DeepseekV4ForCausalLM"], "compress_ratios": [4, 128]},
    "v41": {
        "model_type": "deepseek_v41", "architectures": ["DeepseekV41ForCausalLM"], "text_config": V41,
        "quantization_config": V4["quantization_config"], "dtype": "bfloat16",
    },
    "glm-flash": FLASH | {
        "model_type": "glm5_next_text", "architectures": ["Glm5NextForCausalLM"], "index_kpool": 4, "mhc": True,
        "mla_use_nope": True, "indexer_rope_interleave": True, "num_nextn_predict_layers": 0,
        "layer_types": ["linear_attention", "indexed_attention"], "indexer_types": ["full"] * 2,
    },
    "hy4-flash": FLASH | {
        "model_type": "hy_v4_flash", "architectures": ["HYV4FlashForCausalLM"],
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
    },
    "qwen": SMALL | {
        "model_type": "qwen4_exp_text", "architectures": ["Qwen4ExpForCausalLM"], "num_experts": 16,
        "output_gate_type": "sigmoid", "layer_types": ["linear_attention", "indexed_attention"],
        "max_position_embeddings": 2**18, "indexer_n_heads": 4,
        "indexer_kv_heads": 1, "indexer_head_dim": 128, "indexer_budget": 2048, "indexer_compress_ratio": 4,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
    },
}  # fmt: skip


def with_trained_scale(original: Function) -> Function:
    """Make vLLM's random weights keep the activations' scale. Its own are so small that all scores are nearly zero."""
    seeds = itertools.count()

    @torch.no_grad()
    def initialize(tensor: Tensor, name: str = "") -> None:
        original(tensor, name=name)
        if tensor.is_meta or not tensor.is_floating_point():
            return
        is_fp8 = tensor.dtype == torch.float8_e4m3fn
        if is_fp8 or (name == "weight" and tensor.ndim > 1):
            generator = torch.Generator(tensor.device).manual_seed(next(seeds))
            values = torch.randn(tensor.shape, generator=generator, device=tensor.device, dtype=torch.bfloat16)
            tensor.copy_(values if is_fp8 else values.mul_(tensor.shape[-1] ** -0.5))
        elif "weight_scale" in name and tensor.dtype == torch.float32:  # one for each block of 128 inputs
            tensor.fill_((tensor.shape[-1] * 128) ** -0.5)
        elif name in ("weight", "bias"):  # of a norm
            tensor.fill_(1.0 if name == "weight" else 0.0)

    return initialize
