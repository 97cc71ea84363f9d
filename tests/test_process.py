"""What a command sets up for its own process."""

import os
import subprocess
import sys

import numpy as np
import pytest

from nnkit import formats
from tests.helpers import assert_close
from tests.kaldi.helpers import archive, chain, features, write_archive

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it uses Linux's cache folder")


@pytest.fixture
def compute(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "config").write_text(chain(3, "Tanh dim=3"))
    formats.save_kaldi(formats.read_definition("config"), "model")

    def run(length, rspecifier="ark:in", **settings):
        """Checks the output, and says whether the program came from the cache."""
        write_archive("in", data := features(3, length))
        environment = {n: v for n, v in os.environ.items() if not n.startswith(("JAX_", "GLIBC_"))}
        environment |= {
            "XDG_CACHE_HOME": str(tmp_path / "my cache"),
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
            "JAX_LOG_COMPILES": "1",
        }
        command = "-m", "nnkit", "compute", "--allow-commands", "model", rspecifier, "ark:out"
        log = subprocess.run(
            [sys.executable, *command], env=environment | settings, capture_output=True, check=True
        ).stderr.decode()
        assert_close(archive("out"), {key: np.tanh(x) for key, x in data.items()})
        assert "Error" not in log
        return "cache hit for 'jit__output'" in log

    return run


def test_a_second_run_compiles_nothing_and_a_damaged_cache_mends(compute, tmp_path):
    assert [compute(20), compute(33)] == [False, True]
    assert (tmp_path / "my cache/nnkit/compiled").stat().st_mode & 0o777 == 0o700
    for entry in tmp_path.glob("my cache/nnkit/compiled/*-cache"):
        entry.write_bytes(entry.read_bytes()[:50])
    assert [compute(20), compute(20)] == [False, True]


@pytest.mark.parametrize("obstacle", ["turned off", "others can write", "no folder"])
def test_it_runs_without_a_cache(compute, tmp_path, obstacle):
    folder = tmp_path / "my cache/nnkit/compiled"
    if obstacle == "others can write":
        folder.mkdir(parents=True)
        folder.chmod(0o777)
    elif obstacle == "no folder":
        (tmp_path / "my cache").touch()
    compute(5, **({"JAX_ENABLE_COMPILATION_CACHE": "false"} if obstacle == "turned off" else {}))
    assert not [*tmp_path.glob("**/*-cache")]


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("glibc.malloc.arena_max=4", "glibc.malloc.arena_max=4:glibc.malloc.hugetlb=1"),
        ("glibc.malloc.hugetlb=0", "glibc.malloc.hugetlb=0"),
    ],
)
def test_huge_pages_are_asked_for_unless_the_user_has_chosen(compute, tmp_path, given, expected):
    compute(5, "ark:printenv GLIBC_TUNABLES > seen; cat in |", GLIBC_TUNABLES=given)
    assert (tmp_path / "seen").read_text().strip() == expected
