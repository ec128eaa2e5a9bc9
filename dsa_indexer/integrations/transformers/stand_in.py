"""The base of the objects that an indexer handles in place of tensors. It refuses all that a subclass lacks."""

from collections.abc import Callable
from typing import Any, NoReturn

# Python looks these up on the class, past `__getattr__`. Left alone, some would answer without an error: `==`, `bool`,
# and `*=`, which would rebind one name where a tensor changes under all its names.
_BINARY = "add sub mul matmul truediv floordiv mod pow and or xor lshift rshift"
_OTHERS = "eq ne lt le gt ge neg pos abs invert bool int float index len iter contains getitem setitem"
_OPERATORS = _OTHERS.split() + [prefix + name for name in _BINARY.split() for prefix in ("", "r", "i")]


def refuse(action: str) -> NoReturn:
    """Raise the error for an indexer that takes a step whose result the patch cannot vouch for."""
    raise RuntimeError(
        f"the indexer {action}, so the patch cannot show that it would give the model's own answer: unpatch this model"
    )


class StandIn:
    """Takes a tensor's place. No operation changes it: each returns a new stand-in, or raises."""

    what = "tensors"  # its name in errors

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # Python and torch probe for such names
            raise AttributeError(name)
        refuse(f"uses .{name} of its {self.what}")  # not an AttributeError, which `hasattr` would swallow

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        refuse(f"passes its {cls.what} to {func.__name__}")


def _refusing(operator: str) -> Callable[..., NoReturn]:
    def method(self: StandIn, *_: Any) -> NoReturn:
        refuse(f"applies {operator} to its {self.what}")

    return method


for _name in _OPERATORS:
    setattr(StandIn, f"__{_name}__", _refusing(f"__{_name}__"))
