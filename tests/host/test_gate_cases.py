"""The gate's cases on the CPU: they are what they claim to be, and the reference agrees with a naive sort on them."""

import dataclasses
import re

import numpy as np
import pytest
import torch

from dsa_indexer import top_k
from dsa_indexer.gate.cases.top_k import suite
from dsa_indexer.gate.cases.top_k.draw import TopKDraw
from dsa_indexer.gate.cases.top_k.suite import CASES, FAMILIES, SAMPLE, TopKFamily
from dsa_indexer.gate.runner import describe, run_case, sanitize_case
from dsa_indexer.gate.suite import Trial
from dsa_indexer.kernels.top_k.config import ITEM_BYTES
from dsa_indexer.ops.paging import table_rows
from dsa_indexer.ops.top_k.api import TOP_K
from dsa_indexer.ops.top_k.launch import shrunken_top_k, top_k_variants
from dsa_indexer.ops.top_k.reference import fill_reference, top_k_outputs

BY_NAME = {case.name: case for case in CASES}


def small_configs(dtype):
    return [dataclasses.replace(shrunken_top_k(top_k_variants(dtype, 1, "sm_90a")[0]), max_k=64)]


def calls_of(name, dtype="float32"):
    built = BY_NAME[name].build(TopKDraw(small_configs(dtype), "cpu", name))
    return [each.forms[0].call if isinstance(each, Trial) else each for each in built]


def faults_of(name, dtype="float32"):
    return run_case(TopKFamily(dtype, 64), BY_NAME[name], small_configs(dtype), "cpu")


def launching(monkeypatch, kernel):
    """Send every launch to `kernel(call, result, config, sms)`."""
    monkeypatch.setattr(suite, "launch_top_k", kernel)
    monkeypatch.setattr(suite, "TOP_K", TOP_K._replace(run=lambda *arguments: kernel(*arguments, None)))


def naive_windows(call):
    rows, cols = call.scores.shape
    starts = [0] * rows if call.starts is None else call.starts.tolist()
    if call.seq_lens is None:
        ends = [cols] * rows
    else:
        stagger = range(1 - call.next_n, 1) if call.seq_lens.shape[1:] in ((), (1,)) else [0]
        ends = [(n + back) // call.compress_ratio for n in call.seq_lens.flatten().tolist() for back in stagger]
    if call.relative in ("lengths", "both"):
        ends = [max(start, 0) + length for start, length in zip(starts, ends, strict=True)]
    return [(max(start, 0), max(min(end, cols), 0)) for start, end in zip(starts, ends, strict=True)]


def naive_columns(scores, start, end, k, ties):
    window = scores[start:end]
    columns, nan = np.arange(len(window)), np.isnan(window)
    keys = (-columns if ties == "first" else columns, ~np.signbit(window) | nan, np.where(nan, 0, window), nan)
    return [start + column for column in sorted(np.lexsort(keys)[-k:].tolist())]


def naive_slots(call, row, columns):
    offset = 0 if call.offsets is None else int(call.offsets[row])
    if call.relative in ("indices", "both") and call.starts is not None:
        offset -= max(int(call.starts[row]), 0)
    if call.drop_masked:
        columns = [column for column in columns if call.scores[row, column] != -torch.inf]
    slots = [column + offset for column in columns]
    if call.page_table is not None:
        requests = range(len(call.page_table)) if call.requests is None else call.requests.tolist()
        request, size = requests[row * len(requests) // len(call.scores)], call.page_size
        pages = call.page_table[request].tolist() if 0 <= request < len(call.page_table) else []
        slots = [pages[p // size] * size + p % size if 0 <= p < len(pages) * size else -1 for p in slots]
    slots = [slot if 0 <= slot < 2**31 else -1 for slot in slots]
    return slots + [-1] * (call.k - len(slots))


@pytest.mark.parametrize(
    ("name", "dtype"),
    [(case.name, dtype) for case in CASES for dtype in [*(case.dtypes or ITEM_BYTES)][: None if case.sanitized else 1]],
)
def test_reference_agrees_with_a_naive_sort(name, dtype):
    calls = calls_of(name, dtype)
    assert calls
    for call in calls:
        assert call.scores.dtype == getattr(torch, dtype) and call.k <= 64
        scores = call.scores.float().numpy()
        expected = [
            naive_slots(call, row, naive_columns(scores[row], *window, call.k, call.ties))
            for row, window in enumerate(naive_windows(call))
        ]
        assert top_k(**call._asdict()).indices.tolist() == expected, describe(call)


def test_rows_reach_both_paths_of_every_variant():
    for family in FAMILIES:
        configs = family.configs("sm_90a")
        lengths = TopKDraw(configs, "cpu", "").row_lengths(family.max_k)
        for config in configs:
            assert max(lengths) > config.resident_capacity
            assert config.resident_capacity - 3 <= family.max_k or min(lengths) <= config.resident_capacity


def test_everything_outside_a_window_would_win():
    for call in calls_of("ordinary") + calls_of("unaligned_windows"):
        for row, (start, end) in zip(call.scores, naive_windows(call), strict=True):
            assert not (torch.cat([row[:start], row[end:]]) < 1e38).any()


def test_cases_are_seeded():
    first, second = (calls_of("ordinary")[1].scores.view(torch.int32) for _ in range(2))
    assert torch.equal(first, second)


def test_a_right_kernel_passes():
    assert faults_of("speculative_decode", "bfloat16") == []


def ignores_lengths(call, result, run):
    run(call._replace(seq_lens=None), result)


def writes_nothing(call, result, run):
    pass


def stores_before_the_output(call, result, run):
    run(call, result)
    result.indices.as_strided((1,), (1,), result.indices.storage_offset() - 1).fill_(0)


def prefers_the_wrong_ties(call, result, run):
    run(call._replace(ties="first"), result)


@pytest.mark.parametrize("kernel", [ignores_lengths, writes_nothing, stores_before_the_output, prefers_the_wrong_ties])
def test_a_wrong_kernel_fails(kernel, monkeypatch):
    launching(monkeypatch, lambda call, result, *_: kernel(call, result, fill_reference))
    faults = faults_of("zero_plateau")
    assert faults and all(small_configs("float32")[0].label in fault for fault in faults)


def ignores(**neutral):
    return lambda call, result, run: run(call._replace(**neutral), result)


def trusts_requests(call, result, run):
    run(call._replace(requests=call.requests % max(len(call.page_table), 1)), result)


def drops_in_place(call, result, run):
    values = call.scores.new_empty(result.indices.shape)
    run(call._replace(drop_masked=False), result._replace(values=values))
    result.indices[values.isneginf()] = -1


def swaps_plain_columns(call, result, run):
    run(call, result)
    if result.columns is not None:
        result.columns[:, :2] = result.columns[:, :2].flip(1)


@pytest.mark.parametrize(
    ("name", "kernel"),
    [
        ("option_requests", trusts_requests),
        ("option_relative", ignores(relative="lengths")),
        ("option_relative", ignores(relative="indices")),
        ("option_masked", ignores(drop_masked=False)),
        ("option_masked", drops_in_place),
        ("option_mix", swaps_plain_columns),
    ],
)
def test_a_kernel_with_a_wrong_option_fails(name, kernel, monkeypatch):
    assert faults_of(name) == []
    launching(monkeypatch, lambda call, result, *_: kernel(call, result, fill_reference))
    assert faults_of(name)


def wrapping(when):
    """A kernel that computes the slots in 32 bits, but only in the calls and rows that `when` picks."""

    def kernel(call, result, *_):
        fill_reference(call, result)
        columns = top_k_outputs(call).columns.long()
        slots = columns if call.offsets is None else columns + call.offsets[:, None]
        valid = columns >= 0
        if call.page_table is not None:
            rows = table_rows(call.page_table, call.requests, len(columns))[:, None]
            entries, places = slots // call.page_size, slots % call.page_size
            valid &= (rows >= 0) & (entries >= 0) & (entries < call.page_table.shape[1])
            slots = call.page_table[rows, entries * valid].long() * call.page_size + places
        slots = slots.int()
        padded = columns[:, -1:] < 0
        result.indices.copy_(slots.where(valid & when(call, result, padded, slots), result.indices))

    return kernel


def has_fast_path(call, result):
    aligned = call.k % 4 == 0 and result.indices.data_ptr() % 16 == 0
    return aligned and call.page_size == 64 and call.page_table.dtype == torch.int32


WRAPPING = {
    "to a negative slot": lambda call, result, padded, slots: slots < -1,
    "to a slot that looks valid": lambda call, result, padded, slots: slots >= 0,
    "in full rows on the fast path": lambda call, result, padded, slots: ~padded & has_fast_path(call, result),
    "in padded rows": lambda call, result, padded, slots: padded,
    "for an odd k": lambda call, *_: call.k % 4 != 0,
    "into misaligned rows": lambda call, result, *_: result.indices.data_ptr() % 16 != 0,
    "for pages of 48": lambda call, *_: call.page_size == 48,
    "with relative indices": lambda call, *_: call.relative is not None,
    "with requests": lambda call, *_: call.requests is not None,
    "with plain columns": lambda call, result, *_: result.columns is not None,
}


@pytest.mark.parametrize("when", WRAPPING.values(), ids=WRAPPING)
def test_a_page_that_wraps_fails(when, monkeypatch):
    launching(monkeypatch, wrapping(when))
    assert faults_of("wrapping_pages")


@pytest.mark.parametrize("name", [name for name in WRAPPING if not re.search("fast|48|requests", name)])
def test_an_offset_that_wraps_fails(name, monkeypatch):
    launching(monkeypatch, wrapping(WRAPPING[name]))
    assert faults_of("wrapping_offsets")


@pytest.mark.parametrize(("name", "argument"), [("wrapping_pages", "page_table"), ("wrapping_offsets", "offsets")])
def test_reading_only_the_low_half_fails(name, argument, monkeypatch):
    launching(monkeypatch, wrapping(lambda *_: False))
    assert faults_of(name) == []

    def low_half(call, result, *_):
        fill_reference(call._replace(**{argument: getattr(call, argument).int()}), result)

    launching(monkeypatch, low_half)
    assert faults_of(name)


@pytest.mark.parametrize("case", [case for case in CASES if case.sanitized], ids=lambda case: case.name)
def test_sanitized_calls_keep_their_layout_and_have_exact_outputs(case, monkeypatch):
    seen = []
    launching(monkeypatch, lambda call, result, *_: seen.append((call, result)))
    sanitize_case(SAMPLE[0], case, SAMPLE[0].configs("sm_90a")[:1], "cpu", "memcheck")
    assert 1 <= len(seen) <= case.sanitized
    if case.name == "ordinary":
        call, result = seen[1]
        assert call.scores.stride(0) % 2 and call.scores.storage_offset()
        assert result.indices.untyped_storage().nbytes() == result.indices.nbytes


def test_racecheck_sees_small_calls_on_every_variant_and_large_ones_on_one(monkeypatch):
    configs = SAMPLE[0].configs("sm_90a")
    seen = []
    launching(monkeypatch, lambda call, result, config, sms: seen.append((config, sms)))
    sanitize_case(SAMPLE[0], BY_NAME["fp16_overflow"], configs, "cpu", "racecheck")
    assert seen == [(configs[0], None)]
    seen.clear()
    sanitize_case(SAMPLE[0], BY_NAME["degenerate_shapes"], configs, "cpu", "racecheck")
    assert {config for config, _ in seen} == set(configs)
    assert {config for config, sms in seen if sms} == set(map(shrunken_top_k, configs))
