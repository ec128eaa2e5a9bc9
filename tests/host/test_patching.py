"""A library's functions are replaced all together or not at all, and only if their signatures are the known ones."""

import sys
import types

import pytest

from dsa_indexer.integrations.patching import Patch, TargetChanged, apply_patches

SOURCE = """
def add(a: int, b: int = 1):
    return a + b

class Layer:
    def forward(self, x, *, scale=2):
        return x * scale

    @staticmethod
    def double(x):
        return 2 * x
"""


@pytest.fixture
def library(monkeypatch):
    module = types.ModuleType("library")
    exec(SOURCE, vars(module))
    monkeypatch.setitem(sys.modules, "library", module)
    return module


def negated(original):
    return lambda *args, **kwargs: -original(*args, **kwargs)


def test_functions_and_methods_are_replaced_until_the_patches_are_undone(library):
    patches = [Patch("library:add", "(a, b=1)", negated), Patch("library:Layer.forward", None, negated)]
    with apply_patches(patches):
        assert (library.add(2), library.Layer().forward(3)) == (-3, -6)
    assert (library.add(2), library.Layer().forward(3)) == (3, 6)


def test_a_static_method_stays_one(library):
    with apply_patches([Patch("library:Layer.double", "(x)", negated)]):
        assert library.Layer().double(3) == library.Layer.double(3) == -6
    assert library.Layer().double(3) == 6


@pytest.mark.parametrize(
    ("target", "parameters", "reason"),
    [
        ("library:subtract", None, "library.subtract is missing"),
        ("library:Block.forward", None, "library.Block.forward is missing"),
        ("library:Layer.forward", "(self, x, scale=2)", r"but takes \(self, x, \*, scale=2\)"),
        ("library:Layer.forward", "(self, x, *, scale=1)", "has changed"),
    ],
)
def test_one_changed_target_leaves_all_as_they_were(library, target, parameters, reason):
    with pytest.raises(TargetChanged, match=reason):
        apply_patches([Patch("library:add", "(a, b=1)", negated), Patch(target, parameters, negated)])
    assert library.add(2) == 3
