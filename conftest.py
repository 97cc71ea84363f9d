"""JAX's settings and the compilation caches, for the tests and the docstrings' examples alike."""

import os
from contextlib import suppress
from pathlib import Path

import jax
import pytest

from tests.cache import prepare_cache

ROOT = Path(__file__).parent
CACHE = ROOT / "build/compiled"

# A GPU's default of TF32 would break every comparison.
jax.config.update("jax_default_matmul_precision", "highest")
jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_numpy_rank_promotion", "raise")


def pytest_configure(config):
    """A cache that JAX's own variable names is used as it is, and a read-only checkout has none."""
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    if jax.config.jax_compilation_cache_dir:
        return
    # xdist starts its workers after this has run in their parent.
    if not hasattr(config, "workerinput"):
        with suppress(OSError):
            prepare_cache(CACHE)
    if os.access(CACHE, os.W_OK):
        jax.config.update("jax_compilation_cache_dir", str(CACHE))


def pytest_ignore_collect(collection_path):
    """Only nnkit/ has examples, and some of the tests' scripts cannot be imported."""
    is_helper = collection_path.is_file() and not collection_path.name.startswith("test_")
    return (is_helper and collection_path.is_relative_to(ROOT / "tests")) or None


@pytest.fixture(scope="session", autouse=True)
def _commands_cache(tmp_path_factory):
    """Commands that the tests start keep their own kind of cache, but not in the user's folder."""
    home = CACHE / "commands" if os.access(CACHE, os.W_OK) else tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(home))
        yield


@pytest.fixture(autouse=True)
def _compile_quickly(request):
    """Compiling is most of the suite's time, so LLVM optimises only for the tests so marked."""
    optimised = request.node.get_closest_marker("optimised")
    jax.config.update("jax_disable_most_optimizations", not optimised)
    yield
    jax.config.update("jax_disable_most_optimizations", False)
    if request.node.get_closest_marker("slow"):
        jax.clear_caches()


@pytest.fixture(autouse=True)
def _examples_start_from_nothing(request):
    """As in a reader's session, they have an empty folder, and none of their module's names."""
    if isinstance(request.node, pytest.DoctestItem):
        request.node.dtest.globs = {"__name__": "__main__"}
        request.getfixturevalue("monkeypatch").chdir(request.getfixturevalue("tmp_path"))
