"""The scoring kernels at hand: this project's, in several forms, and the peers'."""

import functools

from torch import Tensor

import dsa_indexer
from dsa_indexer.kernels.score.config import ScoreConfig
from dsa_indexer.ops.calls import shape_of
from dsa_indexer.ops.device import target_of
from dsa_indexer.ops.score.launch import choose_score, launch_score, layout_of, score_variants

from ..kernels import list_peers
from .inputs import Inputs
from .peers import Adapter, Way, find_peers
from .suites import LIKES, Case


def ours(inputs: Inputs, allocates: bool = False) -> Way:
    """Into a buffer, as the peers write. If it `allocates`, it also writes the -inf around the windows."""
    call = inputs.call()
    out = None if allocates else inputs.weights.new_empty(shape_of(call))
    return Way(functools.partial(dsa_indexer.score, **call._asdict(), out=out), from_start=inputs.cache is not None)


def imitating(kernel: str, inputs: Inputs) -> Way:
    call = inputs.call()
    out = inputs.weights.new_empty(shape_of(call))
    config = config_of(inputs.case, kernel, target_of(out.device).arch)

    def run() -> Tensor:
        launch_score(call, out, config=config)
        return out

    return Way(run, from_start=inputs.cache is not None)


OURS: dict[str, Adapter] = {
    "ours": ours,
    "allocating": functools.partial(ours, allocates=True),
    **{kernel: functools.partial(imitating, kernel) for kernel in LIKES},
}


def all_kernels() -> dict[str, Adapter]:
    return OURS | find_peers()


def describe_peers() -> str:
    return list_peers("Scoring peers", ["deepgemm", "cudnn"], find_peers())


def config_of(case: Case, kernel: str, arch: str) -> ScoreConfig:
    """The binary that one of `OURS` needs."""
    model = case.dtype, case.dim, case.heads, layout_of(case.page_size)
    if kernel in LIKES:
        return score_variants(*model, arch, LIKES[kernel])[-1]
    return choose_score(*model, case.tokens if case.page_size else case.rows, arch)
