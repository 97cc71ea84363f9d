"""Seeded graphs with coupled loops, and CNTK's and Kaldi's kinds of delay."""

import numpy as np
from flax import nnx

import nnkit
from nnkit import layers
from nnkit.graph import ops

WIDTH = 3


class _Maker:
    def __init__(self, seed, causal, style):
        self.rng, self.causal = np.random.default_rng(seed), causal
        self.g = nnkit.Builder(rngs=nnx.Rngs(seed))
        drawn = self.pick(["cntk", "kaldi", "both"])
        self.style, self.exportable = style or drawn, style == "kaldi"
        self.pool = [self.g.input("x", WIDTH)]
        self.vector = self.g.input("v", WIDTH, per_sequence=True)
        self.bias = self.g.parameter("p", self.rng.normal(size=WIDTH), param_dtype=float)
        self.shared = self.g.component("shared", self.matrix(layers.Affine, WIDTH))

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def matrix(self, kind, columns):
        matrix = 0.5 * self.rng.normal(size=(WIDTH, columns + kind.has_bias))
        return kind.from_matrix(matrix, param_dtype=float)

    def is_cntk(self):
        return self.style == "cntk" or (self.style == "both" and self.pick([True, False]))

    def delayed(self, x, shift):
        g = self.g
        if self.is_cntk():
            return g.add(ops.Delay(shift, self.pick([0.0, 0.3])), x)
        if self.rng.random() < 0.25:
            return g.add(ops.Failover(), g.offset(x, shift), self.bias)
        return g.if_defined(g.offset(x, shift))

    def mixed(self, parts):
        parts = [parts[index] for index in self.rng.permutation(len(parts))]
        layer = self.matrix(self.pick([layers.Affine, layers.Linear]), WIDTH * len(parts))
        return self.g.layer(layer, self.g.append(*parts))

    def tap(self):
        g, x, shift = self.g, self.pick(self.pool), int(self.rng.integers(-3, 3))
        if self.is_cntk() or self.rng.random() < 0.2:
            return self.delayed(x, shift)
        options = [
            lambda: g.offset(x, shift),
            lambda: g.offset(x, shift),
            lambda: g.add(ops.Round(self.pick([2, 3])), x),
            lambda: g.add(
                ops.Switch(), x, -x if self.exportable else g.offset(self.pool[-1], shift)
            ),
            lambda: g.add(ops.Failover(), g.offset(x, shift), self.pool[-1]),
            lambda: g.add(
                ops.At(), self.vector if self.causal or self.exportable else self.pool[0]
            ),
        ]
        return self.pick(options)()

    def plain_stage(self):
        total = self.mixed([self.pool[-1], self.tap(), self.tap()]) + self.pick([self.vector, 0.5])
        return self.g.layer(layers.Tanh, total)

    def loop_stage(self):
        g, step = self.g, self.pick([1, 1, 2, 3]) * (-1 if self.causal else self.pick([-1, 1]))
        a, b = (f"{part}{len(self.pool)}" for part in "ab")
        old = [self.delayed(name, step * self.pick([1, 1, 2])) for name in (a, b, a)]
        total = self.mixed([self.pool[-1], old[0], old[1]]) + self.bias * old[2]
        g[a] = g.layer(layers.Tanh, self.shared(total) if self.pick([True, False]) else total)
        scales = layers.PerElementScale(
            WIDTH, scales=self.rng.normal(size=WIDTH), param_dtype=float
        )
        gate = g.layer(layers.Sigmoid, self.mixed([g[a], self.tap()]) + g.layer(scales, old[1]))
        g[b] = gate[:1] * old[1] + (1 - gate) * g[a]
        self.pool.append(g[a])
        return g[b]


def random_network(seed, causal=False, style=None):
    """Its outputs are `y` and `inner`. If `causal`, its look-ahead is bounded."""
    maker = _Maker(seed, causal, style)
    stages = [
        maker.loop_stage,
        maker.plain_stage,
        maker.pick([maker.loop_stage, maker.plain_stage]),
    ]
    for index in maker.rng.permutation(3):
        maker.pool.append(stages[index]())
    maker.g.sum(maker.shared(maker.pool[-1]), maker.tap(), name="y", tags="output")
    maker.g.sum(maker.pick(maker.pool), name="inner")
    return maker.g.build()
