"""The package's source as it was when this process imported it, whatever an upgrade has done to the files since.

`dsa_indexer/__init__.py` imports this module first, so the snapshot is older than any code that it describes.
"""

import functools
import hashlib
import os
import re
from pathlib import Path
from typing import NamedTuple

_PACKAGE = Path(__file__).parents[1]
_COMPILER_SOURCES = ("jit/build.py", "jit/config.py", "jit/portable.py")  # they shape every binary


class Source(NamedTuple):
    digest: str
    modified: int  # it shows even a change that was undone


Snapshot = dict[str, Source]  # by path within the package


def take_snapshot(patterns: tuple[str, ...] = ("**/*.py",)) -> Snapshot:
    """Read from the disk the files that a config's `sources` match, or by default all of the package's."""
    matches = _matcher(patterns).fullmatch
    snapshot = {}
    for folder, subfolders, names in os.walk(_PACKAGE):
        subfolders[:] = [name for name in subfolders if name != "__pycache__"]
        for name in names:
            path = f"{folder}/{name}".removeprefix(f"{_PACKAGE}/")
            if matches(path) and not name.startswith("."):  # an editor's lock file may be a broken link
                with open(f"{folder}/{name}", "rb") as file:
                    digest = hashlib.sha256(file.read()).hexdigest()
                    snapshot[path] = Source(digest, os.fstat(file.fileno()).st_mtime_ns)
    return snapshot


def digest_of(snapshot: Snapshot) -> str:
    """Digest the files' names and contents. Installing the same release again leaves it as it is."""
    contents = sorted((path, source.digest) for path, source in snapshot.items())
    return hashlib.sha256(repr(contents).encode()).hexdigest()


@functools.cache
def imported_digest(patterns: tuple[str, ...]) -> str:
    """Digest the files that a config's `sources` match, as they were at import."""
    matches = _matcher(patterns).fullmatch
    return digest_of({path: source for path, source in _imported.items() if matches(path)})


def require_whole_import() -> None:
    """Raise if a file changed while the package was being imported, which leaves modules of two releases."""
    if take_snapshot() != _imported:
        raise ImportError(f"the files in {_PACKAGE} changed while they were being imported: restart the process")


def _matcher(patterns: tuple[str, ...]) -> re.Pattern[str]:
    """Translate globs, so that they also find files that the disk no longer has. `PurePath.match` lacks `**`."""
    escaped = "|".join(map(re.escape, (*patterns, *_COMPILER_SOURCES)))
    return re.compile(escaped.replace(r"\*\*/", "(.*/)?").replace(r"\*", "[^/]*"))


_imported = take_snapshot()
