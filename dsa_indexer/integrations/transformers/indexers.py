"""Which of transformers' indexers can be served: those that sum ReLUs over heads, mask, and call `topk` once."""

from typing import Any

import transformers
from torch import nn

from dsa_indexer.integrations.fallback import say_once

OLDEST = (5, 17)
NEWEST = (5, 27)
VERSION = tuple(map(int, transformers.__version__.split(".")[:2]))

SUPPORTED = {
    "DeepseekV32Indexer": "deepseek_v32",
    "GlmMoeDsaIndexer": "glm_moe_dsa",
    "DeepseekV4Indexer": "deepseek_v4",
    "AXK2Indexer": "axk2",
    "Dots3NoteTextIndexer": "dots3_note",
    "Glm5NextTextIndexer": "glm5_next",
    "HYV4Indexer": "hy_v4",
    "HYV4VLIndexer": "hy_v4_vl",
    "MistralLarge4TextIndexer": "mistral_large4",
    "Qwen4TextQSAIndexer": "qwen4",
    "Qwen4MoeTextQSAIndexer": "qwen4_moe",
    "Qwen4ExpTextQSAIndexer": "qwen4_exp",
}
UNSUPPORTED = {
    "Kolibri1_1Indexer": "selects twice, among 4-bit keys and with forced tokens",
    "MiniMaxM3VLIndexer": "ranks blocks of keys for each head apart",
}
if VERSION < (5, 26):
    del SUPPORTED["Qwen4ExpTextQSAIndexer"]
    UNSUPPORTED["Qwen4ExpTextQSAIndexer"] = "selects for one token at a time before transformers 5.26"


def find_indexers(model: nn.Module) -> list[Any]:
    """Return the supported indexers in `model`, or raise an error that says how its own differ."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    indexers = [module for module in model.modules() if type(module).__name__ in SUPPORTED]
    if not indexers:
        names = {type(module).__name__ for module in model.modules()}
        others = sorted(name for name in names if name.endswith("Indexer"))
        raise ValueError(
            f"this {type(model).__name__} has no indexer of a supported model: {', '.join(SUPPORTED.values())}"
            + "".join(f". Its {name} {UNSUPPORTED.get(name, 'is unknown')}" for name in others)
        )
    if not OLDEST <= VERSION <= NEWEST:
        say_once(f"transformers {transformers.__version__} is untested: an indexer that has changed may raise an error")
    return indexers


def selection_size(indexer: Any) -> tuple[str, int]:
    """Return the setting that bounds the indexer's k, and that k. Some budget in tokens but select pooled keys."""
    if hasattr(indexer, "token_budget"):
        return "indexer_budget // indexer_compress_ratio", indexer.token_budget // indexer.compress_ratio
    if hasattr(indexer, "index_kpool"):
        return "index_topk // index_kpool", indexer.index_topk // indexer.index_kpool
    return "index_topk", indexer.index_topk
