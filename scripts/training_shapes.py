"""The peak memory and the operations of a full-width deepseek_v32 indexer in transformers, stock and patched.

It runs the model on fake tensors, which have shapes and no contents, so it needs no GPU and no memory.
"""

from typing import Any, NamedTuple

import torch
import transformers
from torch._subclasses import FakeTensorMode
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from training_model import around_indexer, build, print_row, start

from dsa_indexer.integrations.transformers import patch

STEPS = [("prefill", 1, 8192), ("prefill", 1, 32768), ("prefill", 1, 131072), ("decode", 1, 8192), ("decode", 16, 8192)]


class Usage(NamedTuple):
    peak_bytes: int  # of all that is alive during the indexer's call, its inputs and the weights included
    operations: int  # that write a tensor, and so launch at least one kernel


class UsageCounter(TorchDispatchMode):
    """Adds up live tensors and counts operations. It misses an operation's own scratch, such as `top_k`'s 32 MiB."""

    def __init__(self) -> None:
        super().__init__()
        self.sizes: dict[StorageWeakRef, int] = {}
        self.running = Usage(0, 0)
        self.last = Usage(0, 0)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        alive = {storage: size for storage, size in self.sizes.items() if not storage.expired()}
        storages = [each.untyped_storage() for each in tree_leaves(result) if isinstance(each, torch.Tensor)]
        self.sizes = alive | {StorageWeakRef(storage): storage.nbytes() for storage in storages}
        writes = "empty" not in func.name() and (len(self.sizes) > len(alive) or func._schema.is_mutable)
        peak_bytes = max(self.running.peak_bytes, sum(self.sizes.values()))
        self.running = Usage(peak_bytes, self.running.operations + writes)
        return result

    def begin(self) -> None:
        self.running = Usage(0, 0)

    def end(self) -> None:
        self.last = self.running


def usage(step: str, batch: int, tokens: int, is_patched: bool) -> Usage:
    """Return what one indexer uses in a "prefill" of so many tokens, or in the "decode" step after it."""
    with FakeTensorMode(), UsageCounter() as counter, torch.no_grad():
        model = build("cpu")
        if is_patched:
            patch(model)
        with around_indexer(model, counter.begin, counter.end):
            decode = start(model, batch, tokens)
            if step == "decode":
                decode()
    return counter.last


def main() -> None:
    print(f"transformers {transformers.__version__}\n")
    print_row("Step", "Stock, GiB", "Patched, GiB", "Stock, operations", "Patched, operations")
    print_row("---", *["--:"] * 4)
    for step, batch, tokens in STEPS:
        both = [usage(step, batch, tokens, is_patched) for is_patched in (False, True)]
        sizes = [f"{each.peak_bytes / 2**30:.1f}" for each in both]
        print_row(f"{step}, {batch} x {tokens // 1024}K", *sizes, *(each.operations for each in both))


if __name__ == "__main__":
    main()
