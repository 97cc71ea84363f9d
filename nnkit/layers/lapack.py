"""Keeping OpenBLAS's idle threads off XLA's cores, where they would spin after each small SVD."""

import functools
import importlib
import os
from pathlib import Path

import threadpoolctl


def use_one_lapack_thread() -> None:
    """Lasts for the process, since a compiled step may run at any time. A user's setting wins."""
    if not os.environ.get("OPENBLAS_NUM_THREADS"):
        _jax_lapack().limit(limits=1)


@functools.cache
def _jax_lapack() -> threadpoolctl.ThreadpoolController:
    """JAX calls SciPy's library. NumPy's wheel has another, which keeps its threads."""
    importlib.import_module("scipy.linalg")
    loaded = threadpoolctl.ThreadpoolController().select(internal_api="openblas")
    paths = [each["filepath"] for each in loaded.info()]
    return loaded.select(filepath=[each for each in paths if not _is_numpys(Path(each))])


def _is_numpys(library: Path) -> bool:
    return library.parent.name == "numpy.libs" or library.parent.parent.name == "numpy"
