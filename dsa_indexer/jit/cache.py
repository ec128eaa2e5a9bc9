"""Finds a config's kernel in memory, then on disk, and compiles it only if neither has it."""

import contextlib
import logging
import os
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from dsa_indexer.jit import key, store
from dsa_indexer.jit.config import Config

Kernel = Callable[..., Any]

log = logging.getLogger("dsa_indexer")
_loaded: dict[Config, Kernel] = {}
_dsl_lock = threading.RLock()  # the DSL is not thread-safe
# A fork waits for a compile in another thread, or the child would inherit a held lock and a half-run DSL.
os.register_at_fork(before=_dsl_lock.acquire, after_in_parent=_dsl_lock.release, after_in_child=_dsl_lock.release)


def load(config: Config) -> Kernel:
    """The kernel for `config`. Safe to call from any thread."""
    kernel = _loaded.get(config)
    if kernel is None:
        with _dsl_lock:
            if config not in _loaded:
                _loaded[config] = _link(_fetch(config))
            kernel = _loaded[config]
    return kernel


def compile_binary(config: Config) -> bytes:
    """The object file for `config`, freshly compiled."""
    from dsa_indexer.jit import build

    with _dsl_lock, _naming_the_toolchain(), _memory_file() as path:
        build.build(config, path)
        return path.read_bytes()


def _fetch(config: Config) -> bytes:
    name = key.entry_name(config)
    if binary := store.read(name):
        return binary
    if os.environ.get("DSA_INDEXER_NO_COMPILE", "") not in ("", "0"):
        raise RuntimeError(
            f"DSA_INDEXER_NO_COMPILE is set, and {store.path_of(name)} is missing or damaged: run `dsa-indexer warm "
            f"--arch {config.arch} {config.warm_flags}` with {key.toolchain()}"
        )
    log.warning("dsa_indexer: compiling %s, once for %s. `dsa-indexer warm` does this ahead.", name, store.folder())
    with store.building(name):
        return store.read(name) or _compile_and_keep(config, name)


def _compile_and_keep(config: Config, name: str) -> bytes:
    binary = compile_binary(config)
    try:
        store.write(name, binary)
    except OSError as error:
        log.warning("dsa_indexer: the next process will compile %s again (%s). Set DSA_INDEXER_CACHE_DIR.", name, error)
    return binary


def _link(binary: bytes) -> Kernel:
    """Load the very bytes that were checked, whatever has happened to the entry since."""
    from dsa_indexer.jit import build

    with _naming_the_toolchain(), _memory_file() as path:
        path.write_bytes(binary)
        return build.load_object(path)


@contextlib.contextmanager
def _naming_the_toolchain() -> Iterator[None]:
    """A mix of versions may import, and fail only when it is used."""
    try:
        yield
    except Exception as error:
        error.add_note(key.installed_parts())
        raise


@contextlib.contextmanager
def _memory_file() -> Iterator[Path]:
    """The DSL exports to and loads from paths. This one needs no disk, so a full one cannot fail a call."""
    with open(os.memfd_create("dsa_indexer"), "rb") as file:
        yield Path(f"/proc/self/fd/{file.fileno()}")
