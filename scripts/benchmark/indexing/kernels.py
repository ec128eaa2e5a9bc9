"""The ways to get from queries and keys to the top k: `index`, this project's two calls, and the peers' two.

An adapter takes a case's inputs and `out`, and returns its ways to fill it with columns that count from a window's
start. As for `score` and `top_k`, planning and the matrix of scores are ready beforehand.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

import dsa_indexer
from dsa_indexer.ops.calls import IndexCall, shape_of
from dsa_indexer.ops.index.launch import IndexVariant, fused_config_for, launch_index
from dsa_indexer.ops.results import TopKResult

from .. import kernels as selectors
from ..peers import Launchers
from ..scoring import peers as scorers
from ..scoring.inputs import Inputs

Adapter = Callable[[Inputs, Tensor], Launchers]

_FP32_SELECTORS = ("gvr2", "sglang", "deepselect")  # without cuDNN's, whose scratch is a multiple of the scores


def ours(inputs: Inputs, out: Tensor, deterministic: bool = False) -> Launchers:
    options: dict[str, Any] = inputs.call()._asdict() | {"offsets": _offsets(inputs), "deterministic": deterministic}
    return [functools.partial(dsa_indexer.index, **options, k=out.shape[1], out=out)]


def fused(inputs: Inputs, out: Tensor) -> Launchers:
    """The fused kernels, also where `index` would not choose them. The CPU has only the reference."""
    call = IndexCall(**inputs.call()._asdict(), k=out.shape[1], offsets=_offsets(inputs))
    variant = IndexVariant(fused=fused_config_for(call) if out.is_cuda else None)
    return (
        [functools.partial(launch_index, call, TopKResult(out), variant=variant)] if variant.fused or out.is_cpu else []
    )


def two_calls(inputs: Inputs, out: Tensor) -> Launchers:
    call = inputs.call()
    scores = inputs.weights.new_empty(shape_of(call))
    score = functools.partial(dsa_indexer.score, **call._asdict(), out=scores)
    select = functools.partial(
        dsa_indexer.top_k, scores, call.seq_lens, out.shape[1],
        starts=call.starts, next_n=call.next_n, offsets=_offsets(inputs), deterministic=False, out=out,
    )  # fmt: skip
    return [_in_turn(score, select)]


def today(inputs: Inputs, out: Tensor) -> Launchers:
    """DeepGEMM's scoring, or cuDNN's for training, followed by each way of each peer's top-k."""
    scoring = next(filter(None, (adapter(inputs) for adapter in scorers.find_peers().values())), None)
    if scoring is None:
        return []
    scores = scoring.launch()[: len(out)]
    selections = [way for adapter in _selectors() for way in adapter(scores, inputs.windows, out.shape[1], out)]
    return [_in_turn(scoring.launch, select) for select in selections]


OURS: dict[str, Adapter] = {
    "ours": ours,
    "ordered": functools.partial(ours, deterministic=True),
    "two_calls": two_calls,
    "fused": fused,
}


def find_peers() -> dict[str, Adapter]:
    return {"today": today} if scorers.find_peers() and _selectors() else {}


def all_kernels() -> dict[str, Adapter]:
    return OURS | find_peers()


def _selectors() -> list[selectors.Adapter]:
    return [adapter for name, adapter in selectors.find_peers(None).items() if name in _FP32_SELECTORS]


def _offsets(inputs: Inputs) -> Tensor | None:
    return -inputs.starts if inputs.cache is None else None


def _in_turn(first: Callable[[], object], second: Callable[[], object]) -> Callable[[], object]:
    return lambda: (first(), second())
