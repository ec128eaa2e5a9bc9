"""Tells the user's mistakes and the machine's limits from a fault of the kernel, or of these tools."""

import contextlib
import re
import signal
from collections.abc import Iterator

from dsa_indexer.child import ChildDied

BAD_INPUT_CODE = 2
TOOL_ERROR_CODE = 3

_OUT_OF_MEMORY = re.compile(r"MemoryError|out of memory|can't allocate memory")  # Python's, CUDA's and torch's words


class BadInput(ValueError):
    """A file or a flag cannot be used. Any other exception in a tool is the tool's own failure."""


@contextlib.contextmanager
def refusing() -> Iterator[None]:
    """Turn the ValueError or TypeError of the library's own checks of arguments into `BadInput`."""
    try:
        yield
    except (ValueError, TypeError) as error:
        raise BadInput(str(error)) from error


def is_out_of_memory(error: BaseException) -> bool:
    """Tell whether this process or a child ran out of memory.

    No fault of a kernel ends in SIGKILL, but that is how Linux takes memory back.
    """
    if isinstance(error, ChildDied):
        return error.code == -signal.SIGKILL
    return bool(_OUT_OF_MEMORY.search(f"{type(error).__name__}: {error}"))


def explain_error(error: BaseException) -> str:
    """Put a child's error in one line."""
    killed = isinstance(error, ChildDied) and is_out_of_memory(error)
    return f"{error}, probably for lack of memory" if killed else str(error)


def printable(text: str) -> str:
    """Drop colours, and escape what no terminal or XML file takes, such as the bytes of a Latin-1 name."""
    plain = re.sub(r"\x1b\[[0-?]*[ -/]*[@-~]", "", text)
    return "".join(each if each.isprintable() or each in "\n\t" else ascii(each)[1:-1] for each in plain)
