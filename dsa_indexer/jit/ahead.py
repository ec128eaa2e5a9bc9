"""Compiles ahead of time, in parallel, with or without a GPU."""

import contextlib
import logging
import os
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

from tqdm import tqdm

from dsa_indexer.child import Child, share
from dsa_indexer.jit import cache, key, store
from dsa_indexer.jit.config import Config

_MAX_JOBS = 16  # each one holds torch and the DSL in memory

log = logging.getLogger("dsa_indexer")


def warm_configs(configs: Iterable[Config], jobs: int | None = None, progress: bool = True) -> list[Path]:
    """Put these configs' binaries into the cache, and return their entries."""
    jobs = job_count(jobs)
    names = {config: key.entry_name(config) for config in configs}
    if missing := [config for config, name in names.items() if not store.read(name)]:
        _require_writable(store.folder())
        builds = share(_build_in, missing, min(jobs, len(missing)))
        counted = tqdm(builds, "compiling", total=len(missing), unit="binary", disable=not progress)
        if failures := [failure for failure in counted if failure]:
            raise ChildProcessError(f"{len(failures)} binaries were not built, first {failures[0]}")
    return [store.path_of(name) for name in names.values()]


def load_configs(configs: Sequence[Config]) -> None:
    """Load these configs' kernels into this process, after compiling in parallel those that the cache lacks."""
    missing = [config for config in configs if not store.read(key.entry_name(config))]
    if missing and cache.may_compile():
        log.warning(
            "dsa_indexer: compiling %d binaries, once for %s. `dsa-indexer warm` does this ahead.",
            len(missing),
            store.folder(),
        )
        # A server's ranks start together. One compiles and the others wait, or each would start its own children.
        # If the folder is read-only or a child fails, `cache.load` compiles in this process, and raises what is wrong.
        with store.building(f"all-with-{key.entry_name(configs[0])}"), contextlib.suppress(OSError):
            warm_configs(missing, progress=False)
    for config in configs:
        cache.load(config)


def job_count(jobs: int | None) -> int:
    """Return how many compiles run at once: `jobs`, or by default one for each core."""
    if jobs is not None and jobs < 1:
        raise ValueError(f"jobs must be at least 1, got {jobs}")
    return jobs or min(len(os.sched_getaffinity(0)), _MAX_JOBS)


def _require_writable(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise OSError(f"cannot write to the cache {folder} ({error.strerror}): set DSA_INDEXER_CACHE_DIR") from error


def _build_in(child: Child, config: Config) -> str | None:
    """Build one binary in a child, and return what went wrong, if anything, so that the others are still built."""
    try:
        child.call(cache.build_entry, config, key.entry_name(config))
    except ChildProcessError as error:
        return f"{config.label}: {error}. {key.installed_parts()}"
    return None
