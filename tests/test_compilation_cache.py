"""The tests' own compilation cache, which outlives a run."""

import os

from jax._src.compilation_cache import compress_executable

from tests.cache import prepare_cache

ENTRY = compress_executable(bytes(range(256)))


def entries(folder):
    return {each.name.removesuffix("-cache") for each in folder.glob("*-cache")}


def test_entries_that_a_killed_run_cut_short_are_removed(tmp_path):
    prepare_cache(tmp_path)
    for name, content in {"whole": ENTRY, "cut": ENTRY[:-9], "empty": b""}.items():
        (tmp_path / f"{name}-cache").write_bytes(content)
    prepare_cache(tmp_path)
    assert entries(tmp_path) == {"whole"}


def test_the_entries_that_were_used_last_are_kept(tmp_path):
    for name, (read, written) in {"read": (400, 100), "stale": (200, 200), "new": (1, 300)}.items():
        (tmp_path / f"{name}-cache").write_bytes(ENTRY)
        os.utime(tmp_path / f"{name}-cache", (read, written))
    prepare_cache(tmp_path, max_bytes=2 * len(ENTRY))
    assert entries(tmp_path) == {"read", "new"}
