"""All that changes the whole process. No other part of nnkit does so unasked."""

import atexit
import functools
import gc
import importlib
import logging
import os
import re
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import platformdirs

MAX_CACHE_BYTES = 1 << 30
_HUGE_PAGES = "glibc.malloc.hugetlb"
# glibc removes its own variable from a privileged process, which would then restart for ever.
_RESTARTED = "NNKIT_RESTARTED"
_CACHE_FAULT = "Error (reading|writing) persistent compilation"
_CACHE_ENTRY = r".*-[0-9a-f]{64}-(cache|atime)"
# Before Python 3.13, and from it on.
_DEFAULT_GC_THRESHOLDS = (700, 2000)


def configure(
    *, cache: str | os.PathLike[str] | bool = True, lapack_threads: int | None = 1
) -> None:
    """Sets up this process to run nnkit quickly, as the `nnkit` command does for its own.

    It keeps compiled programs between runs, limits the threads of the LAPACK that JAX calls, and
    makes Python collect garbage less often, unless you have set a threshold yourself. It also
    hides the tracebacks that Orbax prints after a checkpoint's error has been raised.

    Call it before JAX's first operation, so that every program is cached. It may come before or
    after `import jax`, and a second call is harmless. It never restarts the process, so it cannot
    turn on huge pages: start Python with `GLIBC_TUNABLES=glibc.malloc.hugetlb=1` for those.

    Args:
        cache: The folder for JAX's compilation cache, which holds up to 1 GB and is emptied if an
            entry is damaged. True means `nnkit/compiled` in the user's cache folder, provided that
            it can be used and that you have not set up or turned off JAX's cache yourself. False
            leaves JAX's cache as it is, which by default is off.
        lapack_threads: Threads for the OpenBLAS that JAX and SciPy share. Its idle threads spin
            on XLA's cores after each of natural gradient's small SVDs. NumPy's wheels have another
            OpenBLAS, which keeps its threads. None sets no limit, nor is one set if
            `OPENBLAS_NUM_THREADS` has a value.

    Raises:
        ValueError: If `lapack_threads` is less than 1, or other users can write to `cache`.
        OSError: If the folder that `cache` names cannot be made.

    Example:
        These lines open a script, so they run here in a process of their own.

        >>> import pathlib, subprocess, sys
        >>> script = '''
        ... import nnkit
        ... nnkit.configure(cache="compiled")
        ... '''
        >>> subprocess.run([sys.executable, "-c", script]).returncode
        0
        >>> pathlib.Path("compiled").is_dir()
        True
    """
    if lapack_threads is not None and lapack_threads < 1:
        raise ValueError(f"lapack_threads is {lapack_threads}, expected at least 1, or None.")
    if cache is True:
        _use_default_cache()
    elif cache:
        _use_cache(Path(cache).expanduser().absolute())
    # Importing and tracing make millions of objects that stay, and each pass looks at them all.
    if gc.get_threshold()[0] in _DEFAULT_GC_THRESHOLDS:
        gc.set_threshold(20_000)
    if lapack_threads and not os.environ.get("OPENBLAS_NUM_THREADS"):
        _limit_lapack(lapack_threads)
    _hide_late_transfers()


def configure_command(*, huge_pages: bool, lapack_threads: int | None) -> None:
    """Calls `configure`, and adds what only a process that is nnkit's own may do."""
    if huge_pages:
        _restart_with_huge_pages()
    configure(lapack_threads=lapack_threads)
    # Skips the last collection, which a script may need to flush a file that it left open.
    atexit.register(gc.freeze)


def _restart_with_huge_pages() -> None:
    """XLA's temporaries are mapped afresh on each call, and faulted in a page at a time.

    glibc reads this setting only as a process starts. A user's own value for it wins.
    """
    launched, arguments = Path(sys.argv[0]), sys.argv[1:]
    # A script or notebook that runs the command, even through `runpy`, must not be started again.
    is_program = (
        (launched.name == "nnkit" or launched.match("nnkit/__main__.py"))
        and sys.orig_argv[-len(arguments) :] == arguments
        and "jax" not in sys.modules
    )
    tunables = os.environ.get("GLIBC_TUNABLES", "")
    is_chosen = _HUGE_PAGES in tunables or _RESTARTED in os.environ
    if sys.platform == "linux" and is_program and not is_chosen:
        settings = {"GLIBC_TUNABLES": f"{tunables}:{_HUGE_PAGES}=1".lstrip(":"), _RESTARTED: "1"}
        with suppress(OSError):
            os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | settings)


def _use_default_cache() -> None:
    if _is_set("jax_compilation_cache_dir", None) or _is_set("jax_enable_compilation_cache", True):
        return
    with suppress(OSError, RuntimeError, ValueError):
        _use_cache(platformdirs.user_cache_path("nnkit") / "compiled")


def _use_cache(folder: Path) -> None:
    folder.mkdir(0o700, parents=True, exist_ok=True)
    status = folder.stat()
    if os.name == "posix" and (status.st_uid != os.getuid() or status.st_mode & 0o022):
        raise ValueError(
            f"Other users can write to {folder}, and a cache holds code that this process runs. "
            "Choose a folder that only you can write to."
        )
    _set("jax_compilation_cache_dir", str(folder))
    if not _is_set("jax_compilation_cache_max_size", -1):
        _set("jax_compilation_cache_max_size", MAX_CACHE_BYTES)
    if not _is_set("jax_persistent_cache_min_compile_time_secs", 1):
        _set("jax_persistent_cache_min_compile_time_secs", 0.1)
    if "jax" in sys.modules:
        # JAX opens its cache once, when it first compiles.
        from jax.experimental.compilation_cache import compilation_cache

        compilation_cache.reset_cache()
    warnings.filterwarnings("always", _CACHE_FAULT)
    warnings.showwarning = functools.partial(_repair_or_show, folder, warnings.showwarning)


def _is_set(option: str, default: object) -> bool:
    jax = sys.modules.get("jax")
    return option.upper() in os.environ or bool(jax and getattr(jax.config, option) != default)


def _set(option: str, value: object) -> None:
    """JAX reads the environment as it is imported. Importing it here would slow some commands."""
    if jax := sys.modules.get("jax"):
        jax.config.update(option, value)
    else:
        os.environ[option.upper()] = str(value)


def _repair_or_show(
    folder: Path, show: Callable[..., None], message: Warning | str, *rest: Any, **more: Any
) -> None:
    if not re.match(_CACHE_FAULT, str(message)):
        show(message, *rest, **more)
    elif ": Timeout: " not in str(message):
        # JAX compiles instead, but would never replace an entry that a killed run left cut short.
        with suppress(OSError):
            for entry in folder.iterdir():
                if re.fullmatch(_CACHE_ENTRY, entry.name):
                    entry.unlink(missing_ok=True)


def _limit_lapack(threads: int) -> None:
    import threadpoolctl

    # Only a library that is loaded can be limited, and JAX loads SciPy's when it first needs it.
    importlib.import_module("scipy.linalg")
    for library in threadpoolctl.ThreadpoolController().lib_controllers:
        folder = Path(library.filepath).parent
        is_numpys = folder.name == "numpy.libs" or folder.parent.name == "numpy"
        if library.internal_api == "openblas" and not is_numpys:
            library.set_num_threads(threads)


@functools.cache
def _hide_late_transfers() -> None:
    """Orbax closes its event loop at the first failed transfer, and each later one complains."""
    show = sys.unraisablehook

    def hide_or_show(report: Any) -> None:
        # The same error from a finaliser, which has an object, is about a user's own loop.
        if report.object is not None or str(report.exc_value) != "Event loop is closed":
            show(report)

    sys.unraisablehook = hide_or_show
    # Those that fail just before it closes are logged, as tasks whose error nobody has read.
    logging.getLogger("asyncio").addFilter(
        lambda record: not (record.exc_info and "tensorstore" in str(record.exc_info[1]))
    )
