"""The training rules under a map over devices, and under a plain gradient."""

import threading
import warnings

import jax
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType, PartitionSpec

import nnkit
from nnkit import layers as L
from nnkit.layers import reminder
from tests.components.helpers import Chain, correlated, force_draws, linear_loss
from tests.graph.examples import LENGTHS, around, builder
from tests.graph.examples import X as FRAMES
from tests.helpers import assert_close

X, D_Y = correlated(0, 48, 6).reshape(2, 24, 6), correlated(1, 48, 4).reshape(2, 24, 4)
SPLIT, WHOLE = PartitionSpec("rows"), PartitionSpec()


def model():
    rngs = nnx.Rngs(0)
    return Chain(
        L.NaturalGradientAffine(6, 8, bias_stddev=3.0, rngs=rngs),
        L.Tanh(8, self_repair_scale=0.05),
        L.NaturalGradientRepeatedAffine(8, 4, 2, rngs=rngs),
    )


def sharded(function, check_vma=False):
    mesh = jax.make_mesh((2,), ("rows",), axis_types=(AxisType.Auto,))
    specs = {"in_specs": (WHOLE, SPLIT, SPLIT), "out_specs": WHOLE}
    return jax.jit(jax.shard_map(function, mesh=mesh, check_vma=check_vma, **specs))


def first_of(transform):
    def mapped(function):
        run = transform(function, in_axes=(None, 0, 0), axis_name="rows")
        return lambda *arguments: jax.tree.map(lambda each: np.asarray(each)[0], run(*arguments))

    return mapped


@pytest.fixture(scope="module")
def one_device():
    with pytest.MonkeyPatch.context() as monkeypatch:
        force_draws(monkeypatch, fires=True)
        return jax.jit(nnkit.value_and_grad(linear_loss))(model(), X, D_Y)


@pytest.mark.parametrize(
    "mapped",
    [sharded, first_of(jax.pmap), first_of(lambda *f, **axes: jax.jit(jax.vmap(*f, **axes)))],
    ids=["shard_map", "pmap", "vmap"],
)
def test_a_map_is_refused_or_gives_one_devices_result(monkeypatch, one_device, mapped):
    force_draws(monkeypatch, fires=True)
    with pytest.raises(ValueError, match="Pass axis_name='rows'"):
        mapped(nnkit.value_and_grad(linear_loss))(model(), X, D_Y)
    found = mapped(nnkit.value_and_grad(linear_loss, axis_name="rows"))(model(), X, D_Y)
    _, gradients, stats = one_device
    assert_close(found[1], gradients, 1e-3)
    assert_close(found[2]["layers.1.repair"], stats["layers.1.repair"], 1e-4)


def test_maps_that_the_rules_cannot_run_under_say_what_to_change():
    with pytest.raises(ValueError, match="Pass check_vma=False"):
        sharded(nnkit.value_and_grad(linear_loss, axis_name="rows"), True)(model(), X, D_Y)
    inner = sharded(lambda *arguments: jax.lax.psum(linear_loss(*arguments), "rows"))
    with pytest.raises(ValueError, match=r"Put the map around nnkit\.value_and_grad"):
        nnkit.value_and_grad(inner)(model(), X, D_Y)


def looped():
    g, x = builder()
    joined = g.append(x, g.past("y"))
    g.layer(L.NaturalGradientAffine, joined, out_features=2, name="y", tags="output")
    return g.build()


@pytest.fixture
def reminders(monkeypatch):
    monkeypatch.setattr(reminder, "_SAID", threading.Event())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield lambda: sum("nnkit.value_and_grad" in str(each.message) for each in caught)


def total(model):
    return jax.tree.leaves(model(FRAMES))[0].sum()


@pytest.mark.parametrize(
    "make",
    [
        lambda rngs: Chain(L.Linear(3, 3, rngs=rngs), L.Linear(3, 3, rngs=rngs)),
        lambda rngs: Chain(L.Affine(3, 3, rngs=rngs), L.ReLU(3, self_repair_scale=1e-5)),
        lambda rngs: nnkit.LSTM(3, 2, natural_gradient=True, rngs=rngs),
        lambda _: looped(),
    ],
    ids=["natural gradient", "self-repair", "LSTM", "network"],
)
def test_a_plain_gradient_says_once_that_the_rules_are_off(reminders, make):
    model, loss = make(nnx.Rngs(0)), nnx.jit(total)
    nnx.eval_shape(loss, model)
    nnx.eval_shape(nnkit.value_and_grad(loss), model)
    assert reminders() == 0
    for function in (loss, total):
        nnx.eval_shape(nnx.grad(function), model)
        assert reminders() == 1


def test_nothing_is_said_without_rules_or_by_a_gradient_check(reminders):
    nnx.grad(total)(Chain(L.Affine(3, 3, rngs=nnx.Rngs(0)), L.ReLU(3), L.ClipGradient(3)))
    assert around(L.Linear, out_features=2).check_gradients(FRAMES, LENGTHS)
    assert reminders() == 0
