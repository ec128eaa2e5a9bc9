"""The checker catches each kind of wrong answer, and none of the answers that the contract leaves free."""

import math

import pytest
import torch

from dsa_indexer.ops.calls import TopKCall
from dsa_indexer.ops.results import TopKResult
from dsa_indexer.ops.top_k import reference
from dsa_indexer.ops.top_k.reference import find_top_k_fault, gather_values, locate, top_k_reference

INF, NAN = math.inf, math.nan
SCORES = torch.tensor(
    [
        [1, 6, 2, 5, 3, 4, NAN, INF],
        [9, 1, 8, 5, 5, 0, 5, INF],  # the window is [1, 7), with three scores tied for two slots
        [3, -INF, 7, 7, 7, 7, 7, 7],  # a short window that holds a real -inf
        [NAN, -0.0, 0.0, -NAN, -1, -1, 0, 0],
        [1, 1, 1, 1, 1, 1, 1, 1],  # an empty window
    ]
)
PLAIN = TopKCall(SCORES, torch.tensor([6, 7, 2, 5, 0]), 3, starts=torch.tensor([0, 1, 0, 0, 0]))
SHIFTED = PLAIN._replace(offsets=torch.tensor([10, 20, 30, 40, 50]))
PAGED = PLAIN._replace(page_table=torch.arange(20).flip(0).view(5, 4), page_size=2)
every_output = pytest.mark.parametrize("call", [PLAIN, SHIFTED, PAGED], ids=["plain", "shifted", "paged"])

LEGAL = {"another order": (0, [5, 1, 3]), "another tie": (1, [6, 2, 4]), "the other zero": (3, [0, 1, 3])}
WRONG = {
    "a smaller score": (0, [1, 3, 4], "the chosen scores are not the largest"),
    "a tie in place of a larger score": (1, [3, 4, 6], "the chosen scores are not the largest"),
    "a NaN left out": (3, [0, 1, 2], "the chosen scores are not the largest"),
    "a tie taken twice": (1, [2, 3, 3], "a column is chosen twice"),
    "a column before the start": (1, [0, 2, 3], "a valid slot holds no column of the window"),
    "a column past the end": (1, [2, 3, 7], "a valid slot holds no column of the window"),
    "padding in place of -inf": (2, [0, -1, -1], "a valid slot holds no column of the window"),
    "padding first": (2, [-1, 0, 1], "a slot past the window's length is not -1"),
    "a column in the padding": (2, [0, 1, 2], "a slot past the window's length is not -1"),
    "a column in an empty row": (4, [0, -1, -1], "a slot past the window's length is not -1"),
}


def answer(call, *changes):
    """The right answer, but for rows that choose the given columns instead."""
    columns, _, counts = top_k_reference(call._replace(offsets=None, page_table=None, page_size=None))
    for row, chosen in changes:
        columns[row] = torch.tensor(chosen)
    return TopKResult(locate(call, columns), gather_values(call.scores, columns), counts)


@every_output
@pytest.mark.parametrize("deterministic", [False, True])
def test_the_reference_passes(call, deterministic):
    assert find_top_k_fault(call._replace(deterministic=deterministic), top_k_reference(call)) is None


@every_output
@pytest.mark.parametrize("variation", LEGAL)
def test_free_choices_pass_unless_the_call_is_deterministic(call, variation):
    result = answer(call, LEGAL[variation])
    assert find_top_k_fault(call, result) is None
    assert find_top_k_fault(call, TopKResult(result.indices)) is None
    fault = find_top_k_fault(call._replace(deterministic=True), result)
    assert fault == (LEGAL[variation][0], "the slots differ from the deterministic answer")


@every_output
@pytest.mark.parametrize("mistake", WRONG)
def test_wrong_columns_are_caught(call, mistake):
    row, columns, reason = WRONG[mistake]
    result = answer(call, (row, columns))
    for fault in find_top_k_fault(call, result), find_top_k_fault(call, TopKResult(result.indices)):
        assert fault.row == row
        assert call is not PLAIN or fault.reason == reason


@every_output
@pytest.mark.parametrize("poison", [-2, 2**31 - 1, -(2**31)])
@pytest.mark.parametrize("row", [0, 2])
def test_an_unwritten_slot_is_caught(call, poison, row):
    result = answer(call)
    result.indices[row, 2] = poison
    assert find_top_k_fault(call, result).row == row


@every_output
@pytest.mark.parametrize("changes", [[], [LEGAL["another tie"]]], ids=["same ties", "other ties"])
@pytest.mark.parametrize(("row", "slot", "value"), [(0, 0, 6.0000005), (1, 1, NAN), (2, 2, -3.4e38), (3, 1, -0.0)])
def test_a_wrong_value_is_caught(call, changes, row, slot, value):
    result = answer(call, *changes)
    result.values[row, slot] = value
    assert find_top_k_fault(call, result).row == row


@every_output
def test_values_in_another_order_than_their_slots_are_caught(call):
    result = answer(call)
    assert find_top_k_fault(call, result._replace(values=result.values.flip(1))) == (
        0,
        "a value is not its column's score",
    )


@every_output
def test_a_wrong_count_is_caught(call):
    result = answer(call)
    result.counts[2] = 3
    assert str(find_top_k_fault(call, result)) == "row 2: the count is not the number of valid slots"


@every_output
def test_the_first_wrong_row_is_reported(call):
    result = answer(call, LEGAL["another tie"], WRONG["padding in place of -inf"][:2], (4, [0, 1, 2]))
    assert find_top_k_fault(call, result).row == 2


@pytest.mark.parametrize("call", [SHIFTED, PAGED])
def test_untranslated_columns_are_caught(call):
    assert find_top_k_fault(call, answer(PLAIN)).row == 0


def test_a_wrong_shape_is_caught():
    assert (
        find_top_k_fault(PLAIN, TopKResult(answer(PLAIN).indices[:, :1])).reason
        == "indices has shape [5, 1], not [5, 3]"
    )


@pytest.mark.parametrize("shape", [(0, 8), (3, 0)])
def test_empty_scores_pass(shape):
    call = TopKCall(torch.zeros(shape), None, 2)
    assert find_top_k_fault(call, top_k_reference(call)) is None


@every_output
@pytest.mark.parametrize("chunk", [3, 16], ids=["part of a row", "two rows"])
def test_chunks_change_no_answer_and_no_fault(call, chunk, monkeypatch):
    results = [answer(call, change[:2]) for change in (*LEGAL.values(), *WRONG.values())]
    expected, faults = top_k_reference(call), [find_top_k_fault(call, result) for result in results]
    monkeypatch.setattr(reference, "_CHUNK_SCORES", chunk)
    torch.testing.assert_close(top_k_reference(call), expected, rtol=0, atol=0, equal_nan=True)
    assert [find_top_k_fault(call, result) for result in results] == faults
