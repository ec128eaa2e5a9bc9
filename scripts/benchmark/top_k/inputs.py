"""The tensors of a case."""

import torch
from torch import Tensor

from dsa_indexer.gate.cases.top_k.distributions import DISTRIBUTIONS
from dsa_indexer.gate.cases.top_k.draw import TopKDraw
from dsa_indexer.gate.cases.top_k.patterns import PATTERNS
from dsa_indexer.ops.top_k.launch import top_k_variants

from ..tasks import K
from .suites import TopKCase

_BY_NAME = {distribution.__name__: distribution for distribution in DISTRIBUTIONS}


def make_lengths(case: TopKCase, device: str) -> Tensor:
    rows = case.rows
    cols = case.cols
    lengths = {
        "full": lambda: torch.full((rows,), cols),
        "causal": lambda: torch.arange(cols - rows + 1, cols + 1),
        "mixed": lambda: K * (cols / K) ** torch.rand(rows),
        "short": lambda: torch.randint(256, 6 * K, (rows,)),
        "one-long": lambda: torch.where(torch.arange(rows) == rows // 3, cols, 4 * K),
        "near-k": lambda: torch.randint(case.k - 200, case.k + 200, (rows,)),
    }[case.lengths]()
    return lengths.to(device, torch.int32)


def make_scores(case: TopKCase, device: str) -> Tensor:
    scores = _distribution(case, device).to(getattr(torch, case.dtype))
    if case.layout == "aligned":
        return scores
    offset, stride = {"offset": (1, case.cols), "stride": (0, case.cols + 1)}[case.layout]
    return scores.new_zeros(offset + case.rows * stride).as_strided(scores.shape, (stride, 1), offset).copy_(scores)


def gate_rows() -> list[str]:
    """List the names of scores beside the patterns: `nans.2` is the third row of `nans`, in every row."""
    draw = _draw("float32", "cpu", seed="")
    return [f"{name}.{row}" for name, make in _BY_NAME.items() for row in range(len(make(draw, 2, 1)))]


def _distribution(case: TopKCase, device: str) -> Tensor:
    if case.scores in PATTERNS:
        return PATTERNS[case.scores](torch.randn(case.rows, case.cols, device=device), case.k)
    name, row = case.scores.split(".")
    draw = _draw(case.dtype, device, seed=str(torch.rand(()).item()))
    return _BY_NAME[name](draw, case.cols, case.k)[int(row)].repeat(case.rows, 1)


def _draw(dtype: str, device: str, seed: str) -> TopKDraw:
    """Make the gate's source of random scores. A distribution takes only its dtype from the variants."""
    return TopKDraw(top_k_variants(dtype, 1, "sm_90a"), device, seed)
