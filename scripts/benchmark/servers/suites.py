"""The layers and steps on which the plugins are measured."""

from typing import NamedTuple

from ..score.suites import ROUNDS
from ..tasks import K, TimedSuite

SERVERS = ("vllm", "sglang")
_CONTEXTS = (32 * K, 128 * K, 512 * K)
_PREFILL_ROWS = 2 * K
_POOLED = ("glm-5.3-flash", "hy4-flash", "qwen")
_V41 = ("v4.1-halved", "v4.1-writes", "v4.1-reads")
_LAYERS = {
    "vllm": (*_POOLED, "qwen-page144", *_V41, "v4.1-reads-compact"),
    "sglang": (*_POOLED, "v4", *_V41),
}


class LayerCase(NamedTuple):
    group: str  # the layer, by its name in the server's `LAYERS`
    requests: int
    tokens: int  # new ones, of each request
    context: int  # in tokens
    changing: bool = False  # as other cases have it
    dtype: str = ""

    @property
    def name(self) -> str:
        return f"{self.group} {self.requests}x{self.tokens}x{self.context}"


def _prefills(server: str) -> list[LayerCase]:
    return [LayerCase(layer, 1, _PREFILL_ROWS, context) for layer in _LAYERS[server] for context in _CONTEXTS]


def _decodes(server: str) -> list[LayerCase]:
    """List steps of 16 requests. V4.1 has six rows for each, and the others one or, with drafts, three."""
    steps = [(layer, rows) for layer in _LAYERS[server] for rows in ((6,) if layer.startswith("v4.1") else (1, 3))]
    return [LayerCase(layer, 16, rows, context) for layer, rows in steps for context in _CONTEXTS]


# The servers run a prefill eagerly, and a decode step in a graph.
SERVER_SUITES = {
    f"{server}-{phase}": TimedSuite(cases(server), ("ours", "server"), clock, ROUNDS)  # type: ignore[arg-type]
    for server in SERVERS
    for phase, cases, clock in (("prefill", _prefills, "eager"), ("decode", _decodes, "graph"))
}
