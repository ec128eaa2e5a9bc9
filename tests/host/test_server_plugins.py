"""How a plugin gets into a server, on a toy one. tests/stacks has the real ones."""

import hashlib
import importlib
import logging
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch

from dsa_indexer.integrations.servers import calls, sglang, vllm
from dsa_indexer.integrations.servers.plugin import Plugin
from dsa_indexer.ops.arguments import Refusal
from dsa_indexer.ops.device import SM_LIMIT

SERVER = {
    "__init__": "__version__ = '1.0+cu130'",
    "kernels": """
        def halve(number, *, exactly=False):
            return "theirs"

        def decorated(body):
            def wrapper(number):
                return [body(number)]
            wrapper.__wrapped__ = body
            return wrapper

        @decorated
        def double(number):
            return 2 * number

        registered = [double]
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
            raise Refusal(f"{number} is odd")
        return number // 2

    @plugin.around("toy.layer:Layer.forward")
    def _forward(original, self, number):
        return [original(self, number)]

    yield plugin
    for name in "toy", "toy.kernels", "toy.layer":
        sys.modules.pop(name, None)


def forward(number):
    return importlib.import_module("toy.layer").Layer().forward(number)


def test_a_report_logs_once_and_one_of_a_missing_class_changes_nothing(toy, caplog):
    toy.reports("toy.layer:Layer", "it is a toy")
    toy.reports("toy.layer:Absent", "it is gone")
    toy.reports("toy.absent:Layer", "it is gone")
    toy.install()
    assert forward(4) == forward(4) == [2]
    assert caplog.messages == ["dsa_indexer leaves the scoring of Layer to the server: it is a toy"]


def test_a_layer_that_is_refused_as_it_is_built_gets_one_line(toy, caplog):
    @toy.once_built("toy.layer:Layer")
    def _built(layer):
        raise Refusal("3 is odd")

    toy.install()
    assert forward(3) == forward(3) == ["theirs"]
    assert caplog.messages == ["dsa_indexer leaves the scoring of Layer to the server: 3 is odd"]


def test_an_optional_module_that_is_missing_or_changed_loses_only_its_own_hooks(toy, tmp_path, caplog):
    (tmp_path / "toy" / "layer.py").write_text(textwrap.dedent(SERVER["layer"]).replace("number", "count"))
    toy.leaves("toy.absent:halve", "it is gone")
    toy.optional("toy.absent", "toy.layer")
    toy.install()
    assert forward(4) == 2 and toy.is_on
    (line,) = caplog.messages
    assert line.startswith("dsa_indexer leaves toy.layer to the server") and "has changed" in line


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


def test_an_error_that_is_no_refusal_is_raised(toy):
    toy.install()
    with pytest.raises(TypeError):
        forward(None)


@pytest.mark.parametrize(
    ("module", "old", "new", "reason"),
    [
        ("kernels", "False", "True", "should take (number, *, exactly=False), but takes (number, *, exactly=True)"),
        ("kernels", "False", "False, more=0", "but takes (number, *, exactly=False, more=0)"),
        ("layer", "number", "count", "but takes (self, count)"),
        (
            "layer",
            "def forward",
            "__getattr__ = lambda self, _: self.run\n    def run",
            "toy.layer.Layer.forward is missing",
        ),
    ],
)
def test_a_changed_function_turns_all_of_it_off(module, old, new, reason, toy, tmp_path, caplog):
    path = tmp_path / "toy" / f"{module}.py"
    path.write_text(path.read_text().replace(old, new))
    toy.install()
    assert forward(6) == "theirs"
    (message,) = caplog.messages
    assert message.startswith("dsa_indexer is off") and message.endswith(reason)


@pytest.mark.parametrize(("factor", "expected"), [(2, -6), (3, 6)])
def test_a_shortcut_reaches_all_callers_but_only_of_the_source_that_it_knows(factor, expected, toy):
    source = f"@decorated\ndef double(number):\n    return {factor} * number\n"
    toy.shortcut("toy.kernels:double", hashlib.sha256(source.encode()).hexdigest())(lambda body, number: -body(number))
    toy.install()
    (double,) = importlib.import_module("toy.kernels").registered
    assert double(3) == [expected] and toy.is_on
    toy.is_on = False
    assert double(3) == [6]


def test_a_module_that_has_moved_turns_all_of_it_off(toy, caplog):
    toy.leaves("toy.gone:function", "for no reason")
    toy.install()
    assert forward(6) == "theirs" and caplog.messages[0].endswith("toy.gone is missing")


def start(device, number):
    """A trial in which both sides give 1 for 2, and differ for any other number."""
    halve = importlib.import_module("toy.kernels").halve
    return [(f"half of {number}", lambda: torch.tensor(1 if halve(number) == "theirs" else halve(number)))]


def test_a_tested_release_gets_no_trial(toy, monkeypatch):
    monkeypatch.setattr(calls, "arch_of", lambda device: "sm_90a")
    toy.install()
    assert toy.prepare(start, 4) and forward(6) == [3]


@pytest.mark.parametrize(("version", "arch"), [("0.1.dev20073", "sm_90a"), ("1.0", "sm_100a")])
@pytest.mark.parametrize(("number", "cause"), [(2, None), (4, "AssertionError"), (3, "3 is odd"), (None, "TypeError")])
def test_an_untested_release_or_gpu_stays_on_only_if_its_trial_agrees(
    version, arch, number, cause, toy, caplog, monkeypatch
):
    monkeypatch.setattr(calls, "arch_of", lambda device: arch)
    monkeypatch.setattr("toy.__version__", version)
    toy.install()
    assert toy.prepare(start, number) is (cause is None)
    assert forward(6) == ("theirs" if cause else [3])
    if cause:
        (message,) = caplog.messages
        assert f"toy {version} on {arch} is untested, and the trial failed on half of {number}" in message
        assert cause in message


def test_binaries_that_do_not_load_stop_only_a_tested_server(toy, monkeypatch):
    def failing(device, model):
        raise RuntimeError("no binary")

    monkeypatch.setattr(calls, "arch_of", lambda device: "sm_90a")
    toy.install()
    with pytest.raises(RuntimeError, match="no binary"):
        toy.prepare(failing, "one model")
    toy.tested_version = "0.9"
    assert not toy.prepare(failing, "another") and forward(6) == "theirs"


@pytest.mark.parametrize("plugin", [vllm.PLUGIN, sglang.PLUGIN], ids=lambda plugin: plugin.server)
def test_the_release_that_counts_as_tested_is_the_one_that_is(plugin):
    pins = Path(__file__).parents[1] / "stacks" / "requirements" / f"{plugin.server}.txt"
    assert f"{plugin.server}=={plugin.tested_version}" in pins.read_text().splitlines()


def pending_and_real(sms=None):
    queries, keys = (torch.randn(shape).to(torch.float8_e4m3fn) for shape in [(3, 4, 128), (50, 128)])
    arguments = (queries, (keys, torch.rand(50)), torch.rand(3, 4), torch.zeros(3).int(), torch.full((3,), 50), sms)
    return calls.score_packed(*arguments), calls.score_packed(*arguments).compute()


def test_the_sm_limit_ends_with_the_call():
    pending, _ = pending_and_real(sms=100)
    calls.select(pending, torch.full((3,), 50), 1)
    assert SM_LIMIT.get() is None


def test_pending_scores_look_like_the_real_ones_without_being_computed():
    pending, real = pending_and_real()
    looks = [(each.shape, each.dtype, each.device, each.stride(0), each.stride(1)) for each in (pending, real)]
    assert looks[0] == looks[1] and isinstance(pending, calls.PendingScores) and pending.scores is None


@pytest.mark.parametrize("read", [lambda x: x[1:], lambda x: x.clone(), lambda x: torch.cat([x, x]), torch.from_dlpack])
def test_any_reader_gets_the_real_scores(read):
    assert torch.equal(*map(read, pending_and_real()))


def test_a_change_to_pending_scores_counts():
    pending, _ = pending_and_real()
    pending.scatter_(1, torch.tensor([[7], [8], [9]]), torch.inf)
    assert calls.select(pending, torch.full((3,), 50), 1).tolist() == [[7], [8], [9]]


def test_a_step_that_was_put_off_runs_only_if_the_scores_are_read():
    for is_read in False, True:
        pending, _ = pending_and_real()
        blocks = torch.ones(3, 1, dtype=torch.int32)
        steps = []
        pending.put_off(steps.append, candidate_blocks=blocks)
        if is_read:
            pending.compute()
        chosen = calls.select(pending, torch.full((3,), 50), 9)
        assert len(steps) == is_read and (chosen.tolist() == [[*range(8, 16), -1]] * 3) != is_read


def test_amds_gpus_are_left_alone(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    with pytest.raises(Refusal, match="NVIDIA"):
        calls.arch_of.__wrapped__(torch.device("cuda", 0))
