"""The servers' tables of pages, as the plugins hand them to `index`."""

import pytest
import torch

from dsa_indexer.integrations.servers import tables


def test_rows_name_their_request_past_empty_ones_and_padding_names_none():
    assert tables.requests_of_rows(torch.tensor([0, 2, 2, 5], dtype=torch.int32), 7).tolist() == [0, 0, 2, 2, 2, 3, 3]


@pytest.mark.parametrize(
    ("table", "expected"),
    [([[1, 2]] * 3, [0, 0, 0]), ([[1, 2], [1, 2], [1, 3], [1, 3], [1, 2]], [0, 0, 2, 2, 4]), ([[7]], [0])],
)
def test_a_run_of_equal_rows_is_named_by_its_first(table, expected):
    assert tables.first_equal_rows(torch.tensor(table)).tolist() == expected


@pytest.mark.parametrize("padding", [0, 8, 1000])
@pytest.mark.parametrize(("size", "part"), [(64, 64), (144, 16), (196, 4), (3, 1), (512, 256)])
def test_even_pages_hold_the_same_keys_in_the_same_order(size, part, padding):
    keys = torch.randn(5, size * 8 + padding)[:, : size * 8].unflatten(1, (size, 8))
    table = torch.tensor([[4, 0, 2], [1, 3, 3]], dtype=torch.int32)
    parts, entries = tables.in_even_pages(keys, table)
    assert parts.shape[1] == part and parts.data_ptr() == keys.data_ptr()
    assert torch.equal(parts[entries].flatten(1, 2), keys[table].flatten(1, 2))
