"""A loop's fast path does not bypass a subclass of a component."""

import numpy as np
import pytest
from flax import nnx

import nnkit
from nnkit import layers
from tests.components.helpers import in_new_process
from tests.helpers import assert_close, noise


@pytest.mark.parametrize(
    ("base", "method", "make"),
    [
        (layers.Tanh, "forward", lambda kind: kind(4)),
        (layers.Affine, "__call__", lambda kind: kind(4, 4, rngs=nnx.Rngs(1))),
        (layers.BackpropTruncation, "__call__", lambda kind: kind(4)),
        (layers.LstmNonlinearity, "forward", lambda kind: kind(2, rngs=nnx.Rngs(0))),
    ],
)
def test_a_subclass_s_own_map_runs_in_a_loop(base, method, make):
    def halved(self, *arguments, **options):
        return getattr(base, method)(self, *arguments, **options) / 2

    layer, g = make(type("Halved", (base,), {method: halved})), nnkit.Builder()
    affine = layers.Affine(7, layer.in_features, rngs=nnx.Rngs(0))
    g.layer(layer, g.layer(affine, g.append(g.input("x", 3), g.past("h"))), name="h", tags="output")
    x, expected = noise(0, 2, 3, 3), [np.zeros((2, 4), np.float32)]
    for frame in x.swapaxes(0, 1):
        expected.append(layer(affine(np.hstack([frame, expected[-1]]))))
    assert_close(g.build()(x, [3, 3]).outputs["h"], np.stack(expected[1:], axis=1))


def test_a_window_s_own_forward_is_refused():
    class Doubled(layers.Splice):
        def forward(self, x, mask):
            return 2 * super().forward(x, mask)

    def build(g):
        g.layer(Doubled(3, [-1, 0]), g.input("x", 3), tags="output")
        return g.build()

    with pytest.raises(ValueError, match="Override on_frames"):
        build(nnkit.Builder())


def save_and_load_a_registered_layer(tmp_path):
    @layers.register
    class Doubling(layers.Component):
        def __init__(self, features: int, *, times: int = 0, offset: float = 0.0):
            super().__init__(features)
            self.factor, self.offset = 2**times, offset

        def constructor_arguments(self):
            return super().constructor_arguments() | {"times": self.factor.bit_length() - 1}

        def forward(self, x, mask):
            return self.factor * x + self.offset

    layer, g = Doubling(3, times=1, offset=0.5), nnkit.Builder()
    layer.factor *= 4
    assert layer.constructor_arguments() == {"features": 3, "offset": 0.5, "times": 3}
    g.layer(layer, g.input("x", 3), name="y", tags="output")
    nnkit.save(g.build(), tmp_path / "model")
    assert_close(nnkit.load(tmp_path / "model").layer("y")(np.ones(3)), np.full(3, 8.5))


def save_and_load_registered_subclasses(tmp_path):
    @layers.register
    class Square(layers.Affine):
        def __init__(self, features: int, *, rngs: nnx.Rngs):
            super().__init__(features, features, natural_gradient=True, rngs=rngs)

    @layers.register
    class Gain(layers.ReLU):
        def __init__(self, features: int, gain: float, self_repair_scale: float = 0.0):
            super().__init__(features, self_repair_scale=self_repair_scale, lower_threshold=0.1)
            self.gain = gain

        def forward(self, x, mask):
            return self.gain * super().forward(x, mask)

    g = nnkit.Builder(rngs=nnx.Rngs(0))
    g.layer(Gain(3, 2.0, 1e-5), g.layer(Square, g.input("x", 3)), name="y", tags="output")
    nnkit.save(net := g.build(), tmp_path / "model")
    loaded, x = nnkit.load(tmp_path / "model"), noise(0, 2, 4, 3)
    assert_close(loaded(x).outputs, net(x).outputs, 0)
    settings = {"features": 3, "gain": 2.0, "self_repair_scale": 1e-5}
    assert loaded.layer("y").constructor_arguments() == settings


def test_a_registered_layer_says_its_own_settings(tmp_path):
    in_new_process(save_and_load_a_registered_layer, tmp_path)


def test_a_registered_subclass_keeps_only_the_settings_that_its_constructor_takes(tmp_path):
    in_new_process(save_and_load_registered_subclasses, tmp_path)
