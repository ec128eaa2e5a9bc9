"""The ways to run a case's trials through the variants. Each gives the faults that it finds."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from dsa_indexer.capture.layout import Layout
from dsa_indexer.gate.launches import captured, describe, moved
from dsa_indexer.gate.score.draw import Draw
from dsa_indexer.gate.score.trials import Form, Trial
from dsa_indexer.harness.guarded import POISON, Guard
from dsa_indexer.kernels.score.config import ScoreConfig
from dsa_indexer.ops.calls import ScoreCall, ScoreResult, shape_of
from dsa_indexer.ops.operator import tensors_of
from dsa_indexer.ops.score.api import SCORE, run_score_variant
from dsa_indexer.ops.score.launch import layout_of
from dsa_indexer.ops.score.reference import ExpectedScores, expected_scores, find_score_fault

Judge = Callable[[Draw, Iterable[Trial]], Iterator[str]]

_UNWRITTEN = torch.full((4,), POISON, dtype=torch.uint8).view(torch.float32).item()


def configs_for(call: ScoreCall, configs: Sequence[ScoreConfig]) -> list[ScoreConfig]:
    layout = layout_of(None if call.key_table is None else call.keys.shape[1])
    return [config for config in configs if config.layout == layout]


def launch_each(draw: Draw, trials: Iterable[Trial]) -> Iterator[str]:
    """Every form on each of its variants twice: on the whole GPU and on a few SMs, with the -inf and without."""
    for number, trial in enumerate(trials):
        first_bits = None
        for form in trial.forms:
            call = moved(form.call, draw.device)
            SCORE.validate(call)
            expected = expected_scores(call, trial.accuracy)
            for config in configs_for(call, draw.configs):
                few_sms, maskings = trial.few_sms or draw.random.randint(1, 3), draw.random.sample((False, True), 2)
                for sms, masks in zip((None, few_sms), maskings, strict=True):
                    guard = Guard(call, SCORE)
                    out = _guarded_out(draw, guard, form)
                    run_score_variant(call, out, masks, config, sms)
                    fault = _find_fault(guard, call, out, expected, masks)
                    if not fault:
                        bits = _bits(out[form.shared], expected.inside[form.shared])
                        first_bits = bits if first_bits is None else first_bits
                        fault = _find_other_bits(bits, first_bits)
                    del guard, out  # before the next are made, since they may take gigabytes
                    if fault:
                        yield f"trial {number} ({describe(call)}) on {config.label}, {sms or 'all'} SMs: {fault}"
                        break


def replay_graphs(draw: Draw, trials: Iterable[Trial]) -> Iterator[str]:
    """Capture the first trial's launches, and replay them on each trial's inputs."""
    for forms in zip(*(trial.forms for trial in trials), strict=True):
        call, graphs = moved(forms[0].call, draw.device), []
        for config in configs_for(call, draw.configs):
            guard, masks = Guard(call, SCORE, watches_inputs=False), draw.random.random() < 0.5
            out = _guarded_out(draw, guard, forms[0])
            replay = captured(functools.partial(run_score_variant, call, out, masks, config), out.is_cuda)
            graphs.append((config, guard, masks, out, replay))
        for number, form in enumerate(forms):
            for name, fresh in tensors_of(form.call).items():
                getattr(call, name).view(torch.uint8).copy_(fresh.view(torch.uint8))
            expected = expected_scores(call, "exact")
            for config, guard, masks, out, replay in graphs:
                out.fill_(_UNWRITTEN)
                replay()
                if fault := _find_fault(guard, call, out, expected, masks):
                    yield f"replay {number} ({describe(call)}) on {config.label}: {fault}"


def watch_memory(draw: Draw, trials: Iterable[Trial]) -> Iterator[str]:
    """The trials grow. Into one buffer they must take no more memory than the first, and the last must be right."""
    trials = list(trials)
    for forms in zip(*(trial.forms for trial in trials), strict=True):
        calls = [moved(form.call, draw.device) for form in forms]
        out = torch.empty(shape_of(calls[-1]), device=draw.device)
        for config in configs_for(calls[0], draw.configs):
            used = []
            for call in calls:
                run_score_variant(call, out[:, : shape_of(call)[1]], True, config)
                used.append((torch.cuda.memory_allocated(), torch.cuda.memory_reserved()))
            if grown := [now for now in used if now[0] > used[0][0] or now[1] > used[0][1]]:
                yield f"on {config.label}: the bytes allocated and reserved grew from {used[0]} to {grown[-1]}"
    yield from launch_each(draw, trials[-1:])


def _guarded_out(draw: Draw, guard: Guard, form: Form) -> Tensor:
    shape = shape_of(form.call)
    stride = form.out_stride or shape[1] + draw.random.choice((0, 0, 1, 7))
    return guard.allocate("out", Layout(shape, (stride, 1), draw.random.choice((0, 4, 8))), torch.float32)


def _find_fault(guard: Guard, call: ScoreCall, out: Tensor, expected: ExpectedScores, masks: bool) -> object:
    return guard.find_damage() or find_score_fault(call, ScoreResult(out), expected, -math.inf if masks else _UNWRITTEN)


def _bits(scores: Tensor, inside: Tensor) -> Tensor:
    """A NaN may have any payload."""
    return scores.view(torch.int32).masked_fill(~inside | scores.isnan(), 0)


def _find_other_bits(bits: Tensor, first_bits: Tensor) -> str | None:
    if torch.equal(bits, first_bits):
        return None
    places = (bits != first_bits).nonzero()
    return (
        f"{len(places)} of the shared scores differ in their bits from an earlier launch's, first {places[0].tolist()}"
    )
