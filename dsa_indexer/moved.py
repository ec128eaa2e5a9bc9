"""Keeps the modules of version 0.1.0 importable under their old paths, with their old names."""

import importlib
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# An old module, and the modules that now hold its names, in the order of the search. All are within this package.
MODULES: dict[str, tuple[str, ...]] = {
    "api": ("ops.top_k.api",),
    "call": ("ops.top_k.call", "ops.results"),
    "dispatch": ("ops.top_k.dispatch",),
    "launch": ("ops.top_k.launch", "ops.target"),
    "plan": ("ops.top_k.plan", "kernels.top_k.config", "kernels.select.sizes", "kernels.archs", "ops.target"),
    "reference": ("ops.top_k.reference", "ops.windows", "ops.placement"),
    "validation": ("ops.top_k.validation", "ops.checks"),
    "verify": ("ops.top_k.verify",),
    **{f"gate.{name}": (f"gate.top_k.{name}",) for name in ("cases", "distributions", "draw", "geometry")},
    "gate.founding": ("gate.top_k.known_faults",),
    **{f"gate.{name}": (f"gate.top_k.{name}",) for name in ("runner", "styles", "sweep")},
    **{f"replay.{name}": (f"replay.top_k.{name}",) for name in ("arguments", "dumps", "explain", "plot")},
    "replay.kernels": ("replay.top_k.foreign", "replay.worker"),
    "replay.child": ("child",),
    "replay.guarded": ("harness.guarded",),
    "replay.sanitizer": ("harness.sanitizer",),
    "jit.warm": ("jit.ahead", "warming"),
}
# An old module's name, and what its new module calls it.
RENAMED: dict[str, str] = {"plan.STEP": "ITEMS_PER_BATCH"}
# A name that left a module which still exists, and its new module. The old one ends with `forward_from`.
DEPARTED: dict[str, str] = {
    "capture.file.load": "capture.reading",
    "capture.file.read": "capture.reading",
    "capture.recording.map_tensors": "ops.operator",
    "replay.inputs.example": "replay.top_k.example",
    "replay.verdict.one_line": "child",
}

_PREFIX = f"{__package__}."


class _Importer:
    """Makes a stand-in for an old module, filled with the names of its successors."""

    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        is_old = name.startswith(_PREFIX) and name.removeprefix(_PREFIX) in MODULES
        return ModuleSpec(name, self) if is_old else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        old = module.__name__.removeprefix(_PREFIX)
        for home in reversed(MODULES[old]):
            names = vars(importlib.import_module(_PREFIX + home))
            vars(module).update({name: value for name, value in names.items() if not name.startswith("_")})
        for path, new in RENAMED.items():
            owner, _, name = path.rpartition(".")
            if owner == old:
                setattr(module, name, getattr(module, new))


def install() -> None:
    sys.meta_path.append(_Importer())


def forward_from(module: str) -> Callable[[str], Any]:
    """A module's `__getattr__`, for its names in `DEPARTED`."""

    def find(name: str) -> Any:
        home = DEPARTED.get(f"{module.removeprefix(_PREFIX)}.{name}")
        if home is None:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        return getattr(importlib.import_module(_PREFIX + home), name)

    return find


def old_module(name: str) -> ModuleType:
    """The package's `__getattr__`, since importing the package used to import most of them."""
    if name not in MODULES:
        raise AttributeError(f"module {__package__!r} has no attribute {name!r}")
    return importlib.import_module(_PREFIX + name)
