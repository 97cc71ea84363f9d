"""`nnkit.value_and_grad` gives the same result however the rows are fed to a layer."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import nnkit
from nnkit import layers as L
from tests.components.helpers import Chain, correlated, linear_loss, stepper
from tests.helpers import assert_close, noise

X, D_Y = correlated(0, 48, 6).reshape(4, 12, 6), correlated(1, 48, 5).reshape(4, 12, 5)
MASK = np.arange(12) < np.array([12, 3, 0, 9])[:, None]


class Everything(nnx.Module):
    def __init__(self, rngs):
        self.chain = Chain(
            L.NaturalGradientAffine(6, 8, bias_stddev=4.0, rngs=rngs),
            L.ReLU(8, self_repair_scale=0.05),
            L.ClipGradient(8, threshold=2.0, by_norm=True, repair_scale=0),
            L.ScaleAndOffset(8, block_features=4),
            L.Linear(8, 5, rngs=rngs),
        )
        self.constant = L.ConstantFunction(6, 5)

    def __call__(self, x, mask=None):
        return self.chain(x, mask) + self.constant(x, mask)


def pieces(model, x, mask):
    masks = [None] * len(x) if mask is None else mask
    return jnp.stack([model(*piece) for piece in zip(x, masks, strict=True)])


WAYS = {
    "vmap": lambda model, x, mask: jax.vmap(model)(x, mask),
    "nested vmap": lambda model, x, mask: jax.vmap(jax.vmap(model))(x, mask),
    "scan": lambda model, x, mask: jax.lax.map(lambda piece: model(*piece), (x, mask)),
    "vmap of scan": lambda model, x, mask: jax.vmap(lambda *at: WAYS["scan"](model, *at))(x, mask),
    "shared": pieces,
    "remat": lambda model, x, mask: nnx.remat(Everything.__call__)(model, x, mask),
    "nnx.vmap": lambda model, x, mask: nnx.vmap(Everything.__call__, in_axes=(None, 0, 0))(
        model, x, mask
    ),
}


def two_steps(way, mask):
    model, step = (
        Everything(nnx.Rngs(0)),
        stepper(lambda model, x: (way(model, x, mask) * D_Y).sum()),
    )
    grads = [step(model, x) for x in (X, X[::-1])]
    return grads, model.chain.layers[1].repair.state, model.chain.layers[2].counter.state


@pytest.fixture(scope="module")
def all_at_once():
    return {
        masked: two_steps(Everything.__call__, MASK if masked else None) for masked in (False, True)
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    ("way", "masked"),
    [*((way, True) for way in WAYS), ("nested vmap", False), ("vmap of scan", False)],
)
def test_the_rules_see_all_rows_once(all_at_once, way, masked):
    _, repair, clip = expected = all_at_once[masked]
    assert repair.get_value().repaired > 0
    assert (
        0 < clip.get_value().sums.clipped < clip.get_value().sums.frames == (48 if masked else 96)
    )
    assert_close(two_steps(WAYS[way], MASK if masked else None), expected, 1e-4)


@pytest.mark.slow
def test_eager_and_plain_jit_agree_and_only_eager_moves_the_model():
    model = Chain(L.Linear(6, 5, rngs=nnx.Rngs(0)), L.Tanh(5, self_repair_scale=0.01))
    before = nnx.state(nnx.clone(model))

    def concrete_loss(model):
        loss = linear_loss(model, X, D_Y)
        return loss if loss > 0 else -loss

    traced = nnkit.value_and_grad(lambda model: jnp.abs(linear_loss(model, X, D_Y)))
    eager = nnx.clone(model)
    *expected, stats = nnkit.value_and_grad(concrete_loss)(eager)
    assert_close(jax.jit(traced)(model)[:2], expected, 1e-4)
    assert_close(jax.jit(lambda: traced(model))()[:2], expected, 1e-4)
    chex.assert_trees_all_equal(nnx.state(model), before)
    nnkit.apply_stats(model, stats)
    assert model.layers[1].repair.state.get_value().steps == 1
    chex.assert_trees_all_equal(nnx.state(eager), nnx.state(model))


def test_warming_up_and_later_steps_trace_the_loss_once():
    chex.clear_trace_counter()
    model, step = Everything(nnx.Rngs(0)), stepper(chex.assert_max_traces(linear_loss, n=1))
    for _ in range(2):
        step(model, X, D_Y)
    assert model.chain.layers[0].preconditioner.inputs.summary()["steps"] == 2


def test_a_layer_that_is_first_used_later_warms_up_then():
    model = nnx.Sequential(*(L.Linear(6, 5, rngs=nnx.Rngs(0)) for _ in range(2)))
    step = stepper(
        lambda model, which: jax.lax.switch(
            which, [lambda m=m: linear_loss(m, X, D_Y) for m in model.layers]
        )
    )
    first, second = (step(model, which)["layers"] for which in (0, 1))
    assert not first[1]["kernel"].any()
    assert_close(second[1], first[0], 1e-4)
    assert [layer.preconditioner.inputs.summary()["steps"] for layer in model.layers] == [1, 1]


@pytest.mark.slow
def test_a_stack_of_layers_under_nnx_scan():

    def block(key):
        affine = L.NaturalGradientAffine(6, 6, bias_stddev=3.0, rngs=nnx.Rngs(key))
        return Chain(affine, L.Tanh(6, self_repair_scale=0.05), L.PerElementOffset(6))

    keys = jax.random.split(jax.random.key(0), 2)
    run = nnx.scan(lambda x, block: block(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
    blocks = nnx.vmap(block)(keys)
    stacked = stepper(lambda blocks: jnp.sin(run(jnp.asarray(X), blocks)).sum())(blocks)
    assert blocks.layers[1].repair.summary()["repaired_proportion"].all()
    listed = stepper(lambda chain: jnp.sin(chain(X)).sum())(Chain(*map(block, keys)))["layers"]
    assert_close(
        stacked, jax.tree.map(lambda *leaves: np.stack(leaves), listed[0], listed[1]), 1e-3
    )


def test_other_state_moves_once_and_aux_comes_back():
    def build():
        rngs = nnx.Rngs(0)
        layers = (
            L.Linear(6, 5, rngs=rngs),
            nnx.BatchNorm(5, rngs=rngs),
            L.Dropout(5, 0.5, rngs=rngs),
        )
        return nnx.Sequential(*layers), nnx.Rngs(1)

    def loss(model, rngs, scale):
        y = model(X + rngs.normal(X.shape))
        return scale * (y * D_Y).sum(), {"y": y}

    def run(transform):
        model, rngs = build()
        step = nnx.jit(lambda model, rngs: transform(loss, has_aux=True)(model, rngs, scale=2.0)[0])
        return [step(model, rngs) for _ in range(2)], nnx.state(model, nnx.BatchStat)

    assert_close(run(nnkit.value_and_grad), run(nnx.value_and_grad))


def test_counters_sown_values_and_static_aux_survive_the_warm_up():
    class Model(nnx.Module):
        def __init__(self):
            self.linear, self.calls = L.Linear(6, 5, rngs=nnx.Rngs(0)), jnp.zeros(())

    def loss(model):
        model.calls += 1
        model.seen = nnx.Intermediate(model.linear(X))
        return model.seen.sum(), ("name", 3)

    @nnx.jit
    def step(model):
        assert nnkit.value_and_grad(loss, has_aux=True)(model)[0][1] == ("name", 3)

    model = Model()
    step(model)
    step(model)
    assert_close((model.calls, model.seen), (2, model.linear(X)))


def test_without_rules_it_is_the_plain_gradient_and_adam_sees_only_weights():
    def loss(model):
        return jnp.square(model(X) - D_Y).mean()

    plain = nnx.Linear(6, 5, rngs=nnx.Rngs(0))
    assert_close(nnkit.value_and_grad(loss)(plain), nnx.value_and_grad(loss)(plain))
    model = Everything(nnx.Rngs(0))
    optimiser, before = nnx.Optimizer(model, optax.adam(0.05), wrt=nnx.Param), loss(model)
    rule_state = nnx.state(nnx.clone(model), L.RuleState)
    step = nnx.jit(lambda model, optimiser: optimiser.update(model, nnx.grad(loss)(model)))
    for _ in range(100):
        step(model, optimiser)
    assert loss(model) < before / 3
    chex.assert_trees_all_equal(nnx.state(model, L.RuleState), rule_state)


def test_misuse_is_named():
    model = nnx.Sequential(*(L.Linear(6, 6, rngs=nnx.Rngs(0)) for _ in range(2)))
    model.layers[1].kernel = model.layers[0].kernel
    with pytest.raises(ValueError, match=r"'layers.0' and 'layers.1' share a weight"):
        nnx.jit(nnkit.value_and_grad(lambda model: model(noise(0, 9, 6)).sum()))(model)
    with pytest.raises(ValueError, match="stats are of another model"):
        nnkit.apply_stats(model, {})
    with pytest.raises(ValueError, match=r"is a dict, expected an nnx\.Module"):
        nnkit.value_and_grad(sum)({})
