"""A user's module gives each sequence what it gives that sequence alone, or is refused."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import nnkit
from nnkit import layers as L
from nnkit.formats import read_network_config
from tests.graph.examples import LENGTHS, X, around, builder, out, valid
from tests.helpers import assert_close

RNGS = nnx.Rngs(0)
ZEROS = {"kernel_init": nnx.initializers.zeros, "rngs": RNGS}


def conv(**options):
    return nnx.Conv(3, 3, 3, **{"rngs": RNGS} | options)


def centred(x, mask):
    return x - x.mean(axis=1, keepdims=True, where=mask[..., None])


def centred_with_a_column_mask(x, mask):
    return x - x.mean(axis=1, keepdims=True, where=mask)


class RunningSum(L.Component):
    def __init__(self, features: int):
        super().__init__(features)

    def forward(self, x, mask):
        return jnp.cumsum(x, axis=1)


class Masked(nnx.Module):
    """Hands its mask to one of nnkit's layers."""

    def __init__(self):
        self.norm = L.BatchNorm(3)

    def __call__(self, x, mask=None):
        return self.norm(x, mask)


class Heedless(nnx.Module):
    def __init__(self, inner):
        self.inner = inner

    def __call__(self, x, lengths):
        return self.inner(x)


def alone(module, x):
    if module in (centred, centred_with_a_column_mask):
        return x - x.mean(axis=1, keepdims=True)
    return module(x)


@pytest.mark.parametrize(
    "make",
    [
        conv,
        lambda: nnx.RNN(nnx.GRUCell(3, 2, rngs=RNGS), reverse=True, keep_order=True),
        lambda: nnx.MultiHeadAttention(2, 3, 4, decode=False, rngs=RNGS),
        lambda: nnx.GroupNorm(3, 1, rngs=RNGS),
        lambda: lambda x: nnx.avg_pool(x, (3,), padding="SAME"),
        lambda: lambda x: x + jnp.arange(x.shape[1])[None, :, None],
        lambda: centred,
        lambda: centred_with_a_column_mask,
        lambda: RunningSum(3),
    ],
    ids=["conv", "rnn", "attention", "norm", "pool", "position", "mask", "column", "component"],
)
def test_a_module_that_mixes_frames_gets_whole_sequences(make):
    net = around(module := make())
    run = nnx.jit(lambda module, x: module(x)) if isinstance(module, nnx.Module) else alone
    expected = np.concatenate([run(module, X[row, None, :n])[0] for row, n in enumerate(LENGTHS)])
    assert_close(valid(out(net)), expected)
    packed = net(valid(X)[None], LENGTHS[None], "y", subsampling=1).outputs["y"]
    assert_close(packed[0], expected)
    with pytest.raises(ValueError, match="'y' needs whole sequences"):
        net(X, outputs="y", final=False)


@pytest.mark.parametrize(
    "make",
    [
        lambda: conv(**ZEROS),
        lambda: conv(kernel_dilation=200),
        lambda: nnx.Sequential(nnx.Dropout(0.99, rngs=RNGS), conv()),
        lambda: lambda x: jnp.cumsum(x.astype(jnp.int32), axis=1).astype(jnp.float32),
        lambda: lambda x: x + 1e-2 * jnp.pad(x, ((0, 0), (40, 0), (0, 0)))[:, : x.shape[1]],
        lambda: lambda x: jnp.cumsum(jnp.minimum(x, 0), axis=1),
    ],
    ids=["zeros", "dilated", "dropout", "integers", "far and faint", "negative"],
)
def test_mixing_is_found_however_it_hides(make):
    assert around(make()).look_ahead("y") is None


@pytest.mark.parametrize(
    "make",
    [
        lambda: nnx.Conv(3, 2, 1, rngs=RNGS),
        lambda: nnx.Sequential(nnx.Linear(3, 64, dtype=jnp.bfloat16, rngs=RNGS), jax.nn.softmax),
        lambda: nnx.Sequential(lambda x: x.argmax(axis=-1), nnx.Embed(3, 2, rngs=RNGS)),
        lambda: nnx.Sequential(jnp.log, nnx.Dropout(0.5, rngs=RNGS), nnx.LayerNorm(3, rngs=RNGS)),
        lambda: nnx.BatchNorm(3, rngs=RNGS),
        Masked,
    ],
    ids=["pointwise", "bfloat16", "embedding", "dropout", "batch norm", "masked"],
)
def test_a_map_of_single_frames_still_streams(make):
    net = around(make())
    assert net.look_ahead("y") == 0
    assert not net.node("y").op.pools_padding


@pytest.mark.parametrize("sequence", [False, True])
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nnx.Sequential(conv(**ZEROS), conv(**ZEROS)), "padding changes its output"),
        (lambda: lambda x: x - x.mean(axis=1, keepdims=True), "padding changes its output"),
        (lambda: lambda x: x - x.mean(axis=0, keepdims=True), "mixes the sequences"),
    ],
)
def test_a_module_that_no_call_makes_right_is_refused(make, message, sequence):
    with pytest.raises(ValueError, match=f"Node 'y': .*{message}"):
        around(Heedless(make()) if sequence else make(), sequence=sequence)


def test_a_mask_that_only_happens_to_broadcast_is_refused():
    attention = nnx.MultiHeadAttention(2, 3, 4, decode=False, rngs=RNGS)
    with pytest.raises(ValueError, match=r"mask\[:, None, None, :\]"):
        around(lambda x, mask: attention(x, mask=mask))


def test_flaxs_own_layers_can_be_marked_as_sequence_layers():
    module = conv(padding="CAUSAL")
    assert_close(valid(out(around(module, sequence=True))), valid(module(X)))


def test_a_function_may_close_over_a_traced_value():
    def total(gain):
        return around(lambda x: gain * x)(X, LENGTHS).total("y")

    assert_close(jax.jit(total)(2.0), 2 * valid(X).sum())


def test_mixing_is_refused_in_a_loop_a_composite_or_with_two_inputs():
    g, x = builder()
    g["y"] = g.layer(conv(), x + g.past("y"))
    with pytest.raises(ValueError, match="its loop has one frame at a time"):
        g.build()
    with pytest.raises(ValueError, match="a node of its own"):
        around(L.Composite(L.Tanh(3), RunningSum(3)))
    with pytest.raises(ValueError, match="only have one input"):
        around(L.Tanh).add("z", lambda a, b: a + b.cumsum(axis=1), ["x", "y"])


def test_statistics_keep_padding_out_or_are_refused_while_training():
    frames = valid(X)
    assert_close(
        valid(out(around(Masked()))), (frames - frames.mean(0)) / np.sqrt(frames.var(0) + 1e-3)
    )
    net = around(nnx.Sequential(jnp.tanh, nnx.BatchNorm(3, rngs=RNGS)))
    with pytest.raises(ValueError, match="'y' would count padding in its training statistics"):
        out(net)
    net.eval()
    assert_close(valid(out(net)), np.tanh(frames), 1e-4)


def test_every_way_into_a_network_is_probed(tmp_path, monkeypatch):
    module, plain = conv(), around(nnx.Conv(3, 3, 1, rngs=RNGS))
    expected = out(around(module))
    monkeypatch.setattr(L, "_registered", {})
    L.register(RunningSum)
    config = "nodes:\n  x: {type: input, features: 3}\n  y: {inputs: x, %s}\n"
    (own := tmp_path / "own.yaml").write_text(config % "component: conv")
    (registered := tmp_path / "registered.yaml").write_text(config % "type: RunningSum")
    nnkit.save(around(module), tmp_path / "conv")
    nnkit.save(around(jnp.tanh), tmp_path / "function")
    nets = [
        plain.replace("y", module),
        around(L.NoOp).insert("x", "conv", module),
        read_network_config(own, custom={"conv": module}),
        nnkit.load(tmp_path / "conv", custom={"y": conv()}),
        nnkit.load(tmp_path / "function", custom={"y": lambda x: module(x)}),
    ]
    for net in nets:
        assert_close(out(net), expected)
    assert_close(jax.jit(lambda module: around(module)(X, LENGTHS).outputs)(module), expected)
    assert nnx.eval_shape(lambda: around(conv(rngs=nnx.Rngs(0)))).look_ahead("y") is None
    assert_close(valid(out(read_network_config(registered))), valid(np.cumsum(X, axis=1)))
