import os

import pytest
from compile_matrix import lacks_compiler

from dsa_indexer.jit import cache, key, store


@pytest.fixture(scope="module")
def cold_cache(tmp_path_factory):
    """A folder that only warming fills. Parallel test workers share it, and so the compiles."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "jit"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DSA_INDEXER_CACHE_DIR", str(folder))
        patch.setenv("DSA_INDEXER_NO_COMPILE", "1")
        patch.setattr(cache, "_loaded", {})
        yield


@pytest.fixture
def binary(config):
    if lacks_compiler(config):
        pytest.skip("the DSL's CUDA 12 build lacks this arch")
    return store.read(key.entry_name(config))
