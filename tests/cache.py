"""Keeps the tests' compilation cache whole and bounded.

JAX's own bound would lock the folder and list it for every program, which thousands of small
programs cannot afford. So the folder is put in order once, as a run starts.
"""

from contextlib import suppress

from jax._src.compilation_cache import decompress_executable

MAX_BYTES = 1 << 30


def prepare_cache(folder, max_bytes=MAX_BYTES):
    """Removes entries that a killed run cut short, and those past `max_bytes` by last use."""
    folder.mkdir(0o700, parents=True, exist_ok=True)
    stamp = folder / "checked"
    checked = stamp.stat().st_mtime if stamp.exists() else 0
    (next_stamp := folder / "checking").touch()
    entries = []
    for path in folder.glob("*-cache"):
        # Another run may be doing the same.
        with suppress(FileNotFoundError):
            status = path.stat()
            if status.st_mtime >= checked and not _is_whole(path.read_bytes()):
                path.unlink()
            else:
                entries.append((max(status.st_atime, status.st_mtime), status.st_size, path))
    total = 0
    for _, size, path in sorted(entries, reverse=True):
        total += size
        if total > max_bytes:
            path.unlink(missing_ok=True)
    next_stamp.replace(stamp)


def _is_whole(entry):
    try:
        return bool(decompress_executable(entry))
    except Exception:  # Each compressor that JAX may use has its own error.
        return False
