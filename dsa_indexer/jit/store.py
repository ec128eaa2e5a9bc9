"""The cache folder. An entry is one file: an object file followed by a checksum of its name and bytes."""

import contextlib
import fcntl
import hashlib
import os
import re
import uuid
from collections.abc import Iterator
from pathlib import Path

_CHECKSUM_BYTES = 32
_OURS = re.compile(r".+-[0-9a-f]{16}\.(o|lock|[0-9a-f]{32}\.partial)")  # the folder may hold other people's files


def folder() -> Path:
    """Return the cache folder, which may not exist yet."""
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(os.path.expanduser(os.environ.get("DSA_INDEXER_CACHE_DIR") or user_cache / "dsa_indexer"))


def path_of(name: str) -> Path:
    return folder() / f"{name}.o"


def read(name: str) -> bytes | None:
    """Return the entry's object file, or None if it is missing, unreadable or damaged."""
    try:
        entry = path_of(name).read_bytes()
    except OSError:
        return None
    binary = entry[:-_CHECKSUM_BYTES]
    return binary if entry[-_CHECKSUM_BYTES:] == _checksum(name, binary) else None


def write(name: str, binary: bytes) -> None:
    """Publish an entry by renaming it into place, so that a reader sees a whole entry or none."""
    folder().mkdir(parents=True, exist_ok=True)
    partial = folder() / f"{name}.{uuid.uuid4().hex}.partial"
    try:
        partial.write_bytes(binary + _checksum(name, binary))
        partial.replace(path_of(name))
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def building(name: str) -> Iterator[None]:
    """Wait for any other process that is building this entry. The lock dies with its holder.

    It only saves work, so a folder that cannot be locked is used without it.
    """
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError):
            folder().mkdir(parents=True, exist_ok=True)
            fcntl.lockf(held.enter_context((folder() / f"{name}.lock").open("w")), fcntl.LOCK_EX)
        yield


def names() -> list[str]:
    """List every entry, whether or not it is intact or belongs to this version."""
    return [path.stem for path in _files() if path.suffix == ".o"]


def clear() -> None:
    """Remove the entries, their locks and whatever a killed writer left."""
    for path in _files():
        path.unlink(missing_ok=True)


def _files() -> list[Path]:
    return sorted(path for path in folder().glob("*") if _OURS.fullmatch(path.name))


def _checksum(name: str, binary: bytes) -> bytes:
    return hashlib.sha256(name.encode() + binary).digest()
