"""Compiles ahead of time, in parallel, with or without a GPU."""

import contextlib
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from dsa_indexer import launch, plan
from dsa_indexer.jit import cache, key, store
from dsa_indexer.plan import Config

_MAX_JOBS = 16  # each one holds torch and the DSL in memory


def warm(
    k: int | Iterable[int],
    dtype: torch.dtype | str | Iterable[torch.dtype | str] = torch.float32,
    arch: str | Iterable[str] | None = None,
    *,
    jobs: int | None = None,
    progress: bool = True,
) -> list[Path]:
    """Put every binary that these values of k and dtypes can need into the cache, so that no shape compiles later.

    Args:
        k: One value or several.
        dtype: The scores' dtype, or several.
        arch: Such as "sm_100a", or several. The default is the current GPU's. With one given, no GPU is needed.
        jobs: How many compiles run at once. The default is one a core, up to 16.
        progress: Show a progress bar on stderr.

    Returns:
        The cache entries, including those that were already there.
    """
    ks, dtypes = [checked_k(each) for each in _several(k)], [_dtype_name(each) for each in _several(dtype)]
    archs = [arch_name(each) for each in _several(_current_arch() if arch is None else arch)]
    configs = [config for arch in archs for dtype in dtypes for k in ks for config in plan.variants(dtype, k, arch)]
    return warm_configs(configs, jobs, progress)


def warm_configs(configs: Iterable[Config], jobs: int | None = None, progress: bool = True) -> list[Path]:
    jobs = job_count(jobs)
    names = {config: key.entry_name(config) for config in configs}
    if missing := [config for config, name in names.items() if not store.read(name)]:
        _require_writable(store.folder())
        shares = [missing[first::jobs] for first in range(min(jobs, len(missing)))]
        for _ in tqdm(_run_workers(shares), "compiling", total=len(missing), unit="binary", disable=not progress):
            pass
        if failed := [names[config] for config in missing if not store.read(names[config])]:
            raise ChildProcessError(f"{len(failed)} binaries were not built, first {failed[0]}: see the errors above")
    return [store.path_of(name) for name in names.values()]


def job_count(jobs: int | None) -> int:
    if jobs is not None and jobs < 1:
        raise ValueError(f"jobs must be at least 1, got {jobs}")
    return jobs or min(len(os.sched_getaffinity(0)), _MAX_JOBS)


def checked_k(k: int) -> int:
    if type(k) is not int or not 1 <= k <= plan.MAX_K:
        raise ValueError(f"k must be an int from 1 to {plan.MAX_K}, got {k!r}")
    return k


def arch_name(arch: str) -> str:
    """The supported name, for one given with or without its final "a"."""
    name = f"{str(arch).removesuffix('a')}a"
    if name not in plan.ARCHS:
        raise ValueError(f"arch must be one of {', '.join(plan.ARCHS)}, got {arch!r}")
    return name


def _dtype_name(dtype: torch.dtype | str) -> str:
    name = str(dtype).removeprefix("torch.")
    if name not in plan.ITEM_BYTES:
        raise ValueError(f"dtype must be one of {', '.join(plan.ITEM_BYTES)}, got {dtype}")
    return name


def _current_arch() -> str:
    if not torch.cuda.is_available():
        raise ValueError(f"there is no GPU to take the arch from: give one of {', '.join(plan.ARCHS)}")
    return launch.target_of(torch.cuda.current_device()).arch


def _several(value: Any) -> list[Any]:
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def _require_writable(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise OSError(f"cannot write to the cache {folder} ({error.strerror}): set DSA_INDEXER_CACHE_DIR") from error


def _run_workers(shares: Sequence[Sequence[Config]]) -> Iterator[str]:
    """One process a share, and a line for each finished binary. multiprocessing would run the caller's script again."""
    read_end, write_end = os.pipe()
    command = [sys.executable, "-c", f"import {__name__} as warm; warm._work({write_end})"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    with open(read_end) as finished, contextlib.ExitStack() as workers:
        with open(write_end, "w"):
            for share in shares:
                worker = subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[write_end], env=environment)
                workers.enter_context(worker)
                workers.callback(worker.kill)
                assert worker.stdin is not None
                with worker.stdin:
                    pickle.dump(share, worker.stdin)
        yield from finished


def _work(finished: int) -> None:
    for config in pickle.load(sys.stdin.buffer):
        name = key.entry_name(config)
        with store.building(name):
            if not store.read(name):
                store.write(name, cache.compile_binary(config))
        os.write(finished, b"\n")
