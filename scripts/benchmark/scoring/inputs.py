"""The tensors of a case, laid out as vLLM and SGLang hold them, and the scores that they should give."""

from typing import NamedTuple

import torch
from torch import Tensor

from dsa_indexer.gate.cases.index.draw import sampled
from dsa_indexer.gate.cases.top_k.patterns import PATTERNS
from dsa_indexer.ops.calls import ScoreCall

from ..suites import K
from .suites import FP8, Case

# A case's `keys` name a pattern of the gate's catalogue, some by another word.
_ON_DISTINCT_KEYS = {"recency": "widening", "periodic": "stripes", "masked": "wide-mask"}
_ON_EQUAL_KEYS = {"rising": "ramp", "equal": "constant"}
_AGAINST_THE_SAMPLE = {"high-sample": 100.0, "low-sample": 0.01}  # of the fused kernels, which score such rows again


class Inputs(NamedTuple):
    case: Case
    queries: Tensor
    weights: Tensor
    keys: Tensor  # of all requests, one after the other
    scales: Tensor  # ones, but for FP8
    lengths: Tensor  # of each request
    starts: Tensor  # of each row, among `keys`
    windows: Tensor  # each row's length
    cache: Tensor | None = None  # bytes: a page holds its keys, then their scales
    table: Tensor | None = None

    def call(self) -> ScoreCall:
        case, scaled = self.case, self.case.dtype == FP8
        if self.cache is None:
            scales, ends = self.scales if scaled else None, self.starts + self.windows
            return ScoreCall(self.queries, self.keys, self.weights, ends, scales, starts=self.starts)
        keys, scales = _split_pages(case, self.cache, self.keys)
        scales = scales if scaled else None
        return ScoreCall(self.queries, keys, self.weights, self.lengths, scales, self.table, next_n=case.tokens)

    def next_layer(self) -> "Inputs":
        """The same numbers at other addresses, so that they are not in L2."""
        name = "keys" if self.cache is None else "cache"
        return self._replace(**{each: getattr(self, each).clone() for each in ("queries", "weights", "scales", name)})

    def count_work(self) -> tuple[int, int, int]:
        """The arithmetic, the bytes to read and the bytes to write."""
        scores, key_bytes = int(self.windows.sum()), self.keys[0].nbytes + 4 * (self.case.dtype == FP8)
        read = int(self.lengths.sum()) * key_bytes + self.queries.nbytes
        return 2 * self.case.dim * self.case.heads * scores, read, 4 * scores


class Answer(NamedTuple):
    """One row's window in fp64."""

    row: int
    start: int
    scores: Tensor


def make_inputs(case: Case, device: str) -> Inputs:
    torch.manual_seed(0)
    lengths = {
        "full": lambda: torch.full((case.requests,), case.cols),
        "mixed": lambda: K * (case.cols / K) ** torch.rand(case.requests),
        "short": lambda: torch.randint(256, 6 * K, (case.requests,)),
    }[case.lengths]()
    total, dtype = round_up(int(lengths.sum() + case.requests), 64), getattr(torch, case.dtype)
    queries = torch.randn(case.rows, case.heads, case.dim, device=device).to(dtype)
    weights = torch.randn(case.rows, case.heads, device=device) / case.heads - 0.004
    keys = torch.randn(total, case.dim, device=device, dtype=torch.bfloat16 if case.dtype == FP8 else dtype).to(dtype)
    scales = 1 + 0.4 * (case.dtype == FP8) * torch.rand(total, device=device)
    if case.keys != "bell":  # with positive weights, a larger scale gives a larger score
        weights, (keys, scales) = weights.abs(), _shape_scores(case, keys, scales)
    lengths = lengths.to(device, torch.int32)
    starts = (lengths.cumsum(0) - lengths).int().repeat_interleave(case.tokens)
    windows = (lengths[:, None] + torch.arange(1 - case.tokens, 1, device=device)).int().flatten()
    inputs = Inputs(case, queries, weights, keys, scales, lengths, starts, windows)
    return _scatter_into_pages(inputs, case.page_size) if case.page_size else inputs


def make_answers(inputs: Inputs, spread: int) -> list[Answer]:
    """For the first row, the last, and about `spread` between them."""
    rows, starts, windows = inputs.case.rows, inputs.starts.tolist(), inputs.windows.tolist()
    answers = []
    for row in sorted({0, rows - 1, *range(1, rows, max(1, rows // spread))}):
        window = slice(starts[row], starts[row] + windows[row])
        products = inputs.keys[window].float().double() @ inputs.queries[row].float().double().T
        scores = products.relu_() @ inputs.weights[row].double() * inputs.scales[window]
        answers.append(Answer(row, starts[row], scores))
    return answers


def round_up(count: int, step: int) -> int:
    return -(-count // step) * step


def _shape_scores(case: Case, keys: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """Some patterns only stretch or mask the scales. The others take equal keys, whose scales are then the scores."""
    k = case.k or case.cols
    if case.keys in _ON_DISTINCT_KEYS:
        return keys, PATTERNS[_ON_DISTINCT_KEYS[case.keys]](scales[None], k)[0]
    if case.keys in _AGAINST_THE_SAMPLE:
        mask = sampled(case.cols, keys.device).repeat(len(keys) // case.cols + 1)[: len(keys)]
        return keys, scales * torch.where(mask, _AGAINST_THE_SAMPLE[case.keys], 1)
    noise = torch.randn(len(keys) // case.cols + 1, case.cols, device=keys.device)  # a row for each full request
    scores = PATTERNS[_ON_EQUAL_KEYS.get(case.keys, case.keys)](noise, k)
    return keys[:1].expand_as(keys).contiguous(), scores.flatten()[: len(keys)]


def _scatter_into_pages(inputs: Inputs, page_size: int) -> Inputs:
    """The pages are shuffled, and what no key fills is NaN."""
    case, keys, lengths, device = inputs.case, inputs.keys, inputs.lengths.long(), inputs.keys.device
    used = torch.arange(0, case.cols, page_size, device=device) < lengths[:, None]
    pages = torch.randperm(int(used.sum()), device=device)
    table = torch.zeros_like(used, dtype=torch.int64).masked_scatter_(used, pages)
    page_bytes = round_up(page_size * (keys[0].nbytes + 4), 16)
    cache = torch.full((len(pages), page_bytes), 255, dtype=torch.uint8, device=device)
    request = torch.repeat_interleave(lengths)
    position = torch.arange(len(request), device=device) - (lengths.cumsum(0) - lengths)[request]
    slots = table[request, position // page_size], position % page_size
    page_keys, page_scales = _split_pages(case, cache, keys)
    page_keys.view(torch.int32)[slots] = keys[: len(request)].view(torch.int32)
    page_scales[slots] = inputs.scales[: len(request)]
    return inputs._replace(cache=cache, table=table.int())


def _split_pages(case: Case, cache: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
    assert case.page_size
    key_bytes = case.page_size * keys[0].nbytes
    page_keys = cache[:, :key_bytes].view(keys.dtype).unflatten(1, (case.page_size, case.dim))
    return page_keys, cache[:, key_bytes:].view(torch.float32)[:, : case.page_size]
