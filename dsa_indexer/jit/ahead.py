"""Compiles ahead of time, in parallel, with or without a GPU."""

import os
import tempfile
from collections.abc import Iterable
from pathlib import Path

from tqdm import tqdm

from dsa_indexer.child import Child, share
from dsa_indexer.jit import cache, key, store
from dsa_indexer.jit.config import Config

_MAX_JOBS = 16  # each one holds torch and the DSL in memory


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


def job_count(jobs: int | None) -> int:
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
    """What went wrong, if anything. The other binaries are still built."""
    try:
        child.call(cache.build_entry, config, key.entry_name(config))
    except ChildProcessError as error:
        return f"{config.label}: {error}. {key.installed_parts()}"
    return None
