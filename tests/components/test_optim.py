"""The update rules against float64 NumPy, on plain pytrees."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from nnkit import optim
from nnkit.optim import UpdateOptions
from tests.helpers import assert_close, noise


def tree(seed, scale=1.0):
    shapes = {
        "a": {"kernel": (3, 5), "bias": (3,)},
        "b": {"kernel": (4, 2)},
        "ab": {"scales": (6,)},
    }
    return {
        name: {key: scale * noise([seed, *shape], *shape) for key, shape in part.items()}
        for name, part in shapes.items()
    }


def norm(part):
    return np.sqrt(sum(np.square(leaf).sum() for leaf in jax.tree.leaves(part)))


def constrain(matrix, scale):
    """Gradient descent on |M M' - scale^2 I|^2, as in the paper."""
    if matrix.shape[0] > matrix.shape[1]:
        return constrain(matrix.T, scale).T
    gram, speed = matrix @ matrix.T, 1 / 8
    if scale < 0:
        eigenvalues = np.linalg.eigvalsh(gram)
        scale = np.sqrt((eigenvalues**2).sum() / eigenvalues.sum())
        ratio = (eigenvalues**2).mean() / eigenvalues.mean() ** 2
        speed /= 2 ** ((ratio > 1.02) + int(ratio > 1.1))
    return matrix - 4 * speed / scale**2 * (gram - scale**2 * np.eye(len(gram))) @ matrix


def test_the_whole_update_with_a_bad_minibatch_in_the_middle():
    components = {
        "a": UpdateOptions(learning_rate_factor=2, max_change=0.3, l2=0.1),
        "b": UpdateOptions(l2=0.2),
    }
    optimiser = optim.kaldi_sgd(
        lambda step: 0.1 / (1 + step), components, momentum=0.6, max_change=0.33
    )
    params = tree(0)
    state, expected, delta = optimiser.init(params), tree(0, np.float64(1)), tree(0, np.float64(0))
    limited = {"a": 0, "all": 0}
    for step, size in enumerate([3, 0.1, 8, np.nan, 1, 1e25, 30]):
        grads, sequences = tree(1 + step, size), 2 + step
        updates, state = jax.jit(optimiser.update)(grads, state, params, sequences=sequences)
        params = optax.apply_updates(params, updates)

        change = {}
        for name, part in expected.items():
            options = components.get(name, UpdateOptions())
            rate = options.learning_rate_factor * 0.1 / (1 + step)
            for key, weight in part.items():
                delta[name][key] += (
                    -rate * grads[name][key] - 2 * rate * options.l2 * sequences * weight
                )
            factor = min(1, (options.max_change or np.inf) / (0.4 * norm(delta[name])))
            change[name] = {key: 0.4 * factor * value for key, value in delta[name].items()}
            limited["a"] += size < 100 and factor < 1
        if size < 100:
            factor = min(1, 0.33 / norm(change))
            expected = jax.tree.map(lambda old, new, k=factor: old + k * new, expected, change)
            limited["all"] += factor < 1
        delta = (
            jax.tree.map(lambda value: 0.6 * value, delta) if size < 100 else tree(0, np.float64(0))
        )
        assert_close(params, expected)
    assert optax.tree.get(state, "skipped") == 2
    assert 0 < limited["all"] < 5
    assert optax.tree.get(state, "globally_limited") == limited["all"]
    assert optax.tree.get(state, "component_limited") == {"a": limited["a"], "b": 0, "ab": 0}


def test_settings_can_be_injected():
    settings = {"components": {"a": UpdateOptions(l2=0.1)}, "momentum": 0.5, "sequences": 3.0}
    results = [
        jax.jit(optimiser.update)(tree(1), optimiser.init(tree(0)), tree(0))[0]
        for build in (optim.kaldi_sgd, optax.inject_hyperparams(optim.kaldi_sgd))
        for optimiser in [build(0.1, **settings)]
    ]
    assert_close(*results)


def test_max_change_follows_adam_and_groups_by_parent_or_path():
    def step(limits):
        optimiser = optax.chain(optax.adam(1.0), optim.max_change(limits))
        return optimiser.update({"m": tree(1)}, optimiser.init({"m": tree(0)}))[0]["m"]

    assert_close([norm(part) for part in step(0.5).values()], [0.5] * 3)
    nested = step({"m": 0.5, "m.a": 0.1})
    assert_close([norm(nested.pop("a")), norm(nested)], [0.1, 0.5])


@pytest.mark.parametrize("probability", [0.0, 1.0])
@pytest.mark.parametrize("scale", [1.5, -1.0])
@pytest.mark.parametrize("spread", [0.02, 0.15, 1.0])
def test_the_constraint_extends_the_step(scale, probability, spread):
    params, steps = tree(0, spread), tree(1, 0.01)
    params["a"]["kernel"] += np.eye(3, 5, dtype=np.float32)
    params["b"]["kernel"] += np.eye(4, 2, dtype=np.float32)
    transform = optim.semi_orthogonal({"a": scale, "b": scale}, probability=probability)
    updates, _ = transform.update(steps, transform.init(params), params)
    expected = jax.tree.map(lambda old, step: np.float64(old) + step, params, steps)
    for name in "ab" if probability else "":
        expected[name]["kernel"] = constrain(expected[name]["kernel"], scale)
    assert_close(optax.apply_updates(params, updates), expected)


@pytest.mark.parametrize("scale", [1.0, -1.0])
def test_the_constraint_converges_on_one_update_in_four(scale):
    params = {"kernel": jnp.asarray(noise(0, 8, 30) / 30**0.5), "zeros": jnp.zeros((2, 3))}
    optimiser = optim.kaldi_sgd(0.0, {"": UpdateOptions(orthonormal_constraint=scale)})
    state, update, moved = optimiser.init(params), jax.jit(optimiser.update), []
    for _ in range(400):
        updates, state = update(params, state, params)
        moved.append(bool(updates["kernel"].any()))
        params = optax.apply_updates(params, updates)
        last, params["kernel"] = params["kernel"], params["kernel"] + 1e-5 * noise(1, 8, 30)
    values = np.linalg.svd(last, compute_uv=False)
    np.testing.assert_allclose(values, 1 if scale > 0 else values.mean(), rtol=1e-3)
    assert np.mean(moved) == pytest.approx(0.25, abs=0.07)
    assert not params["zeros"].any()


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (
            lambda: optim.max_change({"c": 1.0}).init(tree(0)),
            r"No parameter is under 'c'.*'ab', 'b'",
        ),
        (lambda: optim.max_change({"a": -1.0}), r"per_component\['a'\] is -1.0"),
        (lambda: optim.kaldi_momentum(1.0), "momentum is 1.0"),
        (lambda: optim.scale_by_component(np.nan), "factors is nan"),
        (lambda: optim.add_l2(0.1).update(tree(0), (), tree(0)), "pass sequences="),
        (lambda: optim.semi_orthogonal(1.0, probability=2), "probability is 2"),
    ],
)
def test_misuse_is_named(use, message):
    with pytest.raises(ValueError, match=message):
        use()
