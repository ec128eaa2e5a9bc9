"""The scorer's plan and launch without a GPU: the configs, the grid, and the arguments that go by position."""

import inspect
import itertools
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dsa_indexer.kernels.archs import ARCHS, DRIVER_SHARED_BYTES
from dsa_indexer.kernels.score import entry
from dsa_indexer.kernels.score.config import DIMS, FP8, KEY_ITEM_BYTES, MAX_HEADS
from dsa_indexer.kernels.top_k.config import MAX_COLS
from dsa_indexer.ops.calls import ScoreCall
from dsa_indexer.ops.score import launch
from dsa_indexer.ops.score.api import PAGE_SIZES
from dsa_indexer.ops.score.launch import (
    MAX_SCORE_ROWS,
    ScoreGrid,
    choose_score,
    is_extended,
    launch_score,
    layout_of,
    score_grid,
    score_variants,
)

LAYOUTS = ("packed", "paged", "small_pages")
MODELS = list(itertools.product(KEY_ITEM_BYTES, DIMS, range(1, MAX_HEADS + 1)))
GRID = ScoreGrid(*range(1001, 1001 + len(ScoreGrid._fields)))


@pytest.mark.parametrize("arch", ARCHS)
def test_every_model_fits_with_at_most_three_binaries(arch):
    for model, page_layout in itertools.product(MODELS, LAYOUTS[1:]):
        configs = [config for layout in ("packed", page_layout) for config in score_variants(*model, layout, arch)]
        assert len({config.label for config in configs}) == len(configs) <= 3
        for config in configs:
            assert config.shared_bytes + DRIVER_SHARED_BYTES <= ARCHS[arch].shared_per_sm
            assert config.heads // 2 < model[2] <= config.heads, "a padded head repeats one of the first half"
            assert (config.mma == "wgmma") == (arch == "sm_90a")


@pytest.mark.parametrize(
    ("like", "mma"), [("sm_80", "mma_sync_widened"), ("sm_89", "mma_sync"), ("sm_100a", "mma_sync_widened")]
)
def test_hopper_can_build_the_products_of_other_gpus(like, mma):
    (config,) = score_variants(FP8, 128, 64, "paged", "sm_90a", like)
    assert (config.arch, config.mma, config.limits) == ("sm_90a", mma, ARCHS[like])


def test_a_tile_never_crosses_a_page_that_tma_reads():
    for size in PAGE_SIZES:
        for config in score_variants(FP8, 128, 64, layout_of(size), "sm_90a"):
            assert config.uses_tma == (size >= config.tile_keys)


def up_to(limit):
    return st.integers(0, limit.bit_length() - 1).flatmap(lambda bits: st.integers(-(-(2**bits) // 2), 2**bits))


@settings(max_examples=500, deadline=None, derandomize=True)
@given(
    st.sampled_from(MODELS), st.sampled_from(LAYOUTS), st.sampled_from(list(ARCHS)),
    up_to(MAX_SCORE_ROWS), up_to(MAX_SCORE_ROWS), up_to(MAX_COLS), st.integers(1, 200),
)  # fmt: skip
def test_any_shape_gets_a_legal_grid(model, layout, arch, per_request, requests, cols, sms):
    # At most 2^40 scores, which is 4 TiB. Only far beyond that would there be too many waves.
    per_request = min(per_request, 2**40 // cols)
    rows = per_request * min(requests, min(MAX_SCORE_ROWS, 2**40 // cols) // per_request)
    config = choose_score(*model, layout, per_request, arch)
    grid = score_grid(config, rows, per_request, cols, sms)
    assert config in score_variants(*model, layout, arch)
    assert grid.query_tiles in (1, 2, 4) and config.warpgroups % grid.query_tiles == 0
    assert 0 < grid.stages <= config.max_stages and grid.stages % config.warpgroups == 0
    assert grid.stages * config.key_tile_bytes + grid.query_tiles * config.query_tile_bytes <= config.arena_bytes

    tile_rows = grid.query_tiles * config.query_tile_rows
    assert (grid.row_tiles_per_request - 1) * tile_rows < per_request <= grid.row_tiles_per_request * tile_rows
    assert grid.row_tiles == rows // per_request * grid.row_tiles_per_request <= grid.waves * grid.row_tiles_per_wave
    assert grid.row_tiles_per_wave <= config.max_items and grid.waves * grid.blocks_per_wave < 2**31
    assert grid.row_tiles_per_wave * (-(-cols // config.tile_keys) + grid.item_cost) + sms < 2**31


@pytest.fixture
def passed(monkeypatch):
    """Runs `launch` up to the binary, and gives what it passes by the names of `entry.unpack`."""
    calls = []
    planned = SimpleNamespace(grid=GRID, kernel=lambda *arguments: calls.append(arguments))
    monkeypatch.setattr(launch, "_plan", lambda *_: planned)

    def run(call, out, **options):
        launch_score(call, out, **options)
        tensor, *ints = calls.pop()
        assert tensor is out
        arguments = inspect.signature(entry.unpack).bind("config", *ints).arguments
        return {name: value for name, value in arguments.items() if name != "config"}

    return run


def strided(shape, strides, dtype):
    return torch.empty_strided(shape, strides, dtype=dtype)


@pytest.mark.parametrize("wide", ["lengths", "starts", "table"])
def test_every_argument_arrives_under_its_name(passed, wide):
    """All values differ, but for the item sizes, of which one differs in each run, and the flags."""
    dtype = {name: torch.int64 if name == wide else torch.int32 for name in ("lengths", "starts", "table")}
    tensors = dict(
        queries=strided((12, 3, 64), (400, 80, 1), torch.float16),
        keys=strided((21, 32, 64), (4000, 72, 1), torch.float16),
        weights=strided((12, 3), (37, 7), torch.bfloat16),
        lengths=strided((2, 6), (211, 13), dtype["lengths"]),
        scales=strided((21, 32), (503, 11), torch.float32),
        table=strided((2, 10), (199, 17), dtype["table"]),
        starts=strided((12,), (19,), dtype["starts"]),
    )
    assert passed(ScoreCall(*tensors.values(), 6, 9), torch.empty(12, 320), min_length=23) == {
        **{name: tensor.data_ptr() for name, tensor in tensors.items()},
        **{f"{name}_bytes": tensors[name].itemsize for name in ("weights", "scales", *dtype)},
        **dict(cols=320, masks=0, from_start=0, min_length=23),
        **dict(queries_row_stride=400, queries_head_stride=80, heads=3),
        **dict(weights_row_stride=37, weights_head_stride=7, bf16_weights=1),
        **dict(keys_page_stride=4000, keys_stride=72, pages=21, page_size=32, page_shift=5),
        **dict(scales_page_stride=503, scales_stride=11, table_row_stride=199, table_column_stride=17),
        **dict(lengths_stride=211, draft_stride=13, rows_per_length=6, staggered=0, compress_ratio=9, starts_stride=19),
        **dict(requests=0, requests_stride=0, requests_bytes=0, table_rows=2, relative=0),
        **GRID._asdict(),
    }


def test_requests_and_relative_lengths_arrive_and_take_an_extended_binary(passed):
    queries, keys = torch.empty(12, 3, 64).half(), torch.empty(21, 32, 64).half()
    requests, starts = strided((4,), (5,), torch.int64), torch.empty(12, dtype=torch.int32)
    call = ScoreCall(queries, keys, None, None, None, strided((7, 10), (10, 1), torch.int32), starts, 3)
    arguments = passed(call._replace(requests=requests, relative="lengths"), torch.empty(12, 320))
    names = "requests", "requests_stride", "requests_bytes", "table_rows", "relative"
    assert [arguments[name] for name in names] == [requests.data_ptr(), 5, 8, 7, 1]
    forms = {}, {"relative": "lengths", "starts": None}, {"relative": "lengths"}, {"requests": requests}
    assert [is_extended(call._replace(**form)) for form in forms] == [False, False, True, True]


def test_packed_keys_are_one_page_and_absent_tensors_all_zeros(passed):
    queries, keys = torch.empty(12, 3, 64).half(), strided((99, 64), (72, 1), torch.float16)
    arguments = passed(ScoreCall(queries, keys, None, None), torch.empty(12, 99), masks=True)
    assert {name: value for name, value in arguments.items() if value and name != "page_shift"} == {
        **dict(masks=1, min_length=1, queries=queries.data_ptr(), queries_row_stride=192, queries_head_stride=64),
        **dict(keys=keys.data_ptr(), keys_page_stride=64, keys_stride=72, pages=1, page_size=99),
        **dict(cols=99, heads=3, rows_per_length=1, compress_ratio=1),
        **GRID._asdict(),
    }
