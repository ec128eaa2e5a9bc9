import os
import subprocess
import sys

import pytest
import torch

from dsa_indexer import top_k
from dsa_indexer.ops.calls import TopKCall
from dsa_indexer.ops.top_k.reference import find_top_k_fault

# A child cannot use CUDA if its parent so much as initialised the driver.
FIRST_CALL_AFTER_FORK = """
import multiprocessing
import torch
import dsa_indexer, dsa_indexer.compat.cudnn, dsa_indexer.distributed, dsa_indexer.integrations.transformers

def select_on_the_gpu():
    assert torch.equal(dsa_indexer.top_k(scores.cuda(), None, 512, deterministic=True).indices.cpu(), expected)

scores = torch.randn(4, 2000)
expected = dsa_indexer.top_k(scores, None, 512).indices
assert not torch.cuda.is_initialized()
child = multiprocessing.get_context("fork").Process(target=select_on_the_gpu)
child.start()
child.join()
raise SystemExit(child.exitcode)
"""


def test_import_starts_no_context_so_a_forked_child_can():
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", FIRST_CALL_AFTER_FORK], env=environment, check=True, timeout=300)


def test_a_tensor_on_another_device_leaves_the_current_one_as_found():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    for current, other in (0, 1), (1, 0):
        with torch.cuda.device(current):
            call = TopKCall(torch.randn(4, 2000, device=f"cuda:{other}"), None, 512)
            result = top_k(**call._asdict())
            assert (torch.cuda.current_device(), result.indices.device.index) == (current, other)
            assert find_top_k_fault(call, result) is None


def test_lengths_left_on_the_host_are_refused():
    with pytest.raises(ValueError, match=r"seq_lens must be on cuda:\d+ .*, got cpu"):
        top_k(torch.randn(4, 2000, device="cuda"), torch.full((4,), 1500), 512)
