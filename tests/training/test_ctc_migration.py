"""A run of the built-in CTC model that version 0.4.0 left unfinished, and the model it ended on."""

import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx

from nnkit import tables, training
from nnkit.formats import load_recogniser
from tests.helpers import assert_close

STORED = Path(__file__).parent / "stored/ctc_run_version_1"


class Resumed(training.Monitor):
    steps = 0

    def resume(self, epoch, steps):
        self.steps = steps


@pytest.fixture
def data(tmp_path):
    rng, words = np.random.default_rng(0), ["a b", "b", "a a", "b a", "a", "b b"]
    with tables.open_table(f"ark,scp:{tmp_path}/feats.ark,{tmp_path}/feats.scp") as out:
        for n in range(6):
            out.write(f"u{n}", np.float32(2 + 3 * rng.normal(size=(9 + n, 3))))
    (tmp_path / "text").write_text("".join(f"u{n} {each}\n" for n, each in enumerate(words)))
    return tmp_path


def weights(recogniser):
    network = recogniser.model.network
    fixed = network.layer("centred").bias[...], network.layer("normalised").scales[...]
    return jax.tree.leaves(nnx.state(network, nnx.Param)), fixed


@pytest.mark.parametrize("steps", [8, 0])
def test_it_resumes_or_starts_again_and_ends_on_the_same_model(data, steps):
    """Step 8 is inside an accumulation, and inside the epochs that are averaged."""
    config, out, monitor = training.read_config(STORED / "config.yaml"), data / "out", Resumed()
    if steps:
        shutil.copytree(STORED / "run", out)
    with training.Run(out, config) as run:
        training.train(config, *training.load_corpora(config, data, data), monitor, run=run)
    assert monitor.steps == steps
    expected = load_recogniser(STORED / "final.safetensors")
    assert_close(weights(load_recogniser(out / "model.safetensors")), weights(expected), 1e-4)
