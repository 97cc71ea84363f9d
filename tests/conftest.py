"""The oracles. A test that needs a missing one is skipped, unless NNKIT_REQUIRE_ORACLES is set."""

import importlib
import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import hypothesis
import jax
import numpy as np
import pytest

ROOT = Path(__file__).parent.parent

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def _require(present, reason):
    if not present:
        (pytest.fail if os.environ.get("NNKIT_REQUIRE_ORACLES") else pytest.skip)(reason)


@pytest.fixture(scope="session")
def torch():
    _require(importlib.util.find_spec("torch"), "PyTorch is not installed")
    return importlib.import_module("torch")


@pytest.fixture(scope="session")
def torchaudio(tmp_path_factory):
    """Its loss and gradient. It needs its own PyTorch, so TORCHAUDIO_PYTHON may name a Python."""
    python = os.environ.get("TORCHAUDIO_PYTHON")
    _require(python or importlib.util.find_spec("torchaudio"), "torchaudio is not installed")

    def run(*arguments):
        path = tmp_path_factory.mktemp("torchaudio") / "arrays.npz"
        np.savez(path, *arguments)
        script = ROOT / "tests/transducer/torchaudio_loss.py"
        subprocess.run([python or sys.executable, script, path], check=True)
        with np.load(path) as results:
            return [*results.values()]

    return run


@pytest.fixture(scope="session")
def shared():
    _require((ROOT.parent / "shared" / "kaldi").is_dir(), "the reference data is not in ../shared")
    return ROOT.parent / "shared"


@pytest.fixture(scope="session")
def kaldi():
    """Runs a Kaldi program, from KALDI_BIN or the PATH."""
    program = shutil.which("nnet-forward", path=os.environ.get("KALDI_BIN"))
    _require(program, "Kaldi is neither in KALDI_BIN nor on the PATH")

    def run(name, *arguments):
        command = [Path(program).with_name(name), *map(str, arguments)]
        result = subprocess.run(command, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout + result.stderr

    return run


@pytest.fixture
def float64():
    with jax.enable_x64():
        yield
