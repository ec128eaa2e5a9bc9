"""What both plugins do at start-up: load a model's binaries, and draw the inputs of a trial."""

from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from dsa_indexer.integrations.servers import calls
from dsa_indexer.integrations.servers.calls import PAGE_SIZE
from dsa_indexer.integrations.servers.plugin import Check, Plugin
from dsa_indexer.jit.ahead import load_configs
from dsa_indexer.kernels.score.config import FP8, KeyLayout
from dsa_indexer.kernels.top_k.config import ITEM_BYTES
from dsa_indexer.ops.arguments import Refusal
from dsa_indexer.ops.top_k.launch import MAX_K
from dsa_indexer.warming import ScoredKeys, binaries_for, binaries_for_blocks

# A trial's rows and columns of scores. Long rows are shared by clusters, and short ones take the smaller blocks.
_SELECTION_SHAPES = ((4, 65536), (48, 6144))
_REQUESTS = 4
_KEYS = 2048  # of each request


class Scoring(NamedTuple):
    """The sizes of a model's FP8 indexer."""

    prefill_heads: int
    decode_heads: int
    dim: int


def is_scored(device: torch.device, scoring: Scoring) -> bool:
    """Say whether the plugins score such a model. The first call of any other logs why not."""
    try:
        calls.require_faster_scoring(device, max(scoring.prefill_heads, scoring.decode_heads), scoring.dim)
    except Refusal:
        return False
    return True


def start_model(
    plugin: Plugin,
    device: torch.device,
    k: int,
    dtypes: Collection[torch.dtype],
    scoring: Scoring | None,
    checks_on: Callable[["TrialScores"], Iterable[Check]],
) -> None:
    """Load all of a model's binaries together, and then prepare its selection from scores of each dtype."""
    selected = [dtype for dtype in dtypes if _is_selected(k, dtype)]
    _load_model(device, k, selected, scoring)
    for dtype in selected:
        plugin.prepare(start_selection, k, dtype, checks_on)


def _is_selected(k: int, dtype: torch.dtype) -> bool:
    """Say whether `top_k` takes such a selection. The first call of any other logs why not."""
    return 1 <= k <= MAX_K and str(dtype).removeprefix("torch.") in ITEM_BYTES


def _load_model(device: torch.device, k: int, dtypes: Collection[torch.dtype], scoring: Scoring | None = None) -> None:
    """Load the binaries that select from scores of these dtypes and that score, so that no request waits for one."""
    arch = calls.arch_of(device)
    if arch is None:
        return
    names = [str(dtype).removeprefix("torch.") for dtype in dtypes]
    scored = []
    if scoring:
        scored.append(ScoredKeys(FP8, scoring.dim, scoring.prefill_heads, "packed"))
        scored.append(ScoredKeys(FP8, scoring.dim, scoring.decode_heads, "paged"))
    load_configs(binaries_for(arch, [k], names, scored))


def load_scoring(
    device: torch.device, k: int | None, dtype: torch.dtype, heads: int, dim: int, *layouts: KeyLayout, blocks: int = 0
) -> None:
    """Load a model's binaries for `index`, or for `score` alone if k is None. Raise a `Refusal` if we do not score it.

    `blocks` is the number of candidate blocks that each row lists, if the model has any.
    """
    calls.require_scoring(device, heads, dim)
    if arch := calls.arch_of(device):
        scored = [ScoredKeys(str(dtype).removeprefix("torch."), dim, heads, layout) for layout in layouts]
        configs = binaries_for(arch, [k] if k else [], ["float32"], scored)
        load_configs(configs + binaries_for_blocks(arch, scored, blocks) if blocks else configs)


def start_selection(
    device: torch.device, k: int, dtype: torch.dtype, checks_on: Callable[["TrialScores"], Iterable[Check]]
) -> Iterable[Check]:
    """Load the binaries that select from such scores, and return a server's checks on a trial of each shape."""
    if not _is_selected(k, dtype):
        return []
    _load_model(device, k, [dtype])
    return (check for shape in _SELECTION_SHAPES for check in checks_on(TrialScores(device, *shape, k, dtype)))


def chosen(scores: Tensor, columns: Tensor) -> Tensor:
    """Return the scores of the chosen columns in ascending order, so that neither their order nor a tie matters."""
    values = scores.gather(1, columns.long().clamp(0, scores.shape[1] - 1)).float()
    return values.where(columns >= 0, -torch.inf).sort().values


class TrialScores:
    """Random scores with uneven windows. They come from a generator of their own, so the server's is not advanced.

    Attributes:
        scores: `[rows, cols]`.
        lengths: Of each row's window. Some are shorter than k.
        starts: A start for each window that leaves room for it.
        page_table: A permutation of pages for each row.
    """

    def __init__(self, device: torch.device, rows: int, cols: int, k: int, dtype: torch.dtype) -> None:
        generator = torch.Generator("cpu").manual_seed(0)
        with torch.device("cpu"):
            scores = torch.randn(rows, cols, generator=generator, dtype=torch.float32)
            lengths = torch.randint(cols // 2, cols - 8, (rows,), generator=generator)
            lengths[0] = 1
            lengths[1] = k + 1
            starts = torch.arange(rows) % 8
            page_table = torch.stack([torch.randperm(cols // PAGE_SIZE, generator=generator) for _ in range(rows)])
        self.k = k
        self.scores = scores.to(device, dtype)
        self.lengths = lengths.to(device, torch.int32)
        self.starts = starts.to(device, torch.int32)
        self.page_table = page_table.to(device, torch.int32)

    def new_slots(self) -> Tensor:
        return self.lengths.new_full((len(self.lengths), self.k), -1)

    def columns_of(self, slots: Tensor) -> Tensor:
        """Undo the lookup in `page_table`."""
        pages = (slots.long() // PAGE_SIZE).clamp(0, self.page_table.shape[1] - 1)
        columns = self.page_table.argsort().gather(1, pages) * PAGE_SIZE + slots % PAGE_SIZE
        return columns.where(slots >= 0, -1)

    def chosen(self, columns: Tensor, starts: Tensor | None = None) -> Tensor:
        """Return the `chosen` scores, for columns that may count from each row's start."""
        return chosen(self.scores, columns if starts is None else (columns + starts[:, None]).where(columns >= 0, -1))


class TrialKeys:
    """A few requests' queries and keys, packed and paged. They are small integers, so every sum is exact.

    Attributes:
        queries, weights: One row for each request.
        kv: All requests' keys and scales, one request after the other.
        starts, ends, lengths: Each row's window in `kv`.
        cache, table: The same keys in shuffled pages, as the servers lay them out.
        pages: The keys of `cache`, without their scales.
    """

    def __init__(self, device: torch.device, heads: int, dim: int) -> None:
        generator = torch.Generator("cpu").manual_seed(0)
        pages = _REQUESTS * _KEYS // PAGE_SIZE
        with torch.device("cpu"):
            queries = torch.randint(-1, 2, (_REQUESTS, heads, dim), generator=generator).to(torch.float8_e4m3fn)
            weights = torch.randint(-3, 4, (_REQUESTS, heads), generator=generator).float()
            keys = torch.randint(-1, 2, (_REQUESTS * _KEYS, dim), generator=generator).to(torch.float8_e4m3fn)
            scales = torch.randint(-2, 3, (_REQUESTS * _KEYS,), generator=generator).float().exp2()
            lengths = torch.randint(1, _KEYS, (_REQUESTS,), generator=generator)
            starts = torch.arange(_REQUESTS) * _KEYS
            table = torch.randperm(pages, generator=generator)
        in_order = torch.cat([each.view(torch.uint8).view(pages, -1) for each in (keys, scales)], dim=1)
        self.width = _KEYS
        self.queries = queries.to(device)
        self.weights = weights.to(device)
        self.kv = (keys.to(device), scales.to(device))
        self.lengths = lengths.to(device, torch.int32)
        self.starts = starts.to(device, torch.int32)
        self.ends = self.starts + self.lengths
        self.cache = in_order[table.argsort()].view(pages, PAGE_SIZE, 1, -1).to(device)
        self.pages = keys.view(torch.uint8).view(pages, PAGE_SIZE, dim)[table.argsort()].view(keys.dtype).to(device)
        self.table = table.view(_REQUESTS, -1).to(device, torch.int32)

    def within_windows(self, scores: calls.Scores, starts: Tensor | None = None, fill: float = 0) -> Tensor:
        """Return each row's window, from column 0 and followed by `fill`. Neither scorer writes what lies outside."""
        positions = torch.arange(self.width, device=self.lengths.device).expand(_REQUESTS, -1)
        columns = positions if starts is None else positions + starts[:, None]
        return calls.computed(scores).gather(1, columns).where(positions < self.lengths[:, None], fill)

    def chosen_unweighted(self, columns: Tensor) -> Tensor:
        """Return the `chosen` scores of a model that has neither weights nor scales."""
        keys = self.kv[0].float().view(_REQUESTS, _KEYS, -1)
        return chosen((keys @ self.queries.float().mT).relu().sum(2), columns)
