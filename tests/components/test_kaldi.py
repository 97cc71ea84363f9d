"""Every Kaldi component against Kaldi itself: its outputs, then sixteen training steps."""

import re

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import nnkit
from nnkit import layers as L
from nnkit.functional import FisherOptions
from nnkit.optim import UpdateOptions, kaldi_sgd
from tests.components.helpers import Chain, correlated
from tests.helpers import assert_close, kaldi_arrays, kaldi_text

STEPS, FRAMES, CLASSES = 16, 30, 12
R = {"rngs": nnx.Rngs(0)}
LIMITED = UpdateOptions(learning_rate_factor=0.5, max_change=0.02, l2=0.05)

NETWORKS = {
    "matrices": lambda: [
        (
            "NaturalGradientAffine input-dim=12 output-dim=24 "
            "learning-rate-factor=0.5 max-change=0.02 l2-regularize=0.05",
            L.NaturalGradientAffine(12, 24, update=LIMITED, **R),
        ),
        ("RectifiedLinear dim=24", L.RectifiedLinear(24)),
        (
            "Linear input-dim=24 output-dim=12 "
            "rank-in=3 alpha=2 update-period=2 num-samples-history=100",
            L.Linear(
                24,
                12,
                natural_gradient=L.NaturalGradient(
                    rank_in=3, alpha=2, update_period=2, num_samples_history=100
                ),
                **R,
            ),
        ),
        (
            "ClipGradient dim=12 clipping-threshold=0.3 "
            "norm-based-clipping=true self-repair-scale=0",
            L.ClipGradient(12, threshold=0.3, by_norm=True, repair_scale=0),
        ),
        ("Tanh dim=12", L.Tanh(12)),
        (
            "NaturalGradientRepeatedAffine input-dim=12 output-dim=24 num-repeats=2",
            L.NaturalGradientRepeatedAffine(12, 24, 2, **R),
        ),
        ("Pnorm input-dim=24 output-dim=12", L.Pnorm(24, 12)),
        ("BlockAffine input-dim=12 output-dim=18 num-blocks=3", L.BlockAffine(12, 18, 3, **R)),
        ("Sigmoid dim=18", L.Sigmoid(18)),
        (
            "RepeatedAffine input-dim=18 output-dim=12 num-repeats=3",
            L.RepeatedAffine(18, 12, 3, **R),
        ),
    ],
    "vectors": lambda: [
        (
            "NaturalGradientPerElementScale dim=12 param-stddev=0.2",
            L.NaturalGradientPerElementScale(12),
        ),
        ("FixedAffine input-dim=12 output-dim=48", L.FixedAffine(np.zeros((48, 13)))),
        ("FixedScale dim=48 scale=0.1", L.FixedScale(np.zeros(48))),
        (
            "PerElementOffset dim=48 block-dim=24 param-stddev=0.2",
            L.PerElementOffset(48, block_features=24),
        ),
        ("ElementwiseProduct input-dim=48 output-dim=24", L.ElementwiseProduct(48, 24)),
        # Kaldi's model file loses this component's update period.
        (
            "ScaleAndOffset dim=24 block-dim=12 rank=4",
            L.ScaleAndOffset(24, block_features=12, natural_gradient=FisherOptions(4, 1)),
        ),
        ("NoOp dim=24 backprop-scale=0.7", L.NoOp(24, backprop_scale=0.7)),
        ("SumBlock input-dim=24 output-dim=12 scale=0.5", L.SumBlock(24, 12, scale=0.5)),
        ("PerElementScale dim=12 param-stddev=0.2", L.PerElementScale(12)),
        ("ClipGradient dim=12 clipping-threshold=0.2", L.ClipGradient(12, threshold=0.2)),
        ("FixedBias dim=12", L.FixedBias(np.zeros(12))),
        (
            "Permute column-map=3,1,4,0,5,9,2,6,8,7,11,10",
            L.Permute([3, 1, 4, 0, 5, 9, 2, 6, 8, 7, 11, 10]),
        ),
    ],
    "the rest": lambda: [
        (
            "Composite num-components=2 "
            "component1='type=NaturalGradientAffineComponent input-dim=12 output-dim=20' "
            "component2='type=TanhComponent dim=20'",
            L.Composite(L.NaturalGradientAffine(12, 20, **R), L.Tanh(20)),
        ),
        (
            "Dropout dim=20 dropout-proportion=0.25 test-mode=true",
            nnx.view(L.Dropout(20, 0.25), deterministic=True),
        ),
        (
            "SumGroup sizes=1,3,2,1,1,4,2,1,1,1,2,1",
            L.SumGroup(sizes=[1, 3, 2, 1, 1, 4, 2, 1, 1, 1, 2, 1]),
        ),
        ("Softmax dim=12", L.Softmax(12)),
    ],
    "constant": lambda: [
        # Narrower than the classes, or its derivatives would leave part of the estimate arbitrary.
        ("ConstantFunction input-dim=12 output-dim=5 output-stddev=1", L.ConstantFunction(12, 5)),
        ("Affine input-dim=5 output-dim=12", L.Affine(5, 12, **R)),
    ],
}


def weights(layer):
    """In the order of Kaldi's file."""
    layer = layer.components[0] if isinstance(layer, L.Composite) else layer
    names = ("kernel", "scales", "bias", "offsets", "output")
    return [getattr(layer, name) for name in names if getattr(layer, name, None) is not None]


def stored_weights(path, model):
    parts = re.split(b"<ComponentName> ", path.read_bytes())[1:]
    pairs = zip(parts, model.layers, strict=True)
    return [array for part, layer in pairs for array in kaldi_arrays(part)[: len(weights(layer))]]


@pytest.mark.parametrize("network", NETWORKS)
@pytest.mark.optimised
@pytest.mark.slow
def test_outputs_and_training(kaldi, tmp_path, monkeypatch, network):
    monkeypatch.chdir(tmp_path)
    head = [
        (f"Affine input-dim=12 output-dim={CLASSES}", L.Affine(12, CLASSES, **R)),
        (f"LogSoftmax dim={CLASSES}", L.LogSoftmax(CLASSES)),
    ]
    lines, layers = zip(*NETWORKS[network](), *head, strict=True)
    config, source = "input-node name=input dim=12\n", "input"
    for index, line in enumerate(lines):
        config += f"component name=c{index} type={line.replace(' ', 'Component ', 1)}\n"
        config += f"component-node name=c{index} component=c{index} input={source}\n"
        source = f"c{index}"
    x = correlated(0, STEPS * 2 * FRAMES, 12).reshape(-1, FRAMES, 12)
    labels = x[..., :CLASSES].argmax(axis=-1)
    files = {
        "config": f"{config}output-node name=output input={source}\n",
        "feats": "".join(f"u{n:02} {kaldi_text(frames)}" for n, frames in enumerate(x)),
        "ali": "".join(f"u{n:02} {' '.join(map(str, ids))}\n" for n, ids in enumerate(labels)),
    }
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    kaldi("nnet3-init", "config", "init")
    kaldi("nnet3-copy", "--learning-rate=0.003", "init", "before")
    kaldi(
        "nnet3-compute",
        "--use-gpu=no",
        f"--frames-per-chunk={FRAMES}",
        "before",
        "ark:feats",
        "ark:out",
    )
    kaldi("ali-to-post", "ark:ali", "ark:post")
    examples = f"--num-pdfs={CLASSES}", f"--num-frames={FRAMES}", "--compress=false"
    kaldi("nnet3-get-egs", *examples, "ark:feats", "ark:post", "ark:single")
    kaldi("nnet3-merge-egs", "--minibatch-size=2", "ark:single", "ark:egs")
    limits = "--momentum=0.5", "--max-param-change=0.08"
    kaldi("nnet3-train", "--use-gpu=no", *limits, "before", "ark:egs", "after")

    model = Chain(*layers)
    variables = [variable for layer in layers for variable in weights(layer)]
    before, after = (stored_weights(tmp_path / name, model) for name in ("before", "after"))
    for variable, array in zip(variables, before, strict=True):
        variable.set_value(jnp.asarray(array))
    assert_close(model(x), np.stack(kaldi_arrays(tmp_path / "out")))

    update = kaldi_sgd(
        0.003, nnkit.update_options(model), momentum=0.5, max_change=0.08, sequences=2
    )
    optimiser = nnx.Optimizer(model, update, wrt=nnx.Param)

    @nnx.jit
    def step(model, optimiser, x, targets):
        _, grads, stats = nnkit.value_and_grad(lambda model: -(model(x) * targets).sum())(model)
        optimiser.update(model, grads)
        nnkit.apply_stats(model, stats)

    for start in range(0, len(x), 2):
        step(model, optimiser, x[start : start + 2], np.eye(CLASSES)[labels[start : start + 2]])
    for variable, old, new in zip(variables, before, after, strict=True):
        assert np.linalg.norm(variable[...] - new) <= 1e-3 * np.linalg.norm(new - old)
