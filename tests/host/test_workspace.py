"""A caller's scratch, through `top_k` and through the cuDNN drop-in."""

import pytest
import torch

from dsa_indexer import top_k
from dsa_indexer.compat.cudnn import IndexerTopK

ROWS, COLS, K = 3, 80_000, 512  # rows too long for shared memory
BYTES = 32 * 2**20


def memory(size, device, dtype=torch.uint8):
    return torch.full((size,), 77, dtype=dtype, device=device)


def allocations():
    return torch.cuda.memory_stats()["allocation.all.allocated"]


def planned(device, cols=COLS):
    scores, lengths = torch.randn(ROWS, cols, device=device), torch.full((ROWS,), cols, device=device).int()
    plan = IndexerTopK(scores, lengths, K, return_val=False)
    plan.compile()
    return plan, scores, lengths, lengths.new_zeros(ROWS, K)


@pytest.mark.parametrize("backend", [None, "aot_eager"])
@pytest.mark.parametrize("gradients", [False, True])
def test_a_workspace_changes_no_result(device, backend, gradients):
    def select(scores, workspace):
        return top_k(scores, None, K, return_values=True, workspace=workspace)[:2]

    torch.compiler.reset()
    scores = torch.randn(ROWS, COLS, device=device, requires_grad=gradients)
    function = torch.compile(select, backend=backend, fullgraph=True) if backend else select
    torch.testing.assert_close(function(scores, memory(BYTES, device)), select(scores, None), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("workspace", "error", "message"),
    [
        (bytearray(16), TypeError, "workspace must be a torch.Tensor"),
        (memory(16, "cpu", torch.int32), TypeError, "workspace must have dtype torch.uint8"),
        (memory(16, "meta"), ValueError, "workspace must be on cpu"),
        (memory(32, "cpu")[::2], ValueError, "workspace must be contiguous"),
        (memory(32, "cpu")[4:], ValueError, "workspace must start on 16 bytes"),
    ],
)
def test_a_bad_workspace_is_refused(workspace, error, message):
    with pytest.raises(error, match=message):
        top_k(torch.zeros(1, 8), None, 2, workspace=workspace)


@pytest.mark.gpu
def test_a_small_workspace_is_refused_with_the_size_that_is_needed():
    with pytest.raises(ValueError, match=f"workspace must have {BYTES} bytes"):
        top_k(torch.zeros(ROWS, COLS, device="cuda"), None, K, workspace=memory(1024, "cuda"))


@pytest.mark.gpu
@pytest.mark.parametrize("cols", [1000, COLS])
def test_the_drop_in_allocates_nothing(cols):
    plan, scores, lengths, out = planned("cuda", cols)
    workspace = memory(plan.scratch_workspace_bytes(), "cuda")
    before = allocations()
    plan.execute(scores, lengths, out_indices=out, workspace=workspace)
    assert allocations() == before
    assert torch.equal(out, top_k(scores, lengths, K).indices)


def test_the_drop_in_hands_its_workspace_on(device):
    plan, scores, lengths, out = planned(device)
    workspace = memory(BYTES, device)
    plan.execute(scores, lengths, out_indices=out, workspace=workspace)
    assert workspace._version == 1


def test_the_drop_in_does_without_a_workspace_that_cannot_serve(device):
    plan, scores, lengths, out = planned(device)
    expected, misaligned = top_k(scores, lengths, K).indices, memory(BYTES + 1, device)[1:]
    for workspace in None, memory(0, device), memory(1, device), memory(8, device, torch.float32), misaligned:
        plan.execute(scores, lengths, out_indices=out.zero_(), workspace=workspace)
        assert torch.equal(out, expected)
