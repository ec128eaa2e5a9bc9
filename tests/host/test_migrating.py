"""Runs the one-line equivalents in docs/migrating.md against what each library's call is documented to do."""

import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from dsa_indexer import top_k

PAGE = (Path(__file__).parents[2] / "docs/migrating.md").read_text()
EQUIVALENTS = re.findall(r"^\| `(.+)` \| `(top_k\(.+)` \|$", PAGE, re.MULTILINE)
ROWS, COLS, K, NEXT_N, PAGE_SIZE = 6, 200, 20, 2, 8


def best(scores, starts, ends, write=lambda row, position: position):
    """For each row, `write` of the k best positions, counted from the row's start, and then -1."""
    rows = []
    for row, (start, end) in enumerate(zip(starts, ends, strict=True)):
        positions = scores[row, start : max(start, end)].argsort(descending=True)[:K].tolist()
        rows.append([int(write(row, position)) for position in positions] + [-1] * (K - len(positions)))
    return rows


def slot(pages, position):
    return pages[position // PAGE_SIZE] * PAGE_SIZE + position % PAGE_SIZE


def staggered(seq_lens, next_n):
    return [length - next_n + draft + 1 for length in seq_lens.tolist() for draft in range(next_n)]


ZEROS = [0] * ROWS


class Peers:
    """The other libraries' calls, with their own arguments. Each returns its indices, even if it would write them."""

    flashinfer = SimpleNamespace(top_k=lambda scores, k: (None, best(scores, ZEROS, [COLS] * ROWS)))

    def top_k_per_row_prefill(logits, row_starts, row_ends, indices, rows, stride0, stride1, k):
        return best(logits, row_starts, row_ends)

    def top_k_per_row_decode(logits, next_n, seq_lens, indices, rows, stride0, stride1, k):
        return best(logits, ZEROS, staggered(seq_lens, next_n))

    def persistent_topk(logits, lengths, output, workspace, k, max_seq_len):
        return best(logits, ZEROS, lengths)

    cooperative_topk = persistent_topk

    def fast_topk(score, lengths, topk, row_starts):
        return best(score, row_starts, row_starts + lengths)

    def topk_transform_ragged_v2(scores, seq_lens, *, out_offsets, out_indices, row_starts):
        return best(scores, row_starts, row_starts + seq_lens, lambda row, i: i + out_offsets[row])

    def topk_transform_paged_v2(scores, seq_lens, page_tables, out, page_size, metadata, out_raw_indices=None):
        return best(scores, ZEROS, seq_lens, lambda row, i: i if page_tables is None else slot(page_tables[row], i))

    def topk_transform_bf16_small(scores, seq_lens, page_table, out, page_size):
        return best(scores, ZEROS, seq_lens, lambda row, i: slot(page_table[row], i))

    def topk_transform_packed_v2(scores, seq_lens, page_tables, out, page_size, *, row_starts, row_to_batch):
        return best(scores, row_starts, row_starts + seq_lens, lambda row, i: slot(page_tables[row_to_batch[row]], i))

    def top_k_varlen(logits, seq_lens, k, *, row_starts=None, absolute_indices=False, **decode):
        if row_starts is not None:
            ends = row_starts + seq_lens
            return best(logits, row_starts, ends, lambda row, i: i + row_starts[row] if absolute_indices else i)
        ends = [tokens // decode["compress_ratio"] for tokens in staggered(seq_lens, decode["next_n"])]
        return best(logits, ZEROS, ends, lambda row, i: slot(decode["page_table"][row // decode["next_n"]], i))

    def top_k_ragged_transform(scores, offsets, lengths, k, *, row_starts):
        return best(scores, row_starts, row_starts + lengths, lambda row, i: i + offsets[row])

    def top_k_page_table_transform(scores, table, lengths, k, batch, *, row_starts, page_table_row_starts, page_size):
        def write(row, position):
            return slot(table[batch[row], page_table_row_starts[row] :], position)

        return best(scores, row_starts, row_starts + lengths, write)


def variables(device):
    indices = {
        "starts": [0, 0, 31, 31, 90, 199],
        "ends": [1, 77, 50, 131, 200, 199],
        "lengths": [1, 77, 19, 100, 110, 0],
        "seq_lens": [200, 20, 121],
        "offsets": [0, 5, 1000, 31, 7, 3],
        "request": [2, 2, 0, 0, 0, 1],
        "first_page": [0, 1, 2, 3, 4, 5],
        "pages": torch.randperm(3 * 25).view(3, 25).tolist(),
        "row_pages": torch.randperm(ROWS * 25).view(ROWS, 25).tolist(),
        "out": [[-7] * K] * ROWS,
        "raw": [[-7] * K] * ROWS,
    }
    return {
        **{name: torch.tensor(values, dtype=torch.int32, device=device) for name, values in indices.items()},
        **dict.fromkeys(["rows", "stride0", "stride1", "workspace", "max_seq_len", "metadata"]),
        "scores": torch.rand(ROWS, COLS).argsort().float().to(device),
        "k": K,
        "next_n": NEXT_N,
        "page_size": PAGE_SIZE,
    }


def test_the_page_covers_every_call():
    peers = {name for name in vars(Peers) if not name.startswith("_")}
    assert {re.search(r"(\w+)[.(]", theirs)[1] for theirs, _ in EQUIVALENTS} == peers


@pytest.mark.parametrize(("theirs", "ours"), EQUIVALENTS, ids=[theirs.split("(")[0] for theirs, _ in EQUIVALENTS])
def test_equivalent(device, theirs, ours):
    names = {**variables(device), **vars(Peers), "top_k": top_k}
    exec(theirs if theirs.startswith("_, indices =") else f"indices = {theirs}", names)
    returned = eval(ours, names)
    actual = names["out"] if "out=out" in ours else returned
    assert actual.sort().values.tolist() == [sorted(row) for row in names["indices"]]
    if "out_columns=raw" in ours:
        raw = zip(names["row_pages"], names["raw"].tolist(), strict=True)
        assert actual.tolist() == [[slot(pages, i) if i >= 0 else -1 for i in row] for pages, row in raw]
