"""Natural gradient beside SGD on frame classification, each at every learning rate.

`python -m benchmarks.convergence DIR`, where DIR has Kaldi's feats.ark and ali.ark, and Kaldi's
programs are on the PATH to unpack them.
"""

import argparse
import re
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import nnkit
from benchmarks.report import print_header, print_row
from nnkit import layers

RATES = 0.00025 * 2.0 ** np.arange(8)
BATCH = 256
CONTEXT = 2


class Frames(NamedTuple):
    features: np.ndarray
    labels: np.ndarray


def load(directory: Path, kaldi: Callable[..., object], scratch: Path) -> Frames:
    """Normalised frames with their context. `kaldi(program, *arguments)` runs a program."""
    kaldi("copy-feats", f"ark:{directory / 'feats.ark'}", f"ark,t:{scratch / 'feats'}")
    kaldi("copy-int-vector", f"ark:{directory / 'ali.ark'}", f"ark,t:{scratch / 'ali'}")
    alignments = {
        key: ids for key, *ids in map(str.split, (scratch / "ali").read_text().splitlines())
    }
    features, labels = [], []
    for key, text in re.findall(r"(\S+)\s+\[(.*?)\]", (scratch / "feats").read_text(), re.DOTALL):
        frames = np.array(text.split(), np.float32).reshape(len(alignments[key]), -1)
        window = np.arange(len(frames))[:, None] + np.arange(-CONTEXT, CONTEXT + 1)
        features.append(frames.take(window, axis=0, mode="clip").reshape(len(frames), -1))
        labels.append(np.array(alignments[key], np.int32))
    x = np.concatenate(features)
    return Frames((x - x.mean(axis=0)) / x.std(axis=0), np.concatenate(labels))


def losses(data: Frames, natural: bool, width: int, steps: int) -> np.ndarray:
    """Cross-entropy per frame, on 10,000 frames kept out of training, after a run at each rate."""
    rngs, classes = nnx.Rngs(0), int(data.labels.max()) + 1
    options = {"natural_gradient": natural, "bias_stddev": 0.0, "rngs": rngs}
    model = nnx.Sequential(
        layers.Affine(data.features.shape[1], width, **options),
        layers.ReLU(width),
        layers.Affine(width, width, **options),
        layers.ReLU(width),
        layers.Affine(width, classes, param_stddev=0.0, **options),
    )
    rng = np.random.default_rng(0)
    held_out, training = np.split(rng.permutation(len(data.labels)), [10_000])
    batches = rng.choice(training, (steps, BATCH))

    def loss(model: nnx.Module, frames: Frames) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(
            model(frames.features), frames.labels
        ).sum()

    @jax.jit
    def run(model: nnx.Module, rate: float, batches: Frames, held_out: Frames) -> jax.Array:
        def step(model: nnx.Module, inputs: tuple) -> tuple[nnx.Module, None]:
            rate, batch = inputs
            _, grads, _ = nnkit.value_and_grad(loss)(model, batch)
            return nnkit.algebra.add(model, grads, -rate), None

        model, _ = jax.lax.scan(step, model, (rate * jnp.linspace(1, 0, steps), batches))
        return loss(model, held_out) / len(held_out.labels)

    picked = [Frames(data.features[rows], data.labels[rows]) for rows in (batches, held_out)]
    return np.nan_to_num([run(model, rate, *picked) for rate in RATES], nan=np.inf, posinf=np.inf)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    nnkit.configure(cache=False)
    with tempfile.TemporaryDirectory() as scratch:
        data = load(
            parser.parse_args().directory,
            lambda *command: subprocess.run(command, check=True, capture_output=True),
            Path(scratch),
        )
    print_header(
        "Cross-entropy after 1,000 steps", ["learning rate", *(f"{rate:g}" for rate in RATES)]
    )
    for name, natural in (("SGD", False), ("natural gradient", True)):
        print_row([name, *(f"{loss:.3f}" for loss in losses(data, natural, width=256, steps=1000))])


if __name__ == "__main__":
    main()
