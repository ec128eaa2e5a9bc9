"""The tensors of a case."""

import torch
from torch import Tensor

from .suites import Case, K


def make_lengths(case: Case, device: str) -> Tensor:
    rows, cols = case.rows, case.cols
    lengths = {
        "full": lambda: torch.full((rows,), cols),
        "causal": lambda: torch.arange(cols - rows + 1, cols + 1),
        "mixed": lambda: K * (cols / K) ** torch.rand(rows),
        "short": lambda: torch.randint(256, 6 * K, (rows,)),
    }[case.lengths]()
    return lengths.to(device, torch.int32)


def make_scores(case: Case, device: str) -> Tensor:
    scores = _distribution(case, device).to(getattr(torch, case.dtype))
    if case.layout == "aligned":
        return scores
    offset, stride = {"offset": (1, case.cols), "stride": (0, case.cols + 1)}[case.layout]
    return scores.new_zeros(offset + case.rows * stride).as_strided(scores.shape, (stride, 1), offset).copy_(scores)


def _distribution(case: Case, device: str) -> Tensor:
    noise, column = torch.randn(case.rows, case.cols, device=device), torch.arange(case.cols, device=device)
    return {
        "bell": lambda: noise - 2.5,
        "crowded": lambda: noise + 100,
        "plateau": lambda: (noise - 2.5).relu(),
        "recency": lambda: noise + torch.linspace(-8, 0, case.cols, device=device),
        "ascending": lambda: noise.sort().values,
        "descending": lambda: noise.sort(descending=True).values,
        "constant": lambda: torch.zeros_like(noise),
        "neighbours": lambda: 1 + noise * 1e-5,
        "outliers": lambda: (1 + noise * 1e-5) * torch.where(noise.abs() > 3.5, noise * 1e30, 1),
        "periodic": lambda: noise + 20 * (column % 1024 < 32),
        "block": lambda: noise + 20 * (column // case.k == 1),
        "levels": lambda: noise.round(),
        "masked": lambda: noise.masked_fill(column >= case.k // 2, -torch.inf),
        "runs": lambda: noise[:, column // 32 * 32],
        "nested": lambda: _nested(noise, column),
    }[case.scores]()


def _nested(noise: Tensor, column: Tensor) -> Tensor:
    """A plateau at the cutoff, among a few scores at every scale, so that each radix pass decides next to nothing.

    Runs of them are alike, which misleads a sample too.
    """
    scores = torch.where(noise[:, column // 32 * 32] > 3, 2.0, 1.0)
    for place, rare in enumerate((1e20, -1e20, 1.25, 1 + 2**-12, 1 + 2**-22)):
        scores[:, (column // 32 * 37 + place) % 1021 == 0] = rare
        scores[:, 3 * place] = rare
    return scores.masked_fill(column % 3 == 1, -1e27)
