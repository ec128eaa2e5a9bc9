"""The operators that the gate checks."""

from dsa_indexer.gate.index import runner as index
from dsa_indexer.gate.score import runner as score
from dsa_indexer.gate.top_k import runner as top_k

SUITES = {"top_k": top_k.SUITE, "score": score.SUITE, "index": index.SUITE}
