"""Makes a stack's own code importable, from the folder that `fetch` filled and `$STACKS` names."""

import os
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType


def use(stack, stubs=()):
    """Put the stack first on the path, and return its folder. Call it before importing the stack.

    `stubs` names the modules that cannot be had without a GPU or a compiler. The stack's own imports of them, and of
    their submodules, get a stand-in unless they are installed. Other libraries, torch among them, still miss them.
    """
    if "STACKS" not in os.environ:
        raise RuntimeError("STACKS is not set: run `tests/stacks/fetch FOLDER`, then `tests/stacks/run FOLDER`")
    folder = Path(os.environ["STACKS"], stack).resolve(strict=True)
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    sys.meta_path.append(_StubFinder(str(folder), stubs))
    return folder


class _StubType(type):
    def __getattr__(cls, name):
        return _stub(cls.__qualname__, name)

    def __getitem__(cls, _):
        return cls


class Stub(metaclass=_StubType):
    """Serves as a base class, an annotation or a decorator, which is all that importing needs. It computes nothing."""

    def __init__(self, *args, **kwargs):
        pass

    def __init_subclass__(cls, **kwargs):
        pass

    def __call__(self, *args, **kwargs):
        return self

    def __getattr__(self, name):
        return _stub(type(self).__qualname__, name)


def _stub(owner, name):
    if name.startswith("__"):
        raise AttributeError(name)
    return _StubType(f"{owner}.{name}", (Stub,), {})


class _StubFinder:
    def __init__(self, folder, names):
        self.folder, self.prefixes = folder, tuple(f"{name}." for name in names)

    def find_spec(self, name, *_):
        if f"{name}.".startswith(self.prefixes) and _importing_file().startswith(self.folder):
            return ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        module = ModuleType(spec.name)
        module.__getattr__ = lambda name: vars(module).setdefault(name, _stub(spec.name, name))
        return module

    def exec_module(self, module):
        pass


def _importing_file():
    frame = sys._getframe(2)
    while "importlib" in frame.f_code.co_filename:
        frame = frame.f_back
    return frame.f_code.co_filename
