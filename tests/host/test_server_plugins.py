"""How a plugin gets into a server, on a toy one. tests/stacks has the real ones."""

import importlib
import logging
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch

import dsa_indexer
from dsa_indexer.integrations.servers import binaries, calls, coverage
from dsa_indexer.integrations.servers.pending import PendingScores
from dsa_indexer.integrations.servers.plugin import Plugin
from dsa_indexer.jit import cache

SERVER = {
    "__init__": "__version__ = '1.0+cu130'",
    "kernels": """
        def halve(number, *, exactly=False):
            return "theirs"
    """,
    "layer": """
        from toy.kernels import halve

        class Layer:
            def forward(self, number):
                return halve(number)
    """,
}


@pytest.fixture
def toy(tmp_path, monkeypatch):
    """A plugin with two hooks, for a server that has not been imported."""
    (tmp_path / "toy").mkdir()
    for name, source in SERVER.items():
        (tmp_path / "toy" / f"{name}.py").write_text(textwrap.dedent(source))
    monkeypatch.syspath_prepend(tmp_path)
    plugin = Plugin("toy", "1.0")

    @plugin.instead_of("toy.kernels:halve")
    def _halve(number: int, *, exactly: bool = False):
        if number % 2:
            raise ValueError(f"{number} is odd")
        return number // 2

    @plugin.around("toy.layer:Layer.forward")
    def _forward(original, self, number):
        return [original(self, number)]

    yield plugin
    for name in "toy", "toy.kernels", "toy.layer":
        sys.modules.pop(name, None)


def forward(number):
    return importlib.import_module("toy.layer").Layer().forward(number)


def test_the_entry_points_import_nothing_until_they_are_wanted(monkeypatch):
    monkeypatch.setenv("DSA_INDEXER_PLUGIN", "0")
    script = "import sys, dsa_indexer_plugins as plugins; plugins.vllm(); plugins.sglang(); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], cwd=Path(__file__).parents[2], text=True).split()
    assert not {"dsa_indexer", "torch", "cutlass"} & set(modules)


def test_it_waits_for_the_servers_own_imports(toy):
    toy.install()
    toy.install()
    assert "toy.kernels" not in sys.modules
    assert forward(6) == [3]


def test_it_reaches_a_name_that_was_imported_before(toy):
    assert forward(6) == "theirs"
    toy.install()
    assert forward(6) == [3]


def test_a_refused_call_is_the_servers_and_is_reported_once(toy, caplog):
    caplog.set_level(logging.INFO)
    toy.install()
    assert [forward(number) for number in (3, 4, 5, 6)] == [["theirs"], [2], ["theirs"], [3]]
    assert caplog.messages == ["dsa_indexer leaves halve to the server: 3 is odd", "dsa_indexer serves halve"]


@pytest.mark.parametrize(
    ("module", "old", "new", "reason"),
    [
        ("__init__", "1.0", "1.0.1", "it is tested with toy 1.0, and this is 1.0.1+cu130"),
        ("kernels", "False", "True", "toy.kernels.halve has changed to (number, *, exactly=True)"),
        ("kernels", "False", "False, more=0", "toy.kernels.halve has changed to (number, *, exactly=False, more=0)"),
        ("layer", "number", "count", "toy.layer.Layer.forward has changed to (self, count)"),
        (
            "layer",
            "def forward",
            "__getattr__ = lambda self, _: self.run\n    def run",
            "toy.layer has no Layer.forward",
        ),
    ],
)
def test_another_server_turns_all_of_it_off(module, old, new, reason, toy, tmp_path, caplog):
    path = tmp_path / "toy" / f"{module}.py"
    path.write_text(path.read_text().replace(old, new))
    toy.install()
    assert forward(6) == "theirs"
    (message,) = caplog.messages
    assert message.startswith("dsa_indexer is off") and message.endswith(reason)


def pending_and_real():
    queries, keys = (torch.randn(shape).to(torch.float8_e4m3fn) for shape in [(3, 4, 128), (50, 128)])
    kv, weights, starts, ends = (keys, torch.rand(50)), torch.rand(3, 4), torch.zeros(3).int(), torch.full((3,), 50)
    return [calls.score_packed(queries, kv, weights, starts, ends, may_wait=each) for each in (True, False)]


def test_pending_scores_look_like_the_real_ones_without_being_computed():
    pending, real = pending_and_real()
    looks = [(each.shape, each.dtype, each.device, each.stride(0), each.stride(1)) for each in (pending, real)]
    assert looks[0] == looks[1] and isinstance(pending, PendingScores) and pending.scores is None


@pytest.mark.parametrize("read", [lambda x: x[1:], lambda x: x.clone(), lambda x: torch.cat([x, x]), torch.from_dlpack])
def test_any_reader_gets_the_real_scores(read):
    assert torch.equal(*map(read, pending_and_real()))


def test_a_change_to_pending_scores_counts():
    pending, _ = pending_and_real()
    pending.scatter_(1, torch.tensor([[7], [8], [9]]), torch.inf)
    assert calls.select(pending, torch.full((3,), 50), 1).tolist() == [[7], [8], [9]]


def test_index_is_chosen_while_it_takes_one_chunk():
    assert coverage.index_is_fastest(128, 163840, packed=False)
    assert not coverage.index_is_fastest(128, 2**20, packed=False)
    assert coverage.index_is_fastest(1024, 2**17, packed=True)
    assert not any(coverage.index_is_fastest(rows, cols, packed=True) for rows, cols in [(4096, 2**16), (1024, 2**15)])


def test_amds_gpus_are_left_alone(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    with pytest.raises(NotImplementedError, match="NVIDIA"):
        coverage.arch_of.__wrapped__(torch.device("cuda", 0))


@pytest.mark.parametrize(("arch", "scores"), [("sm_90a", True), ("sm_100a", False)])
def test_start_up_loads_what_warm_builds(arch, scores, monkeypatch):
    loaded = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(coverage, "arch_of", lambda device: arch)
    monkeypatch.setattr(cache, "load", loaded.append)
    for name in "load_selectors", "load_scorers":
        monkeypatch.setattr(binaries, name, getattr(binaries, name).__wrapped__)
    binaries.load_model.__wrapped__(2048, 64, 128, has_fp8_keys=True)

    monkeypatch.setattr(dsa_indexer.warming, "warm_configs", lambda configs, *_: set(configs))
    model = {"heads": 64, "dim": 128, "key_dtype": torch.float8_e4m3fn, "page_size": 64} if scores else {}
    warmed = dsa_indexer.warm(2048, arch=arch, **model)
    # A paged call goes to `index` only if it fits one chunk, and so is never fused.
    unused = {config for config in warmed if hasattr(config, "scorer") and config.scorer.layout != "packed"}
    assert set(loaded) == warmed - unused and len(unused) == 2 * scores
