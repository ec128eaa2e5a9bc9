"""The tensors of a case, laid out as vLLM and SGLang hold them, and the scores that they should give."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dsa_indexer.gate.cases.index.draw import sampled
from dsa_indexer.gate.cases.top_k.patterns import PATTERNS
from dsa_indexer.ops.score.mxfp4 import widen

from ..tasks import K
from ..workload import changing_shapes
from .suites import FP8, ScoreCase

# A case's `keys` name a pattern of the gate's catalogue, some by another word.
_ON_DISTINCT_KEYS = {"recency": "widening", "periodic": "stripes", "masked": "wide-mask"}
_ON_EQUAL_KEYS = {"rising": "ramp", "equal": "constant"}
_AGAINST_THE_SAMPLE = {"high-sample": 100.0, "low-sample": 0.01}  # of the fused kernels, which score such rows again
_SHARERS = 8  # with `shared` keys, so many neighbouring requests have a prefix in common
_SHARED_PART = 0.9
_PASSAGE_ROWS = 64  # with `trained` keys, so many neighbouring rows are alike


class ScoreInputs(NamedTuple):
    case: ScoreCase
    queries: Tensor
    weights: Tensor
    keys: Tensor  # of all requests, one after the other. MXFP4 keys are bytes.
    scales: Tensor  # ones, but for FP8. For MXFP4 each holds the bits of four exponents.
    lengths: Tensor  # of each request
    starts: Tensor  # of each row, among `keys`
    windows: Tensor  # each row's length
    requests: Tensor  # of each row
    cache: Tensor | None = None  # bytes: a page holds its keys, then their scales
    table: Tensor | None = None
    room: Tensor | None = None  # for the scores, if so many inputs are alive that they must share it

    @property
    def is_paged(self) -> bool:
        return self.cache is not None

    def arguments(self) -> dict[str, Any]:
        """Return the inputs under the names that `dsa_indexer.score` gives them."""
        arguments: dict[str, Any] = {"queries": self.queries, "weights": None if self.case.unweighted else self.weights}
        if self.cache is None:
            keys, scales = self.keys, self.scales
            arguments |= {"keys": keys, "seq_lens": self.starts + self.windows, "starts": self.starts}
        else:
            keys, scales = _split_pages(self.case, self.cache, self.keys)
            arguments |= {"keys": keys, "seq_lens": self.lengths, "key_table": self.table, "next_n": self.case.tokens}
            if self.case.by_row:
                arguments |= {"seq_lens": self.windows, "requests": self.requests, "next_n": 1}
        if self.case.mxfp4:
            arguments["keys"] = keys.view(torch.float4_e2m1fn_x2)
            arguments["key_scales"] = scales[..., None].view(torch.float8_e8m0fnu)
        elif self.case.dtype == FP8:
            arguments["key_scales"] = scales
        return arguments

    def empty_scores(self) -> Tensor:
        """Return a buffer that `dsa_indexer.score` takes as `out`."""
        case = self.case
        cols = round_up(case.cols, case.page_size) if case.page_size else len(self.keys)
        if self.room is None:
            return self.weights.new_empty(case.rows, cols)
        return self.room[: case.rows * cols].view(case.rows, cols)

    def next_layer(self) -> "ScoreInputs":
        """Copy the same numbers to other addresses, so that they are not in L2."""
        copied = "queries", "weights", "scales", "cache" if self.is_paged else "keys"
        return self._replace(**{name: getattr(self, name).clone() for name in copied})

    def count_work(self) -> tuple[int, int, int]:
        """Count the arithmetic, the bytes to read and the bytes to write."""
        scores = int(self.windows.sum())
        key_bytes = self.keys[0].nbytes + (4 if self.case.dtype == FP8 else 0)
        read = int(self.lengths.sum()) * key_bytes + self.queries.nbytes
        return 2 * self.case.dim * self.case.heads * scores, read, 4 * scores


class Answer(NamedTuple):
    """One row's window in fp64."""

    row: int
    start: int
    scores: Tensor


def make_inputs(case: ScoreCase, device: str) -> ScoreInputs:
    torch.manual_seed(0)
    lengths = {
        "full": lambda: torch.full((case.requests,), case.cols),
        "mixed": lambda: K * (case.cols / K) ** torch.rand(case.requests),
        "short": lambda: torch.randint(256, 6 * K, (case.requests,)),
    }[case.lengths]()
    total = round_up(int(lengths.sum() + case.requests), 64)
    dtype = getattr(torch, case.dtype)
    queries = torch.randn(case.rows, case.heads, case.dim, device=device).to(dtype)
    weights = torch.randn(case.rows, case.heads, device=device) / case.heads - 0.004
    keys = torch.randn(total, case.dim, device=device, dtype=torch.bfloat16 if case.dtype == FP8 else dtype).to(dtype)
    spread = 0.4 if case.dtype == FP8 else 0
    scales = 1 + spread * torch.rand(total, device=device)
    if case.mxfp4:
        keys = torch.randint(256, (total, case.dim // 2), dtype=torch.uint8, device=device)
        scales = torch.randint(124, 127, (4 * total,), dtype=torch.uint8, device=device).view(torch.float32)
    elif case.keys == "shared":
        for packed in keys.view(torch.uint8), scales:
            _share_prefixes(case, packed[: case.requests * case.cols].unflatten(0, (case.requests, case.cols)), 1)
    elif case.keys == "trained":
        queries, keys, weights = _trained_like(case, total, device)
        scales = torch.ones_like(scales)
    elif case.keys != "bell":
        weights = weights.abs()  # so that a larger scale gives a larger score
        keys, scales = _shape_scores(case, keys, scales)
    weights = torch.ones_like(weights) if case.unweighted else weights
    lengths = lengths.to(device, torch.int32)
    tokens = _count_tokens(case).to(device)
    requests = torch.repeat_interleave(tokens).int()
    starts = (lengths.cumsum(0) - lengths).int()[requests]
    later_rows = tokens.cumsum(0)[requests] - 1 - torch.arange(case.rows, device=device)
    windows = (lengths[requests] - later_rows).int()
    inputs = ScoreInputs(case, queries, weights, keys, scales, lengths, starts, windows, requests)
    return _scatter_into_pages(inputs, case.page_size) if case.page_size else inputs


def _trained_like(case: ScoreCase, total: int, device: str) -> tuple[Tensor, Tensor, Tensor]:
    """Draw queries, keys and weights that are synthetic, but fitted to what DoSA reports of GLM-5.2's indexer.

    Most weights are negative, most heads fire for nearly all keys or for nearly none, and neighbouring rows are alike.
    """

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, device=device)

    def by_passage(*shape: int) -> Tensor:
        return normal(-(-case.rows // _PASSAGE_ROWS), *shape).repeat_interleave(_PASSAGE_ROWS, 0)[: case.rows]

    heads = case.heads
    common = torch.nn.functional.normalize(normal(case.dim), dim=0)  # the direction that all keys share
    queries = 0.866 * by_passage(heads, case.dim) + 0.5 * normal(case.rows, heads, case.dim)
    queries += 2 * by_passage(heads, 1) * common
    quantiles = torch.special.ndtri((torch.randperm(heads, device=device) + 0.5) / heads)
    weights = (quantiles - 0.6 + 0.4 * by_passage(heads) + 0.1 * normal(case.rows, heads)) / heads
    dtype = getattr(torch, case.dtype)
    return queries.to(dtype), (normal(total, case.dim) + 7.4 * common).to(dtype), weights


def _count_tokens(case: ScoreCase) -> Tensor:
    """Count each request's rows. Those of a case `by_row` are cut at random places."""
    if not case.by_row:
        return torch.full((case.requests,), case.tokens)
    cuts = 1 + torch.randperm(case.rows - 1)[: case.requests - 1].sort().values
    return cuts.diff(prepend=torch.tensor([0]), append=torch.tensor([case.rows]))


def _share_prefixes(case: ScoreCase, by_request: Tensor, item_keys: int) -> None:
    """Give a few neighbouring requests the first one's prefix of whole pages. Each item stands for so many keys."""
    prefix = round_up(int(_SHARED_PART * case.cols), case.page_size or 1) // item_keys
    by_request[:, :prefix] = by_request[torch.arange(case.requests) // _SHARERS * _SHARERS, :prefix]


def changing_inputs(inputs: ScoreInputs) -> Iterator[ScoreInputs]:
    """Yield views without end, each of another shape: fewer paged requests and pages, or fewer packed rows and keys.

    A packed case must be one request.
    """
    case = inputs.case
    inputs = inputs._replace(room=inputs.empty_scores().flatten())
    if case.page_size and inputs.table is not None:
        for requests, pages in changing_shapes(*inputs.table.shape):
            part = _first_rows(inputs, case._replace(requests=requests, cols=pages * case.page_size))
            yield part._replace(lengths=inputs.lengths[:requests], table=inputs.table[:requests, :pages])
    else:
        for tokens, cols in changing_shapes(case.tokens, case.cols):
            part = _first_rows(inputs, case._replace(tokens=tokens, cols=cols))
            yield part._replace(keys=inputs.keys[:cols], scales=inputs.scales[:cols])


def _first_rows(inputs: ScoreInputs, case: ScoreCase) -> ScoreInputs:
    by_row = "queries", "weights", "starts", "windows", "requests"
    return inputs._replace(case=case, **{name: getattr(inputs, name)[: case.rows] for name in by_row})


def make_answers(inputs: ScoreInputs, spread: int) -> list[Answer]:
    """Score the first row, the last, and about `spread` between them, in fp64."""
    rows = inputs.case.rows
    starts = inputs.starts.tolist()
    windows = inputs.windows.clamp(max=inputs.case.cols).tolist()  # a changing shape may cut them off
    answers = []
    for row in sorted({0, rows - 1, *range(1, rows, max(1, rows // spread))}):
        window = slice(starts[row], starts[row] + windows[row])
        keys, scales = inputs.keys[window], inputs.scales[window]
        if inputs.case.mxfp4:
            keys, scales = widen(keys, scales[:, None])
        products = keys.float().double() @ inputs.queries[row].float().double().T
        scores = products.relu_() @ inputs.weights[row].double() * scales
        answers.append(Answer(row, starts[row], scores))
    return answers


def round_up(count: int, step: int) -> int:
    return -(-count // step) * step


def _shape_scores(case: ScoreCase, keys: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """Return keys and scales that give the scores the case's pattern.

    Some patterns only stretch or mask the scales. The others take equal keys, whose scales are then the scores.
    """
    k = case.k or case.cols
    if case.keys in _ON_DISTINCT_KEYS:
        return keys, PATTERNS[_ON_DISTINCT_KEYS[case.keys]](scales[None], k)[0]
    if case.keys in _AGAINST_THE_SAMPLE:
        mask = sampled(case.cols, keys.device).repeat(len(keys) // case.cols + 1)[: len(keys)]
        return keys, scales * torch.where(mask, _AGAINST_THE_SAMPLE[case.keys], 1)
    noise = torch.randn(len(keys) // case.cols + 1, case.cols, device=keys.device)  # a row for each full request
    scores = PATTERNS[_ON_EQUAL_KEYS.get(case.keys, case.keys)](noise, k)
    return keys[:1].expand_as(keys).contiguous(), scores.flatten()[: len(keys)]


def _scatter_into_pages(inputs: ScoreInputs, page_size: int) -> ScoreInputs:
    """Copy the keys into a cache of shuffled pages, in which all that no key fills is NaN."""
    case = inputs.case
    keys = inputs.keys
    lengths = inputs.lengths.long()
    device = keys.device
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
    if case.keys == "shared":
        _share_prefixes(case, table, page_size)
    return inputs._replace(cache=cache, table=table.int())


def _split_pages(case: ScoreCase, cache: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
    """View a cache's bytes as pages of keys like these, and as pages of their scales."""
    assert case.page_size
    key_bytes = case.page_size * keys[0].nbytes
    page_keys = cache[:, :key_bytes].view(keys.dtype).unflatten(1, (case.page_size, keys.shape[1]))
    return page_keys, cache[:, key_bytes:].view(torch.float32)[:, : case.page_size]
