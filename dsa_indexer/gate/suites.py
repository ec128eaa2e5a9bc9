"""The operators that the gate checks."""

from dsa_indexer.gate import runner

SUITES = {"top_k": runner.SUITE}
