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
from nnkit.functional.clipping import ClipCounts
from nnkit.layers import reminder
from tests.components.helpers import Chain, correlated, force_draws, linear_loss
from tests.graph.examples import LENGTHS, around, builder
from tests.graph.examples import X as FRAMES
from tests.helpers import assert_close

X, D_Y = correlated(0, 48, 6).reshape(2, 24, 6), correlated(1, 48, 4).reshape(2, 24, 4)


def often_clipped():
    clip = L.ClipGradient(8, threshold=1.0, by_norm=True)
    counts = ClipCounts(np.float32(10), np.float32(5))
    clip.counter.state.set_value(clip.counter.state.get_value()._replace(sums=counts))
    return clip


def model():
    rngs = nnx.Rngs(0)
    return Chain(
        L.Tdnn(6, 8, time_offsets=(-1, 0), bias_stddev=3.0, natural_gradient=True, rngs=rngs),
        L.Tanh(8, self_repair_scale=0.05),
        often_clipped(),
        L.NaturalGradientRepeatedAffine(8, 4, 2, rngs=rngs),
    )


def sharded(function, check_vma=False, axis="rows"):
    mesh = jax.make_mesh((2,), (axis,), axis_types=(AxisType.Auto,))
    split, whole = PartitionSpec(axis), PartitionSpec()
    specs = {"in_specs": (whole, split, split), "out_specs": whole}
    return jax.jit(jax.shard_map(function, mesh=mesh, check_vma=check_vma, **specs))


def first_of(transform):
    def mapped(function):
        run = transform(function, in_axes=(None, 0, 0), axis_name="rows")
        return lambda model, x, d_y: jax.tree.map(
            lambda each: np.asarray(each)[0], run(model, x[:, None], d_y[:, None])
        )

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


def inside(loss, check_vma, axis="rows"):
    summed = sharded(lambda *arguments: jax.lax.psum(loss(*arguments), axis), check_vma, axis)
    return jax.jit(nnkit.value_and_grad(summed))


def around_rules(loss, **options):
    return sharded(lambda *each: (0, *nnkit.value_and_grad(loss, **options)(*each)[1:]), True)


@pytest.mark.parametrize(
    "mapped",
    [
        around_rules,
        lambda loss: around_rules(loss, axis_name="rows"),
        lambda loss: inside(loss, True),
        lambda loss: inside(loss, False, "batch"),
    ],
    ids=["check_vma", "check_vma and axis_name", "inside", "inside over batch"],
)
def test_a_map_that_is_known_to_split_the_rows_gives_one_devices_result(
    monkeypatch, one_device, mapped
):
    force_draws(monkeypatch, fires=True)
    _, gradients, stats = mapped(linear_loss)(model(), X, D_Y)
    assert_close(gradients, one_device[1], 1e-3)
    assert_close(stats["layers.1.repair"], one_device[2]["layers.1.repair"], 1e-4)


def test_a_map_inside_the_loss_that_may_repeat_the_rows_is_refused():
    with pytest.raises(ValueError, match="Use shard_map with check_vma=True"):
        inside(linear_loss, False)(model(), X, D_Y)


@pytest.mark.parametrize("repairs", [False, True])
def test_a_loop_whose_shards_have_other_lengths_gives_one_devices_result(monkeypatch, repairs):
    force_draws(monkeypatch, fires=True)
    g = nnkit.Builder(rngs=nnx.Rngs(0))
    h = g.layer(L.NaturalGradientAffine, g.append(g.input("x", 6), g.past("y")), out_features=8)
    h = g.layer(often_clipped(), h) if repairs else h
    g.layer(L.Tanh, h, name="y", tags="output")

    def loss(net, x, lengths):
        return (net(x, lengths).outputs["y"] ** 3).sum()

    arguments = g.build(), X, np.array([24, 9])
    expected = jax.jit(nnkit.value_and_grad(loss))(*arguments)
    assert_close(around_rules(loss)(*arguments)[1], expected[1], 1e-3)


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
