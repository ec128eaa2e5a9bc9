"""The plugin for vLLM. `op` serves the op that most models share, and each other module one model's own calls."""

from dsa_indexer.integrations.servers.vllm import hy4, op, qwen, v41
from dsa_indexer.integrations.servers.vllm.plugin import PLUGIN

__all__ = ["PLUGIN", "hy4", "op", "qwen", "v41"]
