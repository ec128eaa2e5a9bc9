"""The binary cache, with a fake in place of the slow compile."""

import dataclasses
import errno
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import dsa_indexer.jit
from dsa_indexer import cli
from dsa_indexer.jit import cache, key, sources, store
from dsa_indexer.ops.top_k.launch import shrunken_top_k, top_k_variants

CONFIG, OTHER, *_ = top_k_variants("float32", 2048, "sm_90a")
FORK = multiprocessing.get_context("fork")


class FakeBuild(types.ModuleType):
    """A config's binary is its repr, and loading one gives its bytes. Compiles are counted across processes."""

    def __init__(self):
        super().__init__("build")
        self.count = FORK.Value("i", 0)
        self.meanwhile = lambda: None

    def build(self, config, path):
        with self.count.get_lock():
            self.count.value += 1
        self.meanwhile()
        path.write_text(repr(config))


@pytest.fixture(autouse=True)
def build(monkeypatch, tmp_path):
    fake = FakeBuild()
    monkeypatch.setattr(dsa_indexer.jit, "build", fake, raising=False)
    monkeypatch.setattr(cache, "_link", bytes.decode)
    monkeypatch.setattr(key, "_first_toolchain", lambda: key.Toolchain("a toolchain", []))
    monkeypatch.setattr(key, "_toolchain_is_as_imported", lambda: True)
    monkeypatch.setattr(key, "_mixes_releases", False)
    monkeypatch.setattr(cache, "_loaded", {})
    monkeypatch.setenv("DSA_INDEXER_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("DSA_INDEXER_NO_COMPILE", raising=False)
    return fake


def load_afresh(config=CONFIG):
    cache._loaded.clear()
    assert cache.load(config) == repr(config)


def entry(config=CONFIG):
    return store.path_of(key.entry_name(config))


def exit_codes(*targets):
    processes = [FORK.Process(target=target, daemon=True) for target in targets]
    for process in processes:
        process.start()
    for process in processes:
        process.join(60)
    return [process.exitcode for process in processes]


def test_a_compile_is_logged_and_happens_once(build, caplog):
    load_afresh()
    assert [(record.levelname, CONFIG.label in record.message) for record in caplog.records] == [("WARNING", True)]
    load_afresh()
    entry().unlink()
    assert cache.load(CONFIG) == repr(CONFIG)
    assert build.count.value == len(caplog.records) == 1


def test_the_key_covers_config_arch_source_and_toolchain(monkeypatch):
    configs = (CONFIG, shrunken_top_k(CONFIG), dataclasses.replace(CONFIG, arch="sm_100a"))
    names = [key.entry_name(config) for config in configs]
    for module, part in (sources, "imported_digest"), (key, "toolchain"):
        monkeypatch.setattr(module, part, lambda *_: "another")
        names.append(key.entry_name(CONFIG))
    assert len(set(names)) == 5


@pytest.fixture
def installed(monkeypatch, tmp_path):
    """A copy of the package, which stands for the files that this process has imported."""
    package = shutil.copytree(sources._PACKAGE, tmp_path / "package", ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setattr(sources, "_PACKAGE", package)
    monkeypatch.setattr(sources, "_imported", sources.take_snapshot())
    sources.imported_digest.cache_clear()
    yield package
    sources.imported_digest.cache_clear()


def edit(path):
    path.write_text(path.read_text() + "# a later release\n")


KERNEL = f"{CONFIG.entry.removeprefix('dsa_indexer.').replace('.', '/')}.py"
UPGRADES = {
    "a kernel is edited": lambda package: edit(package / KERNEL),
    "the compile is edited": lambda package: edit(package / "jit/build.py"),
    "a file is added": lambda package: (package / "kernels/new.py").touch(),
    "a file is renamed": lambda package: (package / KERNEL).rename(package / KERNEL.replace(".py", "2.py")),
    "all is removed": shutil.rmtree,
}


@pytest.mark.parametrize("patterns", [CONFIG.sources, ("kernels/**/*.py",), ("kernels/*.py", "ops/calls.py")])
def test_a_snapshot_has_the_files_that_a_glob_finds(patterns):
    package = sources._PACKAGE
    found = {path for pattern in (*patterns, *sources._COMPILER_SOURCES) for path in package.glob(pattern)}
    assert {package / path for path in sources.take_snapshot(patterns)} == found


@pytest.mark.parametrize("upgrade", UPGRADES)
def test_an_upgrade_changes_the_names_for_new_processes_alone(installed, upgrade):
    before = sources.digest_of(sources.take_snapshot(CONFIG.sources))
    UPGRADES[upgrade](installed)
    assert sources.digest_of(sources.take_snapshot(CONFIG.sources)) != before
    assert sources.imported_digest(CONFIG.sources) == before


@pytest.mark.parametrize("no_compile", ["", "1"])
@pytest.mark.parametrize("upgrade", UPGRADES)
def test_after_an_upgrade_a_hit_works_and_a_miss_asks_for_a_restart(installed, build, monkeypatch, upgrade, no_compile):
    load_afresh()
    monkeypatch.setenv("DSA_INDEXER_NO_COMPILE", no_compile)
    UPGRADES[upgrade](installed)
    load_afresh()
    with pytest.raises(RuntimeError, match="restart"):
        load_afresh(OTHER)
    assert store.names() == [entry().stem] and build.count.value == 1


@pytest.mark.parametrize("way", [cache.load, lambda config: cache.build_entry(config, key.entry_name(config))])
@pytest.mark.parametrize("outcome", ["compiles", "fails", "is undone at once"])
def test_an_upgrade_during_a_compile_stores_nothing_even_once_it_is_undone(installed, build, way, outcome):
    released = (installed / KERNEL).read_text()

    def upgrade():
        edit(installed / KERNEL)
        if outcome == "fails":
            raise ValueError("obscure")
        if outcome == "is undone at once":
            (installed / KERNEL).write_text(released)

    build.meanwhile = upgrade
    with pytest.raises(RuntimeError, match="restart"):
        way(CONFIG)
    build.meanwhile = lambda: None
    (installed / KERNEL).write_text(released)
    with pytest.raises(RuntimeError, match="restart"):
        way(CONFIG)
    assert store.names() == []


def test_a_change_that_leaves_the_kernels_as_they_were_needs_no_restart(installed):
    (installed / KERNEL).write_text((installed / KERNEL).read_text())
    edit(installed / "cli/cache.py")
    load_afresh()
    assert store.names() == [entry().stem]


def test_a_change_during_the_import_is_an_error(installed):
    sources.require_whole_import()
    edit(installed / "ops/calls.py")
    with pytest.raises(ImportError, match="restart"):
        sources.require_whole_import()


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-40], lambda data: b"?" + data[1:]])
def test_a_damaged_entry_is_rebuilt(damage, build):
    load_afresh()
    intact = entry().read_bytes()
    entry().write_bytes(damage(intact))
    load_afresh()
    assert entry().read_bytes() == intact and build.count.value == 2


def test_an_entry_under_another_name_is_not_used():
    load_afresh()
    entry().rename(entry(OTHER))
    load_afresh(OTHER)


def test_eight_processes_on_a_cold_cache_compile_once(build):
    barrier = FORK.Barrier(8)
    assert exit_codes(*[lambda: (barrier.wait(), load_afresh())] * 8) == [0] * 8
    assert build.count.value == 1


def test_eight_threads_compile_once(build):
    barrier = threading.Barrier(8)
    with ThreadPoolExecutor(8) as pool:
        kernels = list(pool.map(lambda _: (barrier.wait(), cache.load(CONFIG))[1], range(8)))
    assert kernels == [repr(CONFIG)] * 8 and build.count.value == 1


def test_a_killed_writer_leaves_no_entry_and_no_lock():
    def die_before_publishing():
        Path.replace = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        load_afresh()

    assert exit_codes(die_before_publishing) == [-signal.SIGKILL]
    assert not entry().exists()
    assert exit_codes(load_afresh) == [0]
    store.clear()
    assert not list(store.folder().iterdir())


def test_a_fork_during_a_compile_can_load(build):
    compiling, forking = threading.Event(), threading.Event()
    build.meanwhile = lambda: (compiling.set(), forking.wait())
    with ThreadPoolExecutor(1) as pool:
        pool.submit(cache.load, CONFIG)
        compiling.wait()
        threading.Timer(0.1, forking.set).start()
        assert exit_codes(lambda: load_afresh(OTHER)) == [0]


def fail_writes(monkeypatch, number):
    """Permissions would not stop root."""
    real_open = Path.open

    def refusing_open(path, mode="r", *args, **kwargs):
        if "w" in mode and path.parent == store.folder():
            if number == errno.ENOSPC:
                path.touch()
            raise OSError(number, os.strerror(number))
        return real_open(path, mode, *args, **kwargs)

    monkeypatch.setattr(Path, "open", refusing_open)


def test_a_read_only_cache_serves_what_it_has_and_compiles_the_rest(build, monkeypatch, caplog):
    load_afresh()
    fail_writes(monkeypatch, errno.EROFS)
    load_afresh()
    assert build.count.value == 1
    load_afresh(OTHER)
    assert "Read-only" in caplog.text


def test_a_full_disk_gives_a_kernel_and_leaves_no_fragment(monkeypatch, caplog):
    fail_writes(monkeypatch, errno.ENOSPC)
    load_afresh()
    assert "No space left" in caplog.text
    assert {path.suffix for path in store.folder().iterdir()} == {".lock"}


def test_a_cache_that_cannot_be_a_folder_gives_a_kernel(caplog):
    store.folder().touch()
    load_afresh()
    assert "DSA_INDEXER_CACHE_DIR" in caplog.text


def test_no_compile_turns_a_miss_into_an_error(build, monkeypatch):
    load_afresh()
    monkeypatch.setenv("DSA_INDEXER_NO_COMPILE", "1")
    load_afresh()
    with pytest.raises(RuntimeError, match="dsa-indexer warm --arch sm_90a --dtype float32 --k 2048"):
        load_afresh(OTHER)
    assert build.count.value == 1


def test_a_failed_compile_names_the_toolchains_parts(build):
    build.meanwhile = lambda: 1 / 0
    with pytest.raises(ZeroDivisionError, match=r"nvidia-cutlass-dsl-libs-base \d"):
        load_afresh()


def test_import_loads_no_dsl_and_starts_no_cuda_context():
    script = "import sys, torch, dsa_indexer; print('cutlass' in sys.modules, torch.cuda.is_initialized())"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["False", "False"]


def test_the_cache_command_lists_states_and_clears_only_its_own_files(capsys):
    load_afresh()
    load_afresh(OTHER)
    entry(OTHER).write_bytes(b"cut")
    store.write("old-0123456789abcdef", b"binary")
    (store.folder() / "theirs.o").touch()
    assert cli.main(["cache"]) == 0
    states = {line.split()[0]: line.split()[-1] for line in capsys.readouterr().out.splitlines()[:-1]}
    assert states == {entry().stem: "current", entry(OTHER).stem: "damaged", "old-0123456789abcdef": "toolchain"}
    assert cli.main(["cache", "clear"]) == 0
    assert [path.name for path in store.folder().iterdir()] == ["theirs.o"]


def test_warming_a_warm_cache_only_reports(capsys):
    configs = top_k_variants("bfloat16", 700, "sm_100a")
    for config in configs:
        load_afresh(config)
    assert cli.main(["warm", "--arch", "sm_100", "--k", "700", "1024", "--dtype", "bfloat16"]) == 0
    assert capsys.readouterr().out.startswith(f"{len(configs)} binaries are ready")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--k 5000 --arch sm_90a", "k must be an int from 1 to 4096"),
        ("--k 5 --arch sm_75", "arch must be one of sm_80"),
        ("--k 5 --arch sm_90a --jobs 0", "jobs must be at least 1"),
        ("--k 5 --arch sm_90a", "cannot write to the cache"),
    ],
)
def test_warm_refuses(arguments, message, capsys):
    store.folder().touch()
    assert cli.main(["warm", *arguments.split()]) == 2
    assert message in capsys.readouterr().err
