"""The plugin for SGLang. `selection` serves the top-k kernels that many models share, and each other module one model.

No kernel of ours needs a plan or a schedule, or writes to the scores.
"""

from dsa_indexer.integrations.servers.sglang import dsa, hy4, pooled, qwen, selection, v41
from dsa_indexer.integrations.servers.sglang.plugin import PLUGIN

__all__ = ["PLUGIN", "dsa", "hy4", "pooled", "qwen", "selection", "v41"]
