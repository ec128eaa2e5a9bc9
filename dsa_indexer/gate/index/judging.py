"""The ways to run a case's calls. Each is judged by top_k's checker, on the scores that the scorer gives alone."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor

from dsa_indexer.capture.layout import Layout
from dsa_indexer.gate.index.draw import Draw
from dsa_indexer.gate.launches import bare_outputs, captured, describe, moved
from dsa_indexer.gate.score.judging import configs_for
from dsa_indexer.gate.score.trials import STALE
from dsa_indexer.harness.guarded import POISON, Guard
from dsa_indexer.ops.calls import IndexCall, scoring_of
from dsa_indexer.ops.index.api import INDEX
from dsa_indexer.ops.index.launch import SCRATCH_BYTES, IndexVariant, launch_index, plan_of, shrunken_fused
from dsa_indexer.ops.index.reference import scored, take_rows
from dsa_indexer.ops.operator import tensors_of
from dsa_indexer.ops.results import TopKOutputs, rows_of
from dsa_indexer.ops.top_k.launch import bucket, shrunken_top_k
from dsa_indexer.ops.top_k.reference import find_top_k_fault, top_k_reference

Judge = Callable[[Draw, Iterable[IndexCall]], Iterator[str]]

_PARTS = (2, 1, 6, 23)  # a launch's scratch holds only that part of the rows


def variants(draw: Draw, call: IndexCall) -> list[IndexVariant]:
    """The plan's own choice if it is among the configs, each of top_k's with the scorer's in turn, and the fused."""
    scorers = configs_for(scoring_of(call), draw.configs)
    forced = [IndexVariant(*pair) for pair in zip(itertools.cycle(scorers), draw.selectors, strict=False)]
    forced += [IndexVariant(scorers[0], fused=each) for each in draw.fused if each.scorer.layout == scorers[0].layout]
    as_shipped = not draw.configs[0].like
    planned = as_shipped and bucket(call.k) == draw.scores.max_k
    return [IndexVariant(), *forced] if planned else forced


def workspace_bytes(call: IndexCall, variant: IndexVariant, parts: int) -> int:
    """Just enough for that part of the rows."""
    whole = plan_of(call, variant=variant)
    return whole.spill_bytes + -(-whole.rows // parts) * 4 * whole.pitch


def launch_each(draw: Draw, calls: Iterable[IndexCall], count: int | None = None) -> Iterator[str]:
    """Every call on each variant or on `count` of them, in one chunk and in many."""
    parts_in_turn = itertools.cycle(_PARTS)
    for number, on_host in enumerate(calls):
        call = moved(on_host, draw.device)
        INDEX.validate(call)
        own = variants(draw, call)
        selection = scored(call, own[-1].scorer)
        expected = top_k_reference(selection)
        for variant, parts in zip(draw.random.sample(own, count or len(own)), parts_in_turn, strict=False):
            guard = Guard(call, INDEX)
            result, workspace = _guarded(draw, guard, workspace_bytes(call, variant, parts))
            launch_index(call, result, workspace, variant)
            if fault := guard.find_damage() or find_top_k_fault(selection, result, expected):
                yield f"call {number} ({describe(call)}) on {_label(variant)}, 1/{parts} of it at a time: {fault}"


launch_three = functools.partial(launch_each, count=3)


def replay_graphs(draw: Draw, calls: Iterable[IndexCall]) -> Iterator[str]:
    """Capture the first call, whole and in chunks, and replay it on each call's inputs."""
    first, *others = calls
    call, graphs = moved(first, draw.device), []
    own = variants(draw, call)
    for variant, parts in (own[0], None), (own[0], 4), (own[len(draw.selectors) - 1], 2), (own[-1], 2):
        guard = Guard(call, INDEX, watches_inputs=False)
        result, workspace = _guarded(draw, guard, workspace_bytes(call, variant, parts or 1))
        step = functools.partial(launch_index, call, result, workspace if parts else None, variant)
        graphs.append((variant, guard, result, captured(step, call.queries.is_cuda)))
    for number, inputs in enumerate((first, *others)):
        for name, fresh in tensors_of(inputs).items():
            getattr(call, name).view(torch.uint8).copy_(fresh.view(torch.uint8))
        selection = scored(call, own[-1].scorer)
        for variant, guard, result, replay in graphs:
            result.indices.view(torch.uint8).fill_(POISON)
            replay()
            if fault := guard.find_damage() or find_top_k_fault(selection, result):
                yield f"replay {number} ({describe(call)}) on {_label(variant)}: {fault}"


def watch_memory(draw: Draw, calls: Iterable[IndexCall]) -> Iterator[str]:
    """The calls grow. None may take more memory than the second, or than the scratch, and the last must be right."""
    calls = [moved(call, draw.device) for call in calls]
    result, own, used = bare_outputs(INDEX, calls[0]), variants(draw, calls[0]), []
    if result.indices.is_cuda:
        torch.cuda.empty_cache()  # or what other cases left would hide the growth
        torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.max_memory_allocated()
    for call in calls:
        launch_index(call, result, variant=own[0])
        used.append((torch.cuda.max_memory_allocated() - before, torch.cuda.memory_reserved()))
    settled = used[1]  # the first call is too narrow to need top_k's spill
    if used[-1] != settled or settled[0] > SCRATCH_BYTES:
        yield f"the peak of scratch and the bytes reserved went from {settled} to {used[-1]}"
    rows = len(result.indices)
    last = slice(max(rows - 20, 0), rows)  # more than one chunk
    if fault := find_top_k_fault(scored(take_rows(calls[-1], last), own[-1].scorer), rows_of(result, last)):
        yield f"the last {last.stop - last.start} rows of ({describe(calls[-1])}): {fault}"


def _guarded(draw: Draw, guard: Guard, nbytes: int) -> tuple[TopKOutputs, Tensor]:
    """Outputs by chance, and a workspace of NaN, which would win wherever a score was read but not written."""
    optional = ("values", "counts", "columns")
    result = guard.outputs(**{name: draw.random.random() < 0.5 for name in optional})
    layout = Layout((nbytes,), (1,), draw.random.choice((0, 16)))
    return result, guard.allocate("workspace", layout, torch.uint8).fill_(STALE)


def _label(variant: IndexVariant) -> str:
    scorer, selector, fused = variant
    if fused:
        return f"{fused.label}{' (shrunken)' if fused == shrunken_fused(fused) else ''}"
    if not scorer or not selector:
        return "the planned kernels"
    return f"{scorer.label} and {selector.label}{' (shrunken)' if selector == shrunken_top_k(selector) else ''}"
