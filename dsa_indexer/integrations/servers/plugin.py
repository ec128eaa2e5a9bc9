"""Puts hooks into a server's modules, if it is the release and has the signatures that they were written for."""

import functools
import importlib
import inspect
import logging
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
import wrapt

from dsa_indexer.integrations.servers.pending import computed

Function = Callable[..., Any]

# What this library raises, before any launch, for a call that it does not take.
_REFUSALS = (NotImplementedError, TypeError, ValueError)


class Plugin:
    """A hook's target is "module:function" or "module:Class.method". Its parameters must be the target's own.

    A function that the module defines is replaced for all its callers, and one that it imports for that module alone.
    """

    def __init__(self, server: str, version: str) -> None:
        self.server, self.version = server, version
        self.is_on = False
        self._hooks: dict[str, list[tuple[str, Function]]] = {}
        self._log = logging.getLogger(f"{server}.dsa_indexer")  # so that it has the server's handlers and level
        self._said: set[tuple[str, int]] = set()

    def install(self) -> None:
        """Each module is patched once the server imports it. Any earlier, its import could start CUDA, or read
        settings that the server has yet to make."""
        found = importlib.import_module(self.server).__version__
        if found.partition("+")[0] != self.version:
            self._turn_off(f"it is tested with {self.server} {self.version}, and this is {found}")
        elif not self.is_on:
            self.is_on = True
            for module in self._hooks:
                wrapt.register_post_import_hook(self._patch, module)

    def around(self, target: str) -> Callable[[Function], Function]:
        """Decorates a hook that gets the server's function, and then the arguments."""
        module, _, path = target.partition(":")

        def register(hook: Function) -> Function:
            self._hooks.setdefault(module, []).append((path, hook))
            return hook

        return register

    def instead_of(self, target: str) -> Callable[[Function], Function]:
        """Decorates an adapter that stands in for the server's function. A call that it refuses goes to that one."""
        path = target.partition(":")[2]

        def register(adapter: Function) -> Function:
            def hook(original: Function, *args: Any, **kwargs: Any) -> Any:
                try:
                    result = adapter(*args, **kwargs)
                except _REFUSALS as refusal:
                    self._say_once(path, logging.WARNING, "dsa_indexer leaves %s to the server: %s", refusal)
                else:
                    self._say_once(path, logging.INFO, "dsa_indexer serves %s")
                    return result
                return original(*map(computed, args), **{name: computed(each) for name, each in kwargs.items()})

            hook.__signature__ = _with_original(inspect.signature(adapter))  # type: ignore[attr-defined]
            self.around(target)(hook)
            return adapter

        return register

    def leaves(self, target: str, reason: str) -> None:
        """Only says so, when the server takes a path that has no adapter."""

        @self.instead_of(target)
        def refuse(*args: Any, **kwargs: Any) -> None:
            raise NotImplementedError(reason)

    def _patch(self, module: ModuleType) -> None:
        for path, hook in self._hooks[module.__name__]:
            class_name, _, name = path.rpartition(".")
            owner = getattr(module, class_name, None) if class_name else module
            original = getattr(owner, name, None)
            if original is None:
                self._turn_off(f"{module.__name__} has no {path}")
            elif not _fits(hook, original):
                self._turn_off(f"the signature of {module.__name__}.{path} has changed to {_parameters(original)}")
            else:
                hooked = self._wrap(original, hook)
                setattr(owner, name, hooked)
                if owner is module and original.__module__ == module.__name__:
                    self._rebind(name, original, hooked)

    def _wrap(self, original: Function, hook: Function) -> Function:
        opaque = torch.compiler.disable(hook)  # Dynamo cannot trace the server's kernels either

        @functools.wraps(original)
        def hooked(*args: Any, **kwargs: Any) -> Any:
            return opaque(original, *args, **kwargs) if self.is_on else original(*args, **kwargs)

        return hooked

    def _rebind(self, name: str, original: Function, hooked: Function) -> None:
        """In the modules that have imported it by name already."""
        for importer, module in sys.modules.copy().items():
            if importer.startswith(f"{self.server}.") and getattr(module, "__dict__", {}).get(name) is original:
                setattr(module, name, hooked)

    def _turn_off(self, reason: str) -> None:
        """All of it, since the hooks rely on each other."""
        self.is_on = False
        self._log.error("dsa_indexer is off despite DSA_INDEXER_PLUGIN, so the server's own indexer runs: %s", reason)

    def _say_once(self, path: str, level: int, message: str, *more: Any) -> None:
        if (path, level) not in self._said:
            self._said.add((path, level))
            self._log.log(level, message, path, *more)


def _with_original(signature: inspect.Signature) -> inspect.Signature:
    original = inspect.Parameter("original", inspect.Parameter.POSITIONAL_ONLY)
    return signature.replace(parameters=[original, *signature.parameters.values()])


def _fits(hook: Function, original: Function) -> bool:
    """A hook that takes any arguments only passes them on."""
    expected = _parameters(functools.partial(hook, original))
    return expected.endswith("*args, **kwargs)") or expected == _parameters(original)


def _parameters(function: Function) -> str:
    """Their names, kinds and defaults."""
    plain = [each.replace(annotation=each.empty) for each in inspect.signature(function).parameters.values()]
    return str(inspect.Signature(plain))
