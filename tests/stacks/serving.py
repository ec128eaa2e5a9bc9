"""What the two servers' tests share: a step's tensors, and a record of what ran."""

import importlib.metadata
import inspect
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path
from unittest import mock

import pytest
import torch

from dsa_indexer.compat import deep_gemm
from dsa_indexer.integrations.servers import calls, plugin
from dsa_indexer.ops.arguments import Refusal
from dsa_indexer.ops.device import SM_LIMIT

importlib.metadata.distribution("dsa-indexer")  # unless it is installed, no server finds the plugin's entry point

HEADS, DIM, PAGE_SIZE, MAX_LENGTH, K = 32, 128, 64, 1024, 128
FP8 = torch.float8_e4m3fn

if not torch.cuda.is_available():  # the servers' Triton kernels run in its interpreter
    os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
# A process has Triton's compiler or its interpreter, and so one device.
DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
on_either_device = [pytest.mark.gpu] if DEVICE.type == "cuda" else []


def allow_any_device(monkeypatch, module, name):
    """For a function that asserts CUDA tensors, which Triton's interpreter does not need."""
    monkeypatch.setattr(module, name, mock.patch.object(torch.Tensor, "is_cuda", True)(getattr(module, name)))


def drop_asserts(monkeypatch, *functions):
    """The same for functions that a hook holds, and may call later."""
    for function in functions:
        module = compile(inspect.getsource(function), function.__code__.co_filename, "exec", optimize=1)
        monkeypatch.setattr(function, "__code__", next(each for each in module.co_consts if inspect.iscode(each)))


def pretend_arch(monkeypatch, arch):
    """Have the plugins choose as they would on such a GPU, without the trial that it would get."""
    monkeypatch.setattr(calls, "arch_of", lambda device: arch)
    monkeypatch.setattr(plugin, "_TESTED_ARCHS", (arch,))


def too_wide_for_index(monkeypatch, is_so=True):
    """Have `index` refuse every call, as it does one of over 24M columns. The plugins then make two calls."""
    if is_so:
        monkeypatch.setattr(calls, "index", mock.Mock(side_effect=Refusal("too wide")))


def spoil(monkeypatch, name):
    """Make one of the plugins' calls wrong: `top_k` sees one column less, `index` other queries, and scores double."""
    if name == "top_k":
        top_k = calls.top_k
        monkeypatch.setattr(
            calls, name, lambda scores, lengths, *rest, **more: top_k(scores, lengths - 1, *rest, **more)
        )
    elif name == "index":
        index = calls.index
        monkeypatch.setattr(
            calls,
            name,
            lambda queries, *rest, **more: index(
                queries.view(torch.uint8).roll(1, 0).view(queries.dtype), *rest, **more
            ),
        )
    else:
        score = getattr(deep_gemm, name)
        monkeypatch.setattr(deep_gemm, name, lambda *args: 2 * score(*args))


def ints(values):
    return torch.as_tensor(values, dtype=torch.int32, device=DEVICE)


def draw_queries(rows, heads=HEADS):
    """Small integers, so that every scorer's sums are exact. The keys' scales keep the scores apart."""
    return _draw_fp8(rows, heads, DIM).to(DEVICE), torch.randint(1, 4, (rows, heads)).float().to(DEVICE)


def draw_cache(requests, page_size=PAGE_SIZE):
    """A layer's bytes, `[pages, page_size * 132]` among another layer's, and a table of shuffled pages."""
    pages = requests * MAX_LENGTH // page_size
    keys, scales = _draw_fp8(pages, page_size * DIM), torch.rand(pages, page_size) + 0.5
    layer = torch.cat([keys.view(torch.uint8), scales.view(torch.uint8)], 1)
    layers = torch.stack([torch.full_like(layer, 255), layer], 1).to(DEVICE)
    return layers[:, 1], ints(torch.randperm(pages).view(requests, -1))


def gather(cache, table, lengths, page_size=PAGE_SIZE):
    """The bytes of the requests' keys and scales, packed. The servers do this in compiled kernels."""
    pages = cache.flatten(1)[table.long()]
    live = torch.arange(table.shape[1] * page_size, device=DEVICE) < lengths[:, None]
    keys, scales = pages.split(page_size * DIM, 2)
    return keys.reshape(*live.shape, DIM)[live], scales.reshape(*live.shape, 4)[live]


def assert_same_slots(ours, theirs):
    """In any order, but with the padding last."""
    assert torch.equal(ours.sort().values, theirs.sort().values)
    assert (ours >= 0).int().diff().le(0).all()


def assert_reported(target, said):
    """Building the server's class twice gives one line. Without a model's config its own code then raises."""
    module, _, name = target.partition(":")
    for _ in range(2):
        with pytest.raises(TypeError, match="required"):
            getattr(importlib.import_module(module), name)()
    (line,) = said()
    assert f"leaves the scoring of {name} to the server" in line


def turned_off(plugin):
    return mock.patch.object(plugin, "is_on", False)


class SmSetting:
    """The part of DeepGEMM through which the servers keep SMs for communication."""

    sms = 132

    def get_num_sms(self):
        return self.sms

    def set_num_sms(self, sms):
        self.sms = sms


class Calls(Counter):
    """Counts the plugins' calls by name, and keeps the scorers' SM limits and the last call's arguments."""

    def watch(self, monkeypatch):
        self.sm_limits = []
        watched = [(calls, "index"), (calls, "top_k")]
        watched += [(deep_gemm, "fp8_mqa_logits"), (deep_gemm, "fp8_paged_mqa_logits")]
        for module, name in watched:
            monkeypatch.setattr(module, name, self._counted(getattr(module, name), module is deep_gemm))
        return self

    def _counted(self, function, scores):
        def counted(*args, **kwargs):
            result = function(*args, **kwargs)
            self["score" if scores else function.__name__] += 1
            self.arguments, self.keywords = args, kwargs
            if function.__name__ != "top_k":
                self.sm_limits.append(SM_LIMIT.get())
            return result

        return counted


def modules_after(stack, statements):
    """What a new process has imported after them, with the variable unset."""
    script = f"import sys; from loading import use; use({stack!r})\n{statements}\nprint(*sys.modules)"
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    del environment["DSA_INDEXER_PLUGIN"]
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=Path(__file__).parent, env=environment)
    return set(printed.decode().split())


def _draw_fp8(*shape):
    return torch.randint(-1, 2, shape).to(FP8)
