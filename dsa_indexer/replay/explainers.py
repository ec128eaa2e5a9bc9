"""Who explains the input of each operator."""

from collections.abc import Callable
from typing import NamedTuple

from dsa_indexer.ops.calls import TopKCall
from dsa_indexer.ops.operator import AnyCall
from dsa_indexer.replay.index import explain as index
from dsa_indexer.replay.score import explain as score
from dsa_indexer.replay.top_k import explain as top_k
from dsa_indexer.replay.verdict import Finding


class Explainer(NamedTuple):
    """They all take CPU tensors."""

    summarize: Callable[[AnyCall], str]
    explain: Callable[[AnyCall], list[Finding]]
    # For a plot: a call of `top_k` that holds the given row, and the number of its first. None if nothing is chosen.
    selection_from: Callable[[AnyCall, int], tuple[TopKCall, int]] | None


EXPLAINERS = {
    "top_k": Explainer(top_k.summarize, top_k.explain, lambda call, row: (call, 0)),
    "score": Explainer(score.summarize, score.explain, None),
    "index": Explainer(index.summarize, index.explain, index.selection_from),
}
