"""What all of vLLM's adapters share."""

from dsa_indexer.integrations.servers.plugin import Plugin, module

PLUGIN = Plugin("vllm", "0.36.0")

OP = "vllm.model_executor.layers.sparse_attn_indexer"
MODELS = "vllm.models"

PLUGIN.reports(f"{MODELS}.minimax_m3.common.indexer:MiniMaxM3Indexer", "it has another formula")
PLUGIN.reports("vllm.model_executor.layers.sparse_mqa_indexer:SparseMQAIndexer", "it has kernels for Blackwell")


def allowed_sms() -> int:
    """Return how many SMs DeepGEMM may use just now."""
    return module("vllm.utils.deep_gemm").get_num_sms()
