"""The plan that a launch of `top_k` picks for the current stream, without a GPU."""

from types import SimpleNamespace

import pytest
import torch
from host_functions import pretend_gpu

from dsa_indexer import top_k
from dsa_indexer.ops import device as target
from dsa_indexer.ops.device import Target, stream_target
from dsa_indexer.ops.top_k import launch
from dsa_indexer.ops.top_k.launch import top_k_planner


def test_too_small_a_workspace_is_refused(monkeypatch):
    pretend_gpu(monkeypatch)
    with pytest.raises(ValueError, match=f"workspace must have {32 * 2**20} bytes, got 63"):
        top_k(torch.empty(1, 10**5), None, 7, workspace=torch.empty(63).byte())


def test_a_cached_plan_with_clusters_follows_the_stream(monkeypatch):
    asked, parts = [], [Target("sm_90a", 132, 16), Target("sm_90a", 32, 8), Target("sm_90a", 4, 1)]
    monkeypatch.setattr(launch, "target_of", lambda device: parts[0])
    monkeypatch.setattr(launch, "stream_target", lambda *block: asked.append(block) or parts[len(asked) - 1])
    uncached = top_k_planner.__wrapped__
    long_rows, short_rows = (uncached(3, cols, torch.float32, 2048, 0, None, None) for cols in (80_000, 99))
    plans = [long_rows() for _ in parts]
    assert [(each.config.clustered, each.grid.cluster_size) for each in plans] == [(True, 16), (True, 8), (False, 1)]
    assert not short_rows().config.clustered
    assert asked == [(0, 512, plans[0].config.shared_bytes)] * 3, "only clusters cost a look at the stream"


@pytest.mark.parametrize(("rows", "cols", "one_wave"), [(264, 8192, True), (1057, 99, False), (160, 2**18, False)])
def test_only_a_grid_that_the_gpu_holds_at_once_is_one_wave(monkeypatch, rows, cols, one_wave):
    for name in "target_of", "stream_target":
        monkeypatch.setattr(launch, name, lambda *_: Target("sm_90a", 132))
    assert top_k_planner.__wrapped__(rows, cols, torch.float32, 512, 0, None, None)().one_wave == one_wave


def test_a_driver_that_does_not_answer_means_no_clusters(monkeypatch, caplog):
    def cuDevicePrimaryCtxRetain(device):
        return SimpleNamespace(name="CUDA_ERROR_NOT_SUPPORTED"), None

    driver = SimpleNamespace(cuStreamGetCtx=lambda stream: (201, None), cuCtxPushCurrent=None)
    driver.cuDevicePrimaryCtxRetain = cuDevicePrimaryCtxRetain
    monkeypatch.setattr(target, "_driver", lambda: driver)
    monkeypatch.setattr(target, "_stream_targets", {})
    monkeypatch.setattr(target, "target_of", lambda device: Target("sm_90a", 132))
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda device: 0, raising=False)
    assert stream_target(0, 512, 1024) == Target("sm_90a", 132, max_cluster=1)
    assert "cuDevicePrimaryCtxRetain gave CUDA_ERROR_NOT_SUPPORTED" in caplog.text
