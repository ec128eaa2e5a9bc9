"""Puts hooks into a server's modules, and keeps them on for as long as nothing speaks against them.

A changed signature turns them all off, unless it lies in one model's own module. So does a failed trial, which an
untested release or GPU gets at start-up.
"""

import contextlib
import functools
import hashlib
import importlib
import inspect
import logging
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import wrapt
from torch import Tensor

from dsa_indexer.integrations.patching import Function, Patch, TargetChanged, apply_patches, parameters_of
from dsa_indexer.integrations.servers import calls
from dsa_indexer.integrations.servers.calls import PendingScores, computed
from dsa_indexer.ops.arguments import Refusal

_TESTED_ARCHS = ("sm_90a", None)  # None is the CPU

# A name, and a call through the server's functions whose result must not depend on who serves them.
Check = tuple[str, Callable[[], Tensor]]

# A server's modules are imported when a hook first needs them, which is after the server has made its settings.
module = functools.cache(importlib.import_module)


class Plugin:
    """The hooks for one server. A hook's target is "module:function" or "module:Class.method".

    A hook's parameters must be its target's own. A function that the module defines is replaced for all its callers,
    and one that it imports for that module alone.

    Attributes:
        is_on: While it is False, every hook passes its call straight to the server.
        tested_version: Any other release of the server gets a trial. With None, all do.
    """

    def __init__(self, server: str, tested_version: str | None) -> None:
        self.server = server
        self.tested_version = tested_version
        self.is_on = False
        self._is_installed = False
        self._is_in_trial = False
        self._patches: dict[str, list[Patch]] = {}
        self._shortcuts: list[tuple[str, str, Function]] = []
        self._reports: dict[str, str] = {}
        self._optional: set[str] = set()
        self._unserved: set[str] = set()  # the reasons that were given as a model was built
        self._prepared: set[tuple[Any, ...]] = set()
        self._served: set[str] = set()
        self._left: set[str] = set()
        self._log = logging.getLogger(f"{server}.dsa_indexer")  # so that it has the server's handlers and level

    def install(self) -> None:
        """Have each module patched once the server imports it.

        To import it any earlier could start CUDA, or read settings that the server has yet to make.
        """
        if self._is_installed:
            return
        self._is_installed = True
        folders = importlib.import_module(self.server).__path__
        for name in (each for each in self._patches if each not in self._optional):
            paths = [Path(folder, *name.split(".")[1:]) for folder in folders]
            if not any(path.is_dir() or path.with_suffix(".py").exists() for path in paths):
                self._turn_off(f"{name} is missing")  # its hooks would never be placed, nor found to have changed
                return
        self.is_on = True
        for name in self._patches:
            wrapt.register_post_import_hook(self._patch, name)
        for target in self._reports:
            wrapt.register_post_import_hook(functools.partial(self._place_report, target), target.partition(":")[0])

    def optional(self, *modules: str) -> None:
        """Say that no other hook relies on those in these modules. If one is missing or changed, only they are lost."""
        self._optional.update(modules)

    def once_built(self, target: str) -> Callable[[Function], Function]:
        """Decorate a function that gets each "module:Class" that the server has built. Its refusal is logged then."""

        def register(prepare: Function) -> Function:
            @self.around(f"{target}.__init__")
            def build(original: Function, layer: Any, /, *args: Any, **kwargs: Any) -> None:
                original(layer, *args, **kwargs)
                try:
                    prepare(layer)
                except Refusal as refusal:
                    self.note_left(f"the scoring of {target.partition(':')[2]}", str(refusal))
                    self._unserved.add(str(refusal))

            return prepare

        return register

    def around(self, target: str) -> Callable[[Function], Function]:
        """Decorate a hook that gets the server's function, and then the arguments."""

        def register(hook: Function) -> Function:
            parameters = parameters_of(functools.partial(hook, None))
            self._add(target, parameters, lambda original: functools.partial(hook, original))
            return hook

        return register

    def instead_of(self, target: str) -> Callable[[Function], Function]:
        """Decorate an adapter that stands in for the server's function. A call that it refuses goes to that one."""

        def register(adapter: Function) -> Function:
            name = target.partition(":")[2]
            self._add(target, parameters_of(adapter), functools.partial(self._with_fall_back, name, adapter))
            return adapter

        return register

    def shortcut(self, target: str, digest: str) -> Callable[[Function], Function]:
        """Decorate a hook that gets the body of a decorated function, and then the arguments.

        It is placed only if the function's source has this SHA-256, so it may restate that source. Any other release
        merely goes without it. The target's module must have another hook too.
        """

        def register(hook: Function) -> Function:
            self._shortcuts.append((target, digest, hook))
            return hook

        return register

    def note_served(self, name: str) -> None:
        """Log the first call of a server's function that we serve."""
        if name not in self._served and not self._is_in_trial:
            self._served.add(name)
            self._log.info("dsa_indexer serves %s", name)

    def leaves(self, target: str, reason: str) -> None:
        """Log the reason when the server first takes a path that has no adapter."""

        @self.instead_of(target)
        def refuse(*args: Any, **kwargs: Any) -> None:
            raise Refusal(reason)

    def reports(self, target: str, reason: str) -> None:
        """Log the reason when the server first builds a "module:Class" whose scoring reaches no hook.

        A release without that class merely goes without the line.
        """
        self._reports[target] = reason

    def prepare(self, start: Callable[..., Iterable[Check]], *model: Any, **aids: Any) -> bool:
        """Run `start(device, *model, **aids)` once for each model, and return whether the plugin is still on.

        `start` loads binaries, and returns the checks that make up the trial. They run only on an untested release or
        GPU, and there any failure turns the plugin off, rather than stop the server.
        """
        if (start, model) not in self._prepared and self.is_on:
            self._prepared.add((start, model))
            device = _current_device()
            try:
                untested = self._name_untested(device)
            except Refusal as refusal:
                self._turn_off(str(refusal))
                return False
            if untested:
                self._try(untested, device, functools.partial(start, device, *model, **aids))
            else:
                start(device, *model, **aids)
        return self.is_on

    def is_tested(self) -> bool:
        """Say whether the server is the release that the adapters were written for."""
        return self._version.partition("+")[0] == self.tested_version

    def require_tested(self) -> None:
        """Refuse another release. An adapter that reads the server's own records calls it, since it has no trial."""
        if not self.is_tested():
            raise Refusal(f"its adapter has no trial, and is for {self.server} {self.tested_version} alone")

    @property
    def _version(self) -> str:
        return getattr(sys.modules[self.server], "__version__", "of an unknown version")

    def _name_untested(self, device: torch.device) -> str | None:
        arch = calls.arch_of(device)
        if self.is_tested() and arch in _TESTED_ARCHS:
            return None
        return f"{self.server} {self._version} on {arch or 'the CPU'}"

    def _try(self, untested: str, device: torch.device, start: Callable[[], Iterable[Check]]) -> None:
        """Run each check with the plugin off and then on, and leave it on only if all agree."""
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            self._turn_off(f"{untested} is untested, and its first call is in a CUDA graph, where no trial can run")
            return
        stage = "at its start"
        agreed = []
        try:
            checks = start()
            if not self.is_on:  # `start` has prepared a part of the model, whose trial failed
                return
            self._is_in_trial = True
            for name, check in checks:
                stage = f"on {name}"
                self.is_on = False
                theirs = check()
                self.is_on = True
                ours = check()
                torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=0)
                agreed.append(name)
        except Exception as error:
            if isinstance(error, Refusal) and not self._is_in_trial:  # of the model, which `once_built` reports
                raise
            cause = " ".join(f"{type(error).__name__}: {error}".split())
            self._turn_off(f"{untested} is untested, and the trial failed {stage} ({cause})")
        else:
            if agreed:
                self._log.info("dsa_indexer is untested with %s, but agrees on %s", untested, ", ".join(agreed))
        finally:
            self._is_in_trial = False

    def _add(self, target: str, parameters: str, bind: Callable[[Function], Function]) -> None:
        """Register a hook, which `bind` makes from the server's function."""

        def wrap(original: Function) -> Function:
            hook = bind(original)
            opaque = torch.compiler.disable(lambda *args, **kwargs: hook(*args, **kwargs))

            def replacement(*args: Any, **kwargs: Any) -> Any:
                if not self.is_on:
                    return original(*args, **kwargs)
                if torch.compiler.is_compiling():  # Dynamo cannot trace the server's kernels either
                    return opaque(*args, **kwargs)
                return hook(*args, **kwargs)

            return replacement

        passes_all_on = parameters.endswith("*args, **kwargs)")
        patch = Patch(target, None if passes_all_on else parameters, wrap)
        self._patches.setdefault(target.partition(":")[0], []).append(patch)

    def _with_fall_back(self, name: str, adapter: Function, original: Function) -> Function:
        def fall_back(args: tuple[Any, ...], kwargs: dict[str, Any], refusal: Refusal) -> Any:
            if self._is_in_trial:  # or the server would be compared with itself
                raise refusal
            self.note_left(name, str(refusal))
            return original(*map(computed, args), **{key: computed(value) for key, value in kwargs.items()})

        def hook(*args: Any, **kwargs: Any) -> Any:
            try:
                result = adapter(*args, **kwargs)
            except Refusal as refusal:
                return fall_back(args, kwargs, refusal)
            if type(result) is PendingScores:
                result.fall_back = functools.partial(fall_back, args, kwargs)
            self.note_served(name)
            return result

        return hook

    def note_left(self, name: str, reason: str) -> None:
        """Log once why something is left to the server."""
        if name not in self._left and reason not in self._unserved:
            self._left.add(name)
            self._log.warning("dsa_indexer leaves %s to the server: %s", name, reason)

    def _place_report(self, target: str, _module: ModuleType) -> None:
        def wrap(original: Function) -> Function:
            def build(*args: Any, **kwargs: Any) -> None:
                if self.is_on:
                    self.note_left(f"the scoring of {target.partition(':')[2]}", self._reports[target])
                original(*args, **kwargs)

            return build

        with contextlib.suppress(TargetChanged):
            apply_patches([Patch(f"{target}.__init__", None, wrap)])

    def _patch(self, imported: ModuleType) -> None:
        """Place a module's hooks, also in the server's modules that have imported its functions by name already."""
        before = vars(imported).copy()
        try:
            apply_patches(self._patches[imported.__name__])
        except TargetChanged as error:
            if imported.__name__ in self._optional:
                self.note_left(imported.__name__, str(error))
            else:
                self._turn_off(str(error))
            return
        for target, digest, hook in self._shortcuts:
            module_name, _, name = target.partition(":")
            if module_name == imported.__name__:
                self._place_shortcut(before.get(name), digest, hook)
        importers = [each for name, each in sys.modules.copy().items() if name.startswith(f"{self.server}.")]
        for name, original in before.items():
            replacement = vars(imported)[name]
            if replacement is original or getattr(original, "__module__", None) != imported.__name__:
                continue
            for importer in importers:
                if getattr(importer, "__dict__", {}).get(name) is original:
                    setattr(importer, name, replacement)

    def _place_shortcut(self, decorated: Any, digest: str, hook: Function) -> None:
        """Put a hook between a decorator's wrapper and the body that it calls.

        torch's dispatcher holds the wrapper of a custom op, so replacing its name would not reach those callers.
        """
        body = getattr(decorated, "__wrapped__", None)
        if body is None or hashlib.sha256(inspect.getsource(body).encode()).hexdigest() != digest:
            return

        def replacement(*args: Any, **kwargs: Any) -> Any:
            return hook(body, *args, **kwargs) if self.is_on else body(*args, **kwargs)

        for cell in decorated.__closure__:
            if cell.cell_contents is body:
                cell.cell_contents = replacement

    def _turn_off(self, reason: str) -> None:
        """Turn all hooks off, since they rely on each other."""
        self.is_on = False
        self._log.error("dsa_indexer is off despite DSA_INDEXER_PLUGIN, so the server's own indexer runs: %s", reason)


def _current_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")
