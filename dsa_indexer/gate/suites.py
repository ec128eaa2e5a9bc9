"""The operators that the gate checks."""

from dsa_indexer.gate.top_k import runner

SUITES = {"top_k": runner.SUITE}
