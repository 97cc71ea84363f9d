import numpy as np
from flax import nnx

import nnkit
from nnkit import layers as L
from tests.helpers import noise

LENGTHS = np.array([7, 4])
X, IDS = noise(0, 2, 7, 3), np.random.default_rng(0).integers(4, size=(2, 7))
BATCH = {"x": X, "labels": IDS}


def builder(seed=0):
    g = nnkit.Builder(rngs=nnx.Rngs(seed))
    return g, g.input("x", 3)


def elman(seed=0):
    """x -> (a -> h, a loop) -> y -> loss and errors."""
    g, x = builder(seed)
    g.append(x, g.past("h", name="old"), name="joined")
    g.layer(L.Affine, "joined", out_features=5, name="a")
    g.layer(L.Tanh, "a", name="h")
    g.layer(L.Affine, "h", out_features=4, name="y", tags="output")
    g.cross_entropy(g.label("labels", 4), "y", name="loss", tags="criterion")
    g.classification_error("labels", "y", name="errors", tags="evaluation")
    return g.build()


def around(what, **arguments):
    """A network of one layer."""
    g, x = builder()
    g.layer(what, x, name="y", tags="output", **arguments)
    return g.build()


def out(net, name="y", inputs=BATCH, **options):
    inputs = {key: value for key, value in inputs.items() if key in net.names}
    return np.asarray(net(inputs, LENGTHS, [name], **options).outputs[name])


def valid(frames):
    return np.concatenate([row[:length] for row, length in zip(frames, LENGTHS, strict=True)])
