"""Replaces another library's functions, after checking that they still have the signatures that we know."""

import contextlib
import functools
import importlib
import inspect
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

Function = Callable[..., Any]


class TargetChanged(RuntimeError):
    """A function that a patch would replace is missing, or takes other parameters than the patch was written for."""


class Patch(NamedTuple):
    """One function to replace, under the name by which its callers find it.

    Attributes:
        target: "module:function" or "module:Class.method".
        parameters: What the target must take, as `parameters_of` writes it, such as "(q, k, *, ratio=4)".
            None accepts any, for a replacement that only passes its arguments on.
        wrap: Makes the replacement from the original function.
    """

    target: str
    parameters: str | None
    wrap: Callable[[Function], Function]


def apply_patches(patches: Iterable[Patch]) -> contextlib.ExitStack:
    """Replace every patch's target, and return a stack whose `close` puts the originals back.

    Raises:
        TargetChanged: One of the targets does not fit its patch. Nothing was replaced.
    """
    checked = [(patch, *_find(patch)) for patch in patches]
    undo = contextlib.ExitStack()
    for patch, owner, name in checked:
        original = getattr(owner, name)
        defined = inspect.getattr_static(owner, name)
        undo.callback(setattr, owner, name, defined)
        replacement = functools.wraps(original)(patch.wrap(original))
        setattr(owner, name, staticmethod(replacement) if isinstance(defined, staticmethod) else replacement)
    return undo


def parameters_of(function: Function) -> str:
    """Write out the names, kinds and defaults of a function's parameters, without their annotations."""
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))


def _find(patch: Patch) -> tuple[Any, str]:
    """Return the module or class that holds a patch's target, and the target's name in it."""
    module_name, _, path = patch.target.partition(":")
    class_name, _, name = path.rpartition(".")
    module = importlib.import_module(module_name)
    owner = getattr(module, class_name, None) if class_name else module
    original = None if owner is None else getattr(owner, name, None)  # None has an `__init__` too
    if original is None:
        raise TargetChanged(f"{module_name}.{path} is missing")
    if patch.parameters is not None and parameters_of(original) != patch.parameters:
        raise TargetChanged(
            f"{module_name}.{path} has changed: it should take {patch.parameters}, but takes {parameters_of(original)}"
        )
    return owner, name
