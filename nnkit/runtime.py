"""Settings that suit a whole process, and that a library has no right to make."""

import atexit
import gc
import os
import re
import sys
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

import platformdirs

MOST_CACHE_BYTES = 1 << 30
HUGE_PAGES = "glibc.malloc.hugetlb"
# glibc removes its own variable from a privileged process, which would then restart for ever.
_RESTARTED = "NNKIT_RESTARTED"
_CACHE_FAULT = "Error (reading|writing) persistent compilation"


def set_up(arguments: list[str]) -> None:
    """Comes before JAX is imported."""
    if not arguments or {"--help", "--version"} & set(arguments):
        return
    # A program that calls `main` itself must not be started again.
    launched = Path(sys.argv[0])
    if arguments[0] in ("train", "compute") and (
        launched.name == "nnkit" or launched.match("nnkit/__main__.py")
    ):
        _restart_with_huge_pages()
    _collect_garbage_less()
    _cache_compiled_programs()


def _restart_with_huge_pages() -> None:
    """XLA's temporaries are mapped afresh on each call, and faulted in a page at a time.

    glibc reads this setting only as a process starts. A user's own value for it wins.
    """
    tunables = os.environ.get("GLIBC_TUNABLES", "")
    if sys.platform == "linux" and HUGE_PAGES not in tunables and _RESTARTED not in os.environ:
        settings = {"GLIBC_TUNABLES": f"{tunables}:{HUGE_PAGES}=1".lstrip(":"), _RESTARTED: "1"}
        with suppress(OSError):
            os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | settings)


def _collect_garbage_less() -> None:
    """Importing and tracing make millions of objects that stay, and each pass looks at them all."""
    gc.set_threshold(20_000)
    atexit.register(gc.freeze)


def _cache_compiled_programs() -> None:
    """A user's own cache is left as they set it up."""
    if {"JAX_COMPILATION_CACHE_DIR", "JAX_ENABLE_COMPILATION_CACHE"} & os.environ.keys():
        return
    try:
        folder = platformdirs.user_cache_path("nnkit") / "compiled"
        folder.mkdir(0o700, parents=True, exist_ok=True)
    except (OSError, RuntimeError):
        return
    if not _is_private(folder):
        return
    os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder)
    os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(MOST_CACHE_BYTES))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.1")
    show = warnings.showwarning

    def repair_or_show(message: Warning | str, *rest: Any, **more: Any) -> None:
        if not re.match(_CACHE_FAULT, str(message)):
            return show(message, *rest, **more)
        if ": Timeout: " in str(message):
            return None
        # JAX compiles instead, but would never replace an entry that a killed run left cut short.
        with suppress(OSError):
            for entry in [*folder.glob("*-cache"), *folder.glob("*-atime")]:
                entry.unlink(missing_ok=True)

    warnings.filterwarnings("always", _CACHE_FAULT)
    warnings.showwarning = repair_or_show


def _is_private(folder: Path) -> bool:
    """The cache holds machine code, so nobody else may be able to write to it."""
    status = folder.stat()
    return os.name != "posix" or (status.st_uid == os.getuid() and not status.st_mode & 0o022)
