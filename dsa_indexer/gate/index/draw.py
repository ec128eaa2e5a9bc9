"""Seeded raw material for the cases: that of `score`, with `top_k`'s scores and output options."""

from collections.abc import Sequence
from typing import Any

import torch

from dsa_indexer.gate.score import draw as score
from dsa_indexer.gate.top_k import draw as top_k
from dsa_indexer.gate.top_k.styles import Style, tour, with_outputs
from dsa_indexer.kernels.index.config import IndexConfig
from dsa_indexer.kernels.score.config import ScoreConfig
from dsa_indexer.kernels.top_k.config import TopKConfig
from dsa_indexer.ops.calls import IndexCall, ScoreCall, selection_of, shape_of
from dsa_indexer.ops.top_k.launch import shrunken_top_k


class Draw(score.Draw):
    """`configs` are those of all the kernels. If `small`, rows are sized for top_k's shrunken variants."""

    def __init__(self, configs: Sequence[Any], heads: int, device: str, seed: str, small: bool = False) -> None:
        super().__init__([each for each in configs if isinstance(each, ScoreConfig)], heads, device, seed, small)
        self.selectors = [each for each in configs if isinstance(each, TopKConfig)]
        self.fused = [each for each in configs if isinstance(each, IndexConfig)]
        self.scores = top_k.Draw(list(map(shrunken_top_k, self.selectors)) if small else self.selectors, "cpu", seed)

    def selecting(self, scoring: ScoreCall, k: int, style: Style | None = None) -> IndexCall:
        """With the order, ties, offsets and page table of `style`, or of one by chance."""
        call = IndexCall(**scoring._asdict(), k=k)
        shape_alone = selection_of(call, torch.empty(shape_of(scoring), device="meta"))
        styled = with_outputs(self.scores, shape_alone, style or self.random.choice(tour(self.scores))[0])._asdict()
        del styled["scores"]
        return call._replace(**styled)
