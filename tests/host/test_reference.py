"""The torch reference against the contract, spelled out row by row in plain Python."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import dsa_indexer
from dsa_indexer import top_k
from dsa_indexer.ops.calls import TopKCall
from dsa_indexer.ops.top_k import reference
from dsa_indexer.ops.top_k.reference import order_keys, top_k_reference

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
AWKWARD = [0.0, -0.0, 1.0, -1.0, 1e-45, 6e-8, -7e4, -3.4e38, math.inf, -math.inf, math.nan, -math.nan]


def rank(score):
    return (1, 0, 0) if math.isnan(score) else (0, score, math.copysign(1, score))


def naive_window(call, row):
    cols = call.scores.shape[1]
    if call.seq_lens is None:
        end = cols
    elif call.seq_lens.dim() == 2:
        end = call.seq_lens.flatten().tolist()[row] // call.compress_ratio
    else:
        length = call.seq_lens.tolist()[row // call.next_n]
        end = (length - call.next_n + row % call.next_n + 1) // call.compress_ratio
    start = 0 if call.starts is None else call.starts.tolist()[row]
    return range(max(start, 0), min(end, cols))


def naive_location(call, row, column):
    position = column + (0 if call.offsets is None else call.offsets.tolist()[row])
    if call.page_table is not None:
        pages = call.page_table.tolist()[row // (len(call.scores) // len(call.page_table))]
        page, within = divmod(position, call.page_size)
        position = pages[page] * call.page_size + within if 0 <= page < len(pages) else -1
    return position if 0 <= position < 2**31 else -1


def assert_matches_naive(call, result):
    assert result.indices.shape == result.values.shape == (len(call.scores), call.k)
    assert (result.indices.dtype, result.values.dtype) == (torch.int32, call.scores.dtype)
    assert result.counts.dtype == torch.int32
    for row, scores in enumerate(call.scores.tolist()):
        preference = -1 if call.ties == "first" else 1
        best_first = sorted(((rank(scores[c]), preference * c, c) for c in naive_window(call, row)), reverse=True)
        chosen = sorted(column for *_, column in best_first[: call.k])
        padding = call.k - len(chosen)
        assert result.indices[row].tolist() == [naive_location(call, row, c) for c in chosen] + [-1] * padding
        expected_values = [scores[c] for c in chosen] + [-math.inf] * padding
        assert list(map(rank, result.values[row].tolist())) == list(map(rank, expected_values))
        assert result.counts[row] == len(chosen)


@st.composite
def integers(draw, shape, low, high, extremes=False):
    dtype = draw(st.sampled_from([torch.int32, torch.int64]))
    entries = st.integers(low, high)
    if extremes:
        wraps_to_three = [2**32 + 3] if dtype == torch.int64 else []
        limits = st.sampled_from([torch.iinfo(dtype).min, torch.iinfo(dtype).max, *wraps_to_three])
        entries = st.integers(0, 7).flatmap(lambda roll, usual=entries: limits if roll == 7 else usual)
    size = math.prod(shape)
    return torch.tensor(draw(st.lists(entries, min_size=size, max_size=size)), dtype=dtype).view(shape)


@st.composite
def score_matrices(draw, rows, cols):
    """A view at any offset, with rows that are padded, overlap or coincide, and perhaps a column stride."""
    offset, row_stride, col_stride = draw(st.integers(0, 7)), draw(st.integers(0, 30)), draw(st.integers(1, 2))
    palette = draw(st.lists(st.sampled_from(AWKWARD) | st.floats(-4, 4), min_size=1, max_size=30))
    pool = draw(st.randoms(use_true_random=True)).choices(palette, k=offset + rows * row_stride + cols * col_stride)
    storage = torch.tensor(pool).to(draw(st.sampled_from(DTYPES)))
    return storage.as_strided((rows, cols), (row_stride, col_stride), offset)


@st.composite
def calls(draw):
    batch, next_n = draw(st.sampled_from([2, 3, 1, 0])), draw(st.integers(1, 3))
    rows, cols, ratio = batch * next_n, draw(st.sampled_from([20, 13, 5, 1, 0])), draw(st.sampled_from([1, 4]))
    lengths = [integers(shape, -2, (cols + 3) * ratio, extremes=True) for shape in [(batch,), (batch, next_n)]]
    tables = [integers((requests, draw(st.integers(0, 8))), 0, 99) for requests in (batch, rows)]
    page_table = draw(st.one_of(st.none(), *tables))
    return TopKCall(
        scores=draw(score_matrices(rows, cols)),
        seq_lens=draw(st.one_of(*lengths, st.none())),
        k=draw(st.integers(1, 6) | st.integers(1, 24)),
        starts=draw(st.none() | integers((rows,), -2, cols // 2 + 1, extremes=True)),
        next_n=next_n,
        compress_ratio=ratio,
        deterministic=True,
        ties=draw(st.sampled_from(["first", "last"])),
        offsets=draw(st.none() | integers((rows,), -5, 9)),
        page_table=page_table,
        page_size=None if page_table is None else draw(st.integers(1, 5)),
    )


@settings(max_examples=600, derandomize=True, deadline=None, database=None)
@given(calls())
def test_every_keyword_matches_a_naive_sort(call):
    assert_matches_naive(call, top_k(**call._asdict(), return_values=True, return_counts=True))


@pytest.mark.parametrize("lengths", [[5, 17], [12, 1, 9], [3, 20, 7, 11]])
def test_packed_requests_of_unequal_length(lengths):
    """A reference that sizes a per-request array by the packed batch of 1 fails here, and only now and then."""
    firsts = [sum(lengths[:request]) for request in range(len(lengths))]
    starts = torch.tensor(firsts).repeat_interleave(torch.tensor(lengths))
    tokens = sum(lengths)
    for _ in range(30):
        call = TopKCall(torch.randn(tokens, tokens), torch.arange(1, tokens + 1), 8, starts, offsets=-starts)
        assert_matches_naive(call, top_k_reference(call))


def test_rows_are_the_same_across_chunks(monkeypatch):
    monkeypatch.setattr(reference, "_CHUNK_SCORES", 100)
    call = TopKCall(torch.randn(11, 30).round(), torch.randint(0, 31, (11,)), 7, torch.randint(0, 5, (11,)))
    assert_matches_naive(call, top_k_reference(call))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_16_bit_score_has_its_rank(dtype):
    scores = torch.arange(-(2**15), 2**15).short().view(dtype)
    keys, ranks = order_keys(scores).tolist(), list(map(rank, scores.tolist()))
    assert sorted(range(2**16), key=keys.__getitem__) == sorted(range(2**16), key=ranks.__getitem__)
    assert len(set(keys)) == len(set(ranks))


@pytest.mark.parametrize("dtype", DTYPES)
def test_values_keep_the_payload_of_a_nan(dtype):
    integer = torch.int32 if dtype == torch.float32 else torch.int16
    infinity = torch.tensor([[math.inf, -math.inf] * 20], dtype=dtype).view(integer)
    bits = infinity + torch.arange(1, 41, dtype=integer)
    assert torch.equal(top_k(bits.view(dtype), None, 40, return_values=True).values.view(integer), bits)


@pytest.mark.parametrize(
    ("placing", "expected"),
    [
        ({"page_table": [[1, -1]], "page_size": 4}, [4, 5, 6, 7, -1, -1, -1, -1]),
        ({"page_table": [[2**29]], "page_size": 8}, [-1] * 8),
        ({"page_table": [[2**32 + 1, 2**29 - 1]], "page_size": 4}, [-1] * 4 + [2**31 - 4 + i for i in range(4)]),
        ({"offsets": [2**31 - 2]}, [2**31 - 2, 2**31 - 1, *[-1] * 6]),
        ({"offsets": [-6]}, [*[-1] * 6, 0, 1]),
        ({"offsets": [2**32]}, [-1] * 8),
    ],
)
def test_a_slot_that_is_negative_or_beyond_int32_is_padding(placing, expected, device):
    options = {name: torch.tensor(x, device=device) if isinstance(x, list) else x for name, x in placing.items()}
    assert dsa_indexer.top_k(torch.zeros(1, 8, device=device), None, 8, **options).indices.tolist() == [expected]
