"""The training rules in float64 NumPy, with Kaldi's signs: derivatives are of an objective."""

import numpy as np


class NaturalGradient:
    """The paper's statement, with every matrix dense and the rows themselves preconditioned."""

    def __init__(self, dimension, rank, period=4, history=2000.0, alpha=4.0):
        self.period, self.history, self.alpha = period, history, alpha
        self.steps, self.frozen = 0, False
        rank = min(rank, dimension - 1)
        columns = np.arange(dimension)
        basis = np.array([(columns % rank == row) + 0.1 * (columns == row) for row in range(rank)])
        self.basis = (basis.T / np.sqrt((basis**2).sum(axis=-1))).T.reshape(rank, dimension)
        self.variances, self.floor = np.full(rank, 1e-10), 1e-10

    @property
    def covariance(self):
        low_rank = self.basis.T @ np.diag(self.variances) @ self.basis
        return low_rank + self.floor * np.eye(len(low_rank))

    def __call__(self, rows):
        rows, (rank, dimension) = np.asarray(rows, np.float64), self.basis.shape
        if dimension == 1:
            return rows
        if self.steps == 0:
            for _ in range(3 if len(rows) > rank else 1):
                self.update(rows)
        smoothed = self.covariance + self.alpha * np.trace(self.covariance) / dimension * np.eye(
            dimension
        )
        result = np.linalg.solve(smoothed, rows.T).T
        if not self.frozen and (self.steps <= 10 or (self.steps - 10) % self.period == 0):
            self.update(rows)
        self.steps += 1
        return result * np.linalg.norm(rows) / np.linalg.norm(result) if rows.any() else rows

    def update(self, rows):
        rank, dimension = self.basis.shape
        eta = min(1 - np.exp(-len(rows) / self.history), 0.9)
        blend = eta * rows.T @ rows / len(rows) + (1 - eta) * self.covariance
        image = self.basis @ blend
        squares, vectors = np.linalg.eigh(image @ image.T)
        values = np.sqrt(np.maximum(squares, ((1 - eta) * self.floor) ** 2))
        self.basis = np.linalg.qr((vectors.T @ image / values[:, None])[::-1].T)[0].T[::-1]
        floor = (np.trace(blend) - values.sum()) / (dimension - rank)
        least = max(1e-10, 5e-4 * values.max())
        self.variances, self.floor = np.maximum(values - floor, least), max(floor, least)


def affine_gradient(inputs, outputs, x, d_y, bias=True):
    """Returns the kernel's gradient, and the bias's as a last column."""
    x = np.column_stack([x, np.ones(len(x))]) if bias else x
    return outputs(d_y).T @ inputs(x)


def activation(kind, x):
    """Returns the outputs and the slopes."""
    if kind == "relu":
        return np.maximum(x, 0), (x > 0) * 1.0
    if kind == "tanh":
        return np.tanh(x), np.cosh(x) ** -2
    y = 1 / (1 + np.exp(-x))
    return y, y * (1 - y)


def repair_term(kind, y, mean_slopes, scale, block=None):
    """What Kaldi adds to the input derivative when its draw fires."""
    if kind == "sigmoid":
        return 2 * scale * (1 - 2 * y) * (mean_slopes < 0.05)
    if kind == "tanh":
        return -2 * scale * y * (mean_slopes < 0.2)
    block = block or y.shape[1]
    pooled = np.array([mean_slopes[unit % block :: block].mean() for unit in range(y.shape[1])])
    return 2 * scale * ((pooled <= 0.05) * 1.0 - (pooled > 0.95)) * np.ones_like(y)


def clip_by_norm(x, derivative, threshold, proportion, fires, target=0.0, scale=1.0):
    """Returns the input derivative, and the number of frames clipped."""
    norms = np.linalg.norm(derivative, axis=1)
    result = np.array(
        [row * min(1, threshold / norm) for row, norm in zip(derivative, norms, strict=True)]
    )
    if fires and proportion > 0.01:
        before = np.linalg.norm(result, axis=1).mean()
        excess = np.where(x > 0, 1, -1) * np.maximum(np.abs(x) - target, 0)
        result -= excess * scale * proportion * before / np.linalg.norm(excess, axis=1).mean() / 0.5
        result *= before / np.linalg.norm(result, axis=1).mean()
    return result, (norms > threshold).sum()
