"""The selector alone: two groups of one block select from unordered lists, and give scores with columns."""

import torch
from selector_kernel import CAPACITY, COLS, IN_SHARED, MAX_K, Config

from dsa_indexer.gate.cases.top_k.distributions import DISTRIBUTIONS
from dsa_indexer.gate.cases.top_k.draw import TopKDraw
from dsa_indexer.jit import cache
from dsa_indexer.ops.calls import TopKCall
from dsa_indexer.ops.top_k.launch import top_k_variants
from dsa_indexer.ops.top_k.reference import top_k_reference

SIZES = [(65, 64), (IN_SHARED, 300), (IN_SHARED + 1, MAX_K), (CAPACITY, 7), (CAPACITY, MAX_K)]


def hard_lists():
    """The scores of each list, in column order, and its k."""
    draw = TopKDraw(top_k_variants("float32", MAX_K, "sm_90a"), "cpu", "selector")
    lists = [(scores, k) for n, k in SIZES for make in DISTRIBUTIONS for scores in make(draw, n, k)]
    return [*lists, (draw.bell(2), 1), (draw.bell(1), 1), (draw.bell(MAX_K), MAX_K)]


def test_two_groups_select_scores_with_columns(arch):
    lists, kernel = hard_lists(), cache.load(Config(arch))
    items = torch.full((len(lists), CAPACITY, 2), 0x7F7FFFFF, dtype=torch.int32)  # past its end, a list holds winners
    ordered = []
    for row, (scores, _) in zip(items, lists, strict=True):
        columns = torch.randint(1, COLS // CAPACITY, scores.shape).cumsum(0).int()
        ordered.append(torch.stack([scores.view(torch.int32), columns], dim=1))
        row[: len(scores)] = ordered[-1][torch.randperm(len(scores))]
    items = items.cuda()
    counts = torch.tensor([len(scores) for scores, _ in lists], dtype=torch.int32).cuda()
    ks = torch.tensor([k for _, k in lists], dtype=torch.int32).cuda()
    for ties, tie_flip in ("first", 2**31 - 1), ("last", 0):
        out = items.new_zeros(len(lists), MAX_K + 1, 2)
        kernel(items.flatten(), counts.data_ptr(), ks.data_ptr(), len(lists), tie_flip, out.data_ptr())
        for number, (found, (scores, k), pairs) in enumerate(zip(out.cpu(), lists, ordered, strict=True)):
            best = chosen(scores, k, ties)
            assert torch.equal(found[:k], pairs[best]), (number, ties)
            (last,) = set(best) - set(chosen(scores, k - 1, ties) if k > 1 else [])
            assert found[MAX_K, 0] ^ tie_flip == pairs[last, 1], (number, ties, "the cutoff")


def chosen(scores, k, ties):
    return top_k_reference(TopKCall(scores[None], None, k, deterministic=True, ties=ties)).indices[0].tolist()
