"""Finds a config's kernel in memory, then on disk, and compiles it only if neither has it."""

import contextlib
import logging
import os
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from dsa_indexer.jit import key, store
from dsa_indexer.jit.config import SYMBOL, Config

Kernel = Callable[..., Any]

log = logging.getLogger("dsa_indexer")
_loaded: dict[Config, Kernel] = {}
_dsl_lock = threading.RLock()  # the DSL is not thread-safe
# A fork waits for a compile in another thread, or the child would inherit a held lock and a half-run DSL.
os.register_at_fork(before=_dsl_lock.acquire, after_in_parent=_dsl_lock.release, after_in_child=_dsl_lock.release)


def load(config: Config) -> Kernel:
    """Return the kernel for `config`. It is safe to call from any thread."""
    kernel = _loaded.get(config)
    if kernel is None:
        with _dsl_lock:
            if config not in _loaded:
                _loaded[config] = _link(_fetch(config))
            kernel = _loaded[config]
    return kernel


def may_compile() -> bool:
    """Say whether a miss is compiled, which DSA_INDEXER_NO_COMPILE forbids."""
    return os.environ.get("DSA_INDEXER_NO_COMPILE", "") in ("", "0")


def build_entry(config: Config, name: str) -> None:
    """Compile and store the entry that another process wants, unless this one would give it another name."""
    if key.entry_name(config) != name:  # this process started later, and may have imported another release
        raise key.restart_error(config)
    with store.building(name):
        if not store.read(name):
            with key.true_to_name(config):
                binary = compile_binary(config)
            store.write(name, binary)


def compile_binary(config: Config) -> bytes:
    """Compile `config` and return its object file, past the cache."""
    from dsa_indexer.jit import build

    with _dsl_lock, _naming_the_toolchain(), _memory_file() as path:
        build.build(config, path)
        return path.read_bytes()


def _fetch(config: Config) -> bytes:
    """Return the object file from the cache, or else compile it and store it if the folder allows."""
    name = key.entry_name(config)
    if binary := store.read(name):
        return binary
    key.require_unchanged(config)  # first, since after an upgrade `warm` cannot build this entry either
    if not may_compile():
        raise RuntimeError(
            f"DSA_INDEXER_NO_COMPILE is set, and {store.path_of(name)} is missing or damaged: run `dsa-indexer warm "
            f"--arch {config.arch} {config.warm_flags}` with {key.toolchain()}"
        )
    log.warning("dsa_indexer: compiling %s, once for %s. `dsa-indexer warm` does this ahead.", name, store.folder())
    with store.building(name):
        if binary := store.read(name):  # another process built it while this one waited
            return binary
        with key.true_to_name(config):
            binary = compile_binary(config)
        try:
            store.write(name, binary)
        except OSError as error:
            log.warning(
                "dsa_indexer: the next process will compile %s again (%s). Set DSA_INDEXER_CACHE_DIR.", name, error
            )
        return binary


def _link(binary: bytes) -> Kernel:
    """Load the very bytes that were checked, whatever has happened to the entry since.

    It imports nothing of this package, so a cache hit still works once an upgrade has replaced the files.
    """
    from cutlass.cute.runtime import load_module

    with _naming_the_toolchain(), _memory_file() as path:
        path.write_bytes(binary)
        return load_module(str(path), enable_tvm_ffi=True)[SYMBOL]


@contextlib.contextmanager
def _naming_the_toolchain() -> Iterator[None]:
    """Add the toolchain's versions to any error, since a mix of them may import and fail only when it is used."""
    try:
        yield
    except Exception as error:
        error.add_note(key.installed_parts())
        raise


@contextlib.contextmanager
def _memory_file() -> Iterator[Path]:
    """Give the DSL a path to export to or load from that needs no disk, so that a full one cannot fail a call."""
    with open(os.memfd_create("dsa_indexer"), "rb") as file:
        yield Path(f"/proc/self/fd/{file.fileno()}")
