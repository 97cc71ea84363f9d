"""A layer of each kind, with its map in NumPy."""

import numpy as np
import scipy.linalg
import scipy.special
import scipy.stats
from flax import nnx

from nnkit import layers as L
from tests.helpers import noise

R = {"rngs": nnx.Rngs(0)}
VECTOR, MATRIX = noise(1, 6), noise(2, 4, 7)
REPAIR = {"self_repair_scale": 0.01, "lower_threshold": 0.6}


def dense(m, kernel):
    return lambda x: x @ kernel.T + np.resize(m.bias[...], len(kernel))


def repeated(m):
    return dense(m, np.kron(np.eye(2), m.kernel[...]))


def scipy_gmm(logits, means, log_stddevs, x):
    def score(logits, means, log_stddevs, x):
        parts = zip(np.split(means, len(logits)), np.exp(2 * log_stddevs), strict=True)
        densities = [
            scipy.stats.multivariate_normal(mean, variance).logpdf(x) for mean, variance in parts
        ]
        return scipy.special.logsumexp(densities, b=scipy.special.softmax(logits))

    arguments = (np.asarray(each, np.float64) for each in (logits, means, log_stddevs, x))
    return np.vectorize(score, signature="(k),(m),(k),(d)->()")(*arguments)


# Each is a layer of 6 inputs, and a function from it to its map in NumPy.
LAYERS = {
    "Pnorm": (
        L.Pnorm(6, 2),
        lambda m: (
            lambda x: np.c_[np.linalg.norm(x[:, :3], axis=1), np.linalg.norm(x[:, 3:], axis=1)]
        ),
    ),
    "ElementwiseProduct": (
        L.ElementwiseProduct(6, 2),
        lambda m: lambda x: x[:, :2] * x[:, 2:4] * x[:, 4:],
    ),
    "SumBlock": (L.SumBlock(6, 3, scale=0.5), lambda m: lambda x: (x[:, :3] + x[:, 3:]) / 2),
    "SumGroup": (L.SumGroup(6, 3), lambda m: lambda x: x[:, ::2] + x[:, 1::2]),
    "SumGroup sizes": (
        L.SumGroup(sizes=[1, 3, 2]),
        lambda m: lambda x: np.add.reduceat(x, [0, 1, 4], 1),
    ),
    "Permute": (L.Permute([2, 0, 1, 5, 3, 4]), lambda m: lambda x: x[:, [2, 0, 1, 5, 3, 4]]),
    "Sigmoid": (L.Sigmoid(6, **REPAIR), lambda m: scipy.special.expit),
    "Tanh": (L.Tanh(6, **REPAIR), lambda m: np.tanh),
    "ReLU": (L.ReLU(6, block_features=3, **REPAIR), lambda m: lambda x: x * (x > 0)),
    "Softmax": (L.Softmax(6), lambda m: lambda x: scipy.special.softmax(x, 1)),
    "LogSoftmax": (L.LogSoftmax(6), lambda m: lambda x: scipy.special.log_softmax(x, 1)),
    "Log": (L.Log(6), lambda m: np.log),
    "Exp": (L.Exp(6), lambda m: np.exp),
    "Cosine": (L.Cosine(6), lambda m: np.cos),
    "NoOp": (L.NoOp(6), lambda m: np.copy),
    "ClipGradient": (L.ClipGradient(6, by_norm=True), lambda m: np.copy),
    "Affine": (
        L.Affine.from_matrix(MATRIX),
        lambda m: lambda x: x @ MATRIX[:, :6].T + MATRIX[:, 6],
    ),
    "NaturalGradientAffine": (
        L.NaturalGradientAffine(6, 4, **R),
        lambda m: dense(m, np.asarray(m.kernel[...])),
    ),
    "Linear": (L.Linear.from_matrix(MATRIX[:, :6]), lambda m: lambda x: x @ MATRIX[:, :6].T),
    "FixedAffine": (L.FixedAffine(MATRIX), lambda m: lambda x: x @ MATRIX[:, :6].T + MATRIX[:, 6]),
    "RepeatedAffine": (L.RepeatedAffine(6, 4, 2, bias_stddev=1, **R), repeated),
    "NaturalGradientRepeatedAffine": (
        L.NaturalGradientRepeatedAffine(6, 8, 2, bias_mean=1, **R),
        repeated,
    ),
    "BlockAffine": (
        L.BlockAffine(6, 9, 3, **R),
        lambda m: dense(m, scipy.linalg.block_diag(*np.split(m.kernel[...], 3))),
    ),
    "PerElementScale": (L.PerElementScale(6, scales=VECTOR), lambda m: lambda x: x * VECTOR),
    "NaturalGradientPerElementScale": (
        L.NaturalGradientPerElementScale(6, param_mean=2),
        lambda m: lambda x: 2 * x,
    ),
    "PerElementOffset": (
        L.PerElementOffset(6, offsets=VECTOR[:3]),
        lambda m: lambda x: x + np.tile(VECTOR[:3], 2),
    ),
    "ScaleAndOffset": (L.ScaleAndOffset(6, block_features=2), lambda m: np.copy),
    "ConstantFunction": (
        L.ConstantFunction(6, 3, output_mean=2),
        lambda m: lambda x: np.full((len(x), 3), 2),
    ),
    "FixedScale": (L.FixedScale(VECTOR), lambda m: lambda x: x * VECTOR),
    "FixedBias": (L.FixedBias(VECTOR), lambda m: lambda x: x + VECTOR),
    "Composite": (
        L.Composite(L.Linear.from_matrix(MATRIX[:, :6]), L.Tanh(4, **REPAIR), max_rows=4),
        lambda m: lambda x: np.tanh(x @ MATRIX[:, :6].T),
    ),
    "GMM": (
        L.GMMLogLikelihood(6, 2, **R),
        lambda m: (
            lambda x: scipy_gmm(np.zeros(2), np.asarray(m.means[...]), np.zeros(2), x)[:, None]
        ),
    ),
}
