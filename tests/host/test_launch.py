"""launch.py without a GPU: the plan that it picks, and the arguments that it passes by position to entry.py."""

import inspect
from types import SimpleNamespace

import pytest
import torch

from dsa_indexer.jit import cache
from dsa_indexer.kernels.top_k import entry
from dsa_indexer.ops import device as target
from dsa_indexer.ops.calls import TopKCall
from dsa_indexer.ops.device import Target, stream_target
from dsa_indexer.ops.results import TopKOutputs, TopKResult
from dsa_indexer.ops.top_k import launch
from dsa_indexer.ops.top_k.launch import TopKGrid, _planner, launch_top_k, top_k_variants

ROWS, K = 12, 7
OPTIONS = (
    *("requests", "requests_stride", "requests_bytes", "table_rows", "columns", "columns_stride"),
    *("relative_lengths", "relative_indices", "drop_masked"),
)


@pytest.fixture
def passed(monkeypatch):
    """Runs `launch` up to the binary, and gives what it passes by the names of `entry.launch` and `make_outputs`."""
    calls = []
    planned = SimpleNamespace(grid=(TopKGrid(101, 5, 64), 37), kernel=lambda *arguments: calls.append(arguments))
    monkeypatch.setattr(launch, "_planner", lambda *_: lambda: planned)

    def run(call, result, workspace):
        launch_top_k(call, result, workspace=workspace)
        arguments = inspect.signature(entry.launch).bind("config", "stream", *calls.pop()).arguments
        arguments |= inspect.signature(entry.make_outputs).bind(4, True, call.k, *arguments.pop("written")).arguments
        assert arguments["scores"] is call.scores
        others = "config", "stream", "scores", "item_bytes", "extended"
        return {name: value for name, value in arguments.items() if name not in others}

    return run


def strided(shape, strides, dtype=torch.int32):
    return torch.empty_strided(shape, strides, dtype=dtype)


@pytest.mark.parametrize("wide", ["lengths", "starts", "offsets", "pages"])
def test_every_argument_arrives_under_its_name(passed, wide):
    """All values differ, but for the item sizes, of which one differs in each run, and the two flags."""
    size = {name: 8 if name == wide else 4 for name in ("lengths", "starts", "offsets", "pages")}
    dtype = {name: torch.int64 if item == 8 else torch.int32 for name, item in size.items()}
    lengths, pages = strided((2, 6), (211, 13), dtype["lengths"]), strided((4, 10), (17, 1), dtype["pages"])
    starts, offsets = strided((ROWS,), (19,), dtype["starts"]), strided((ROWS,), (23,), dtype["offsets"])
    call = TopKCall(torch.empty(ROWS, 99), lengths, K, starts, 6, 9, True, "first", offsets, pages, 48)
    result = TopKResult(strided((ROWS, K), (29, 1)), strided((ROWS, K), (31, 1), torch.float32), strided((ROWS,), (1,)))
    workspace = torch.empty(64, dtype=torch.uint8)
    tensors = {"lengths": lengths, "starts": starts, "offsets": offsets, "pages": pages, "scratch": workspace}
    assert passed(call, result, workspace) == {
        **{name: tensor.data_ptr() for name, tensor in (tensors | result._asdict()).items()},
        **{f"{name}_bytes": item for name, item in size.items()},
        **dict(teams=101, team_size=5, one_wave=37, k=K, compress_ratio=9, tie_flip=2**31 - 1, deterministic=1),
        **dict(lengths_stride=211, draft_stride=13, rows_per_length=6, staggered=0, starts_stride=19),
        **dict(indices_stride=29, values_stride=31, offsets_stride=23),
        **dict(pages_stride=17, rows_per_request=3, page_size=48, covered=480),
        **dict.fromkeys(OPTIONS, 0),
    }


@pytest.mark.parametrize("flag", OPTIONS[-3:])
def test_the_options_arrive_under_their_names(passed, flag):
    requests, columns = strided((4,), (5,), torch.int64), strided((ROWS, K), (29, 1))
    call = TopKCall(torch.empty(ROWS, 99), None, K, strided((ROWS,), (1,)), 3, page_table=strided((9, 2), (2, 1)))
    relative = {"relative_lengths": "lengths", "relative_indices": "indices"}.get(flag)
    call = call._replace(page_size=8, requests=requests, relative=relative, drop_masked=flag == "drop_masked")
    arguments = passed(call, TopKOutputs(strided((ROWS, K), (K, 1)), columns=columns), None)
    assert [arguments[name] for name in OPTIONS[:-3]] == [requests.data_ptr(), 5, 8, 9, columns.data_ptr(), 29]
    assert [name for name in OPTIONS[-3:] if arguments[name]] == [flag] and arguments["rows_per_request"] == 3


def test_only_a_call_that_needs_an_extended_binary_gets_one(monkeypatch):
    loaded, indices = [], strided((ROWS, K), (K, 1))
    monkeypatch.setattr(launch, "target_of", lambda device: Target("sm_90a", 132))
    monkeypatch.setattr(launch, "_planner", _planner.__wrapped__)
    monkeypatch.setattr(cache, "load", lambda config: lambda *_: loaded.append(config.extended))
    call = TopKCall(torch.empty(ROWS, 99), strided((4, 1), (1, 1)), K, next_n=3)
    launch_top_k(call, TopKOutputs(indices))
    launch_top_k(call._replace(relative="both"), TopKResult(indices))
    launch_top_k(call._replace(relative="both", starts=indices[:, 0]), TopKResult(indices))
    launch_top_k(call._replace(drop_masked=True), TopKResult(indices), top_k_variants("float32", K, "sm_90a")[0])
    launch_top_k(call, TopKOutputs(indices, columns=indices))
    assert loaded == [False, False, True, True, True]


def test_absent_tensors_are_all_zeros(passed):
    indices, workspace = strided((ROWS, K), (K, 1)), torch.empty(64, dtype=torch.uint8)
    arguments = passed(TopKCall(torch.empty(ROWS, 99), None, K, ties="last"), TopKResult(indices), workspace)
    assert {name: value for name, value in arguments.items() if value} == {
        **dict(teams=101, team_size=5, one_wave=37, scratch=workspace.data_ptr(), k=K, compress_ratio=1),
        **dict(indices=indices.data_ptr(), indices_stride=K, rows_per_length=1, rows_per_request=1),
    }


@pytest.mark.parametrize("layout", [((4,), (5,)), ((4, 1), (5, 9))])
def test_one_length_for_each_request_is_staggered(passed, layout):
    call = TopKCall(torch.empty(ROWS, 99), strided(*layout), K, next_n=3)
    arguments = passed(call, TopKResult(strided((ROWS, K), (K, 1))), None)
    names = "lengths_stride", "draft_stride", "rows_per_length", "staggered"
    assert [arguments[name] for name in names] == [5, 0, 3, 1] and arguments["scratch"]


def test_too_small_a_workspace_is_refused(passed):
    with pytest.raises(ValueError, match="workspace must have 64 bytes, got 63"):
        passed(TopKCall(torch.empty(ROWS, 99), None, K), TopKResult(strided((ROWS, K), (K, 1))), torch.empty(63).byte())


def test_a_cached_plan_with_clusters_follows_the_stream(monkeypatch):
    asked, parts = [], [Target("sm_90a", 132, 16), Target("sm_90a", 32, 8), Target("sm_90a", 4, 1)]
    monkeypatch.setattr(launch, "target_of", lambda device: parts[0])
    monkeypatch.setattr(launch, "stream_target", lambda *block: asked.append(block) or parts[len(asked) - 1])
    uncached = _planner.__wrapped__
    long_rows, short_rows = (uncached(3, cols, torch.float32, 2048, 0, None, None) for cols in (80_000, 99))
    plans = [long_rows() for _ in parts]
    assert [(each.config.clustered, each.grid[0].team_size) for each in plans] == [(True, 16), (True, 8), (False, 1)]
    assert not short_rows().config.clustered
    assert asked == [(0, 512, plans[0].config.shared_bytes)] * 3, "only clusters cost a look at the stream"


@pytest.mark.parametrize(("rows", "cols", "one_wave"), [(264, 8192, True), (1057, 99, False), (160, 2**18, False)])
def test_only_a_grid_that_the_gpu_holds_at_once_is_one_wave(monkeypatch, rows, cols, one_wave):
    for name in "target_of", "stream_target":
        monkeypatch.setattr(launch, name, lambda *_: Target("sm_90a", 132))
    assert _planner.__wrapped__(rows, cols, torch.float32, 512, 0, None, None)().grid[1] == one_wave


def test_a_driver_that_does_not_answer_means_no_clusters(monkeypatch, caplog):
    def cuDevicePrimaryCtxRetain(device):
        return SimpleNamespace(name="CUDA_ERROR_NOT_SUPPORTED"), None

    driver = SimpleNamespace(cuStreamGetCtx=lambda stream: (201, None), cuCtxPushCurrent=None)
    driver.cuDevicePrimaryCtxRetain = cuDevicePrimaryCtxRetain
    monkeypatch.setattr(target, "_driver", lambda: driver)
    monkeypatch.setattr(target, "_stream_targets", {})
    monkeypatch.setattr(target, "target_of", lambda device: Target("sm_90a", 132))
    monkeypatch.setattr(torch.accelerator, "current_stream", lambda device: SimpleNamespace(native_handle=0))
    assert stream_target(0, 512, 1024) == Target("sm_90a", 132, max_cluster=1)
    assert "cuDevicePrimaryCtxRetain gave CUDA_ERROR_NOT_SUPPORTED" in caplog.text
