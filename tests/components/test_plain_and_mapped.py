"""The training rules under a map over devices, and under a plain gradient."""

import warnings

import jax
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType, PartitionSpec

import nnkit
from nnkit import layers as L
from nnkit.functional.clipping import ClipCounts
from tests.components.helpers import (
    Chain,
    correlated,
    in_new_process,
    linear_loss,
    repairing_value_and_grad,
)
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
    *_, stats = result = jax.jit(repairing_value_and_grad(linear_loss))(model(), X, D_Y)
    assert stats["layers.1.repair"].repaired > 0
    assert stats["layers.2.counter"].repaired > 0
    return result


@pytest.mark.parametrize(
    "mapped",
    [sharded, first_of(jax.pmap), first_of(lambda *f, **axes: jax.jit(jax.vmap(*f, **axes)))],
    ids=["shard_map", "pmap", "vmap"],
)
def test_a_map_is_refused_or_gives_one_devices_result(one_device, mapped):
    with pytest.raises(ValueError, match="Pass axis_name='rows'"):
        mapped(repairing_value_and_grad(linear_loss))(model(), X, D_Y)
    found = mapped(repairing_value_and_grad(linear_loss, axis_name="rows"))(model(), X, D_Y)
    _, gradients, stats = one_device
    assert_close(found[1], gradients, 1e-3)
    assert_close(found[2]["layers.1.repair"], stats["layers.1.repair"], 1e-4)


def inside(loss, check_vma, axis="rows"):
    summed = sharded(lambda *arguments: jax.lax.psum(loss(*arguments), axis), check_vma, axis)
    return jax.jit(repairing_value_and_grad(summed))


def around_rules(loss, **options):
    return sharded(lambda *each: (0, *repairing_value_and_grad(loss, **options)(*each)[1:]), True)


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
def test_a_map_that_is_known_to_split_the_rows_gives_one_devices_result(one_device, mapped):
    _, gradients, stats = mapped(linear_loss)(model(), X, D_Y)
    assert_close(gradients, one_device[1], 1e-3)
    assert_close(stats["layers.1.repair"], one_device[2]["layers.1.repair"], 1e-4)


def test_a_map_inside_the_loss_that_may_repeat_the_rows_is_refused():
    with pytest.raises(ValueError, match="Use shard_map with check_vma=True"):
        inside(linear_loss, False)(model(), X, D_Y)


@pytest.mark.parametrize("repairs", [False, True])
@pytest.mark.slow
def test_a_loop_whose_shards_have_other_lengths_gives_one_devices_result(repairs):
    g = nnkit.Builder(rngs=nnx.Rngs(0))
    h = g.layer(L.NaturalGradientAffine, g.append(g.input("x", 6), g.past("y")), out_features=8)
    h = g.layer(often_clipped(), h) if repairs else h
    g.layer(L.Tanh, h, name="y", tags="output")

    def loss(net, x, lengths):
        return (net(x, lengths).outputs["y"] ** 3).sum()

    arguments = g.build(), X, np.array([24, 9])
    expected = jax.jit(repairing_value_and_grad(loss))(*arguments)
    assert any(getattr(each, "repaired", 0) > 0 for each in expected[2].values()) == repairs
    assert_close(around_rules(loss)(*arguments)[1], expected[1], 1e-3)


def looped():
    g, x = builder()
    joined = g.append(x, g.past("y"))
    g.layer(L.NaturalGradientAffine, joined, out_features=2, name="y", tags="output")
    return g.build()


def total(model):
    return jax.tree.leaves(model(FRAMES))[0].sum()


WITH_RULES = {
    "natural gradient": lambda rngs: Chain(L.Linear(3, 3, rngs=rngs), L.Linear(3, 3, rngs=rngs)),
    "self-repair": lambda rngs: Chain(L.Affine(3, 3, rngs=rngs), L.ReLU(3, self_repair_scale=1e-5)),
    "LSTM": lambda rngs: nnkit.LSTM(3, 2, natural_gradient=True, rngs=rngs),
    "network": lambda _: looped(),
}


def warnings_of(call, *arguments):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        call(*arguments)
    return sum("nnkit.value_and_grad" in str(each.message) for each in caught)


def warnings_of_each_use(name):
    model, loss = WITH_RULES[name](nnx.Rngs(0)), nnx.jit(total)
    uses = loss, nnkit.value_and_grad(loss), nnx.grad(loss), nnx.grad(total)
    return [warnings_of(nnx.eval_shape, use, model) for use in uses]


@pytest.mark.parametrize("name", WITH_RULES)
def test_a_plain_gradient_says_once_that_the_rules_are_off(name):
    assert in_new_process(warnings_of_each_use, name) == [0, 0, 1, 0]


def warnings_of_harmless_uses():
    def use():
        nnx.grad(total)(Chain(L.Affine(3, 3, rngs=nnx.Rngs(0)), L.ReLU(3), L.ClipGradient(3)))
        assert around(L.Linear, out_features=2).check_gradients(FRAMES, LENGTHS)

    return warnings_of(use)


def test_nothing_is_said_without_rules_or_by_a_gradient_check():
    assert in_new_process(warnings_of_harmless_uses) == 0
