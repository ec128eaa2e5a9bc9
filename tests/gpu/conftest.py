import os

import pytest
import torch
from stream_order import capture, hold_the_stream

from dsa_indexer.gate.cases.top_k.suite import SAMPLE
from dsa_indexer.jit import cache
from dsa_indexer.ops.top_k.launch import target_of


@pytest.fixture(scope="session")
def arch():
    return target_of(torch.device("cuda", torch.cuda.current_device())).arch


@pytest.fixture(scope="session")
def all_variants(arch):
    """Parallel workers start at different places in the list, so on a cold cache they share the compiles."""
    configs = [config for family in SAMPLE for config in family.configs(arch)]
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    first = worker * len(configs) // int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))
    for config in configs[first:] + configs[:first]:
        cache.load(config)


@pytest.fixture(params=["stream", "graph"])
def back_to_back(request):
    """Runs steps with no gap, which is when programmatic dependent launch lets a kernel start early."""

    def run(*steps):
        if request.param == "graph":
            capture(*steps).replay()
        else:
            hold_the_stream()
            for step in steps:
                step()
        torch.cuda.synchronize()

    return run
