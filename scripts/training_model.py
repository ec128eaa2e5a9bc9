"""A transformers model around full-width deepseek_v32 indexers, and a way to measure one as the model calls it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import AutoConfig, AutoModel

# All else is tiny, so that the model's dense attention takes neither the time nor the memory.
AROUND = {"vocab_size": 64, "intermediate_size": 8, "num_attention_heads": 1, "num_key_value_heads": 1}
TOY = {"hidden_size": 32, "q_lora_rank": 16, "index_n_heads": 2, "index_topk": 8}


def build(device: str, **sizes: int) -> Any:
    """Return a model of two layers, in bf16 and under SDPA. By default an indexer has 64 heads of 128."""
    config = AutoConfig.for_model("deepseek_v32", num_hidden_layers=2, **AROUND, **sizes)
    with torch.device(device):
        return AutoModel.from_config(config, dtype=torch.bfloat16, attn_implementation="sdpa").eval()


@contextmanager
def around_indexer(model: Any, before: Callable[[], None], after: Callable[[], None]) -> Iterator[None]:
    """Call two functions around the second layer's indexer, whose shapes have been seen before as in most layers."""
    indexer = model.layers[1].self_attn.indexer
    with indexer.register_forward_pre_hook(lambda *_: before()), indexer.register_forward_hook(lambda *_: after()):
        yield


def start(model: Any, batch: int, tokens: int, pieces: int = 1) -> Callable[[], None]:
    """Run a prefill in so many pieces, and return a function that runs the next decode step."""
    prompts = torch.randint(AROUND["vocab_size"], (batch, tokens), device=model.device)
    first, *others = prompts.chunk(pieces, dim=1)
    output = model(first, use_cache=True)
    name = "cache" if hasattr(output, "cache") else "past_key_values"
    cache = {name: getattr(output, name)}
    for piece in others:
        model(piece, use_cache=True, **cache)
    return lambda: model(prompts[:, -1:], use_cache=True, **cache)


def print_row(*cells: object) -> None:
    """Print a row of a Markdown table."""
    print("|", " | ".join(map(str, cells)), "|", flush=True)
