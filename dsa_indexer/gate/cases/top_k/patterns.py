"""The distributions that are made from normal noise, and so can fill a whole batch with rows that all differ."""

from collections.abc import Callable

import torch
from torch import Tensor

Pattern = Callable[[Tensor, int], Tensor]  # (fp32 noise of [rows, cols], k) -> fp32 scores of that shape
_RUN = 32


def _columns(noise: Tensor) -> Tensor:
    return torch.arange(noise.shape[1], device=noise.device)


def _slope(noise: Tensor, first: float, last: float) -> Tensor:
    return torch.linspace(first, last, noise.shape[1], device=noise.device)


def _runs(noise: Tensor, k: int) -> Tensor:
    return noise[:, _columns(noise) // _RUN * _RUN]


def _block_mask(noise: Tensor, k: int) -> Tensor:
    """Mask all but about k / 2 scores, which lie in runs at random places."""
    uniform = torch.special.ndtr(noise[:, _columns(noise) // _RUN])
    return noise.masked_fill(uniform > k / 2 / noise.shape[1], -torch.inf)


def _nested(noise: Tensor, k: int) -> Tensor:
    """Put a plateau at the cutoff, and a few scores at every scale, so that each radix pass decides next to nothing.

    Runs of scores are alike, which misleads a sample too.
    """
    scores = torch.where(_runs(noise, k) > 3, 2.0, 1.0)
    column = _columns(noise)
    for place, rare in enumerate((1e20, -1e20, 1.25, 1 + 2**-12, 1 + 2**-22)):
        scores.masked_fill_(((column // _RUN * 37 + place) % 1021 == 0) | (column == 3 * place), rare)
    return scores.masked_fill(column % 3 == 1, -1e27)


# The documented times are of these very formulas. Give a changed one a new name.
PATTERNS: dict[str, Pattern] = {
    "bell": lambda noise, k: noise - 2.5,
    "crowded": lambda noise, k: noise + 100,
    "plateau": lambda noise, k: (noise - 2.5).relu(),
    "recency": lambda noise, k: noise + _slope(noise, -8, 0),
    "ascending": lambda noise, k: noise.sort().values,
    "descending": lambda noise, k: noise.sort(descending=True).values,
    "constant": lambda noise, k: torch.zeros_like(noise),
    "neighbours": lambda noise, k: 1 + noise * 1e-5,
    "outliers": lambda noise, k: (1 + noise * 1e-5) * torch.where(noise.abs() > 3.5, noise * 1e30, 1),
    "periodic": lambda noise, k: noise + 20 * (_columns(noise) % 1024 < 32),
    "block": lambda noise, k: noise + 20 * (_columns(noise) // k == 1),
    "levels": lambda noise, k: noise.round(),
    "masked": lambda noise, k: noise.masked_fill(_columns(noise) >= k // 2, -torch.inf),
    "runs": _runs,
    "nested": _nested,
    "block-mask": _block_mask,
    "wide-mask": lambda noise, k: noise.masked_fill((_columns(noise) // 1024) % 8 > 0, -torch.inf),
    "ramp": lambda noise, k: _slope(noise, 0, 1).repeat(len(noise), 1),
    "widening": lambda noise, k: noise * _slope(noise, 1, 3),
    "stripes": lambda noise, k: noise * (1 + 3 * (_columns(noise) % 256 < 8)),
}
