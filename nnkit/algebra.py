"""Kaldi's arithmetic on whole models, for an NNX module or any pytree of arrays.

A module's parameters are its `nnx.Param`s, and a shared one counts once. A result that is a model
is a new one. The parameters' order is that of `jax.tree.leaves`, which sorts names.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax.flatten_util import ravel_pytree
from jax.typing import ArrayLike
from jaxtyping import Array, Float, PRNGKeyArray

from nnkit._core.checks import check_range
from nnkit._core.modules import copy_of, modules_of_type
from nnkit.functional import Moments, moments, pool_statistics
from nnkit.functional.rows import sum_dtype
from nnkit.layers import BatchNorm
from nnkit.layers.preconditioners import Preconditioner
from nnkit.layers.rules import Rule, SumsRule
from nnkit.optim import UpdateOptions
from nnkit.optim.settings import resolve

Model = TypeVar("Model")


def scale(model: Model, factor: float) -> Model:
    """Multiplies the parameters by a number, as Kaldi does.

    The sums behind self-repair and batch norm are scaled with their counts, so their averages stay
    as they are, but weigh more or less in a later `add`.

    Args:
        model: A module or a pytree, which is not changed.
        factor: The number. Zero clears even NaN.

    Returns:
        The scaled model.
    """

    def scaled(leaf: Array) -> Array:
        return jnp.where(factor == 0, 0, factor * leaf)

    result = _combine(scaled, model)
    for norm in modules_of_type(result, BatchNorm).values():
        norm.set_statistics(norm.statistics.scaled(factor))
    return result


def add(model: Model, other: Model, factor: float = 1.0) -> Model:
    """Adds a multiple of one model to another, with the sums behind self-repair and batch norm.

    Args:
        model: A module or a pytree of arrays, which is not changed.
        other: One with the same parameters, or the gradients of `model`.
        factor: What `other` is multiplied by.

    Returns:
        `model + factor * other`. Its batch statistics are those of both models' samples together.

    Raises:
        ValueError: If the two have other parameters or shapes.
    """
    result = _combine(lambda left, right: left + factor * right, model, other)
    others = modules_of_type(other, BatchNorm)
    for path, norm in modules_of_type(result, BatchNorm).items():
        if path in others:
            added = others[path].statistics.scaled(factor)
            norm.set_statistics(pool_statistics(norm.statistics, added, 1))
    return result


def dot(model: Any, other: Any) -> Float[Array, ""]:
    """Computes the inner product of two models' parameters, like Kaldi's `DotProduct`.

    Args:
        model: A module, a pytree of arrays, or a model's gradients.
        other: Another of those, with the same parameters.

    Returns:
        The sum of the products, a scalar of at least float32.

    Raises:
        ValueError: If the two have other parameters or shapes.
    """
    products = (left.astype(sum_dtype(left.dtype)) * right for left, right in _paired(model, other))
    return jnp.asarray(sum(product.sum() for product in products))


def perturb(model: Model, stddev: float, key: PRNGKeyArray) -> Model:
    """Adds normal noise to every parameter, like Kaldi's `PerturbParams`.

    Args:
        model: A module or a pytree of arrays, which is not changed.
        stddev: The standard deviation of the noise.
        key: Seeds the noise.

    Returns:
        The perturbed model.

    Raises:
        ValueError: If `stddev` is negative.
    """
    check_range("stddev", stddev, 0)
    vector = flatten(model)
    return restore(model, vector + stddev * jax.random.normal(key, vector.shape, vector.dtype))


def count(model: Any) -> int:
    """Counts a model's parameters.

    Args:
        model: A module or a pytree of arrays.

    Returns:
        The number of trained values. A shared parameter counts once, and fixed weights and
        statistics not at all.
    """
    return sum(jnp.size(leaf) for leaf in jax.tree.leaves(_parameters(model)))


def flatten(model: Any) -> Float[Array, " parameters"]:
    """Puts all of a model's parameters in one vector, like Kaldi's `VectorizeNnet`.

    Args:
        model: A module or a pytree of arrays.

    Returns:
        The vector, `[count(model)]`. The parameters are in the order of their names, not Kaldi's.
    """
    return ravel_pytree(_parameters(model))[0]


def restore(model: Model, vector: ArrayLike) -> Model:
    """Gives a model the parameters in a vector, which is the inverse of `flatten`.

    Args:
        model: A module or a pytree of arrays, which gives the shapes and is not changed.
        vector: The new values, `[count(model)]`, in the order of `flatten`.

    Returns:
        A copy of the model with those parameters.

    Raises:
        ValueError: If `vector` has another shape.
    """
    old, unravel = ravel_pytree(_parameters(model))
    vector = jnp.asarray(vector, old.dtype)
    if vector.shape != old.shape:
        raise ValueError(f"vector has shape {vector.shape}, expected {old.shape}.")
    return _with_parameters(model, unravel(vector))


def freeze_natural_gradient(model: Model, frozen: bool = True) -> Model:
    """Stops or restarts the updates of natural gradient's Fisher estimates.

    A frozen estimate still preconditions the gradients, and a new one still warms up.

    Args:
        model: A module, which is not changed.
        frozen: True stops the updates, and false restarts them.

    Returns:
        A copy of the model with that setting.
    """
    model = _copy(model)
    for rule in modules_of_type(model, Preconditioner).values():
        rule.options = dataclasses.replace(rule.options, frozen=frozen)
    return model


def zero_stats(model: Model) -> Model:
    """Clears the activation statistics, clip counts and batch statistics, as Kaldi does.

    Args:
        model: A module, which is not changed.

    Returns:
        A copy without them. It keeps the Fisher estimates, and the statistics of a batch norm in
        `test_mode`. Any other batch norm has to see training data again before it is evaluated.
    """
    model = _copy(model)
    for norm in modules_of_type(model, BatchNorm).values():
        if not norm.test_mode:
            norm.set_statistics(norm.statistics.scaled(0))
    for rule in modules_of_type(model, SumsRule).values():
        state = rule.state.get_value()
        rule.state.set_value(jax.tree.map(jnp.zeros_like, state)._replace(steps=state.steps))
    return model


def summary(model: Any) -> dict[str, Moments]:
    """Summarises each parameter, and the statistics of each training rule.

    Args:
        model: A module or a pytree of arrays.

    Returns:
        The moments of each array that is not empty, by its dotted path, such as
        `"relu.repair.mean_slope"`.
    """
    arrays = _by_path(model)
    for path, rule in modules_of_type(model, Rule).items():
        arrays |= {f"{path}.{name}": array for name, array in rule.summary().items()}
    return {name: moments(array) for name, array in sorted(arrays.items()) if jnp.size(array)}


def update_options(model: nnx.Module) -> dict[str, UpdateOptions]:
    """Collects the layers' `update` settings, for `nnkit.optim.kaldi_sgd`.

    Args:
        model: A module whose layers may have been given `update=`.

    Returns:
        The settings that are not the defaults, by the layer's dotted path. Those for a weight that
        is tied to an earlier layer's are under the weight's own path.
    """
    paths = {id(each): path for path, each in modules_of_type(model, nnx.Param).items()}
    options = {}
    for path, layer in modules_of_type(model, nnx.Module).items():
        update = getattr(layer, "update", None)
        if isinstance(update, UpdateOptions) and update != UpdateOptions():
            for stored in (paths[id(each)] for each in vars(layer).values() if id(each) in paths):
                # A tied weight is stored under the first layer that has it.
                options[path if stored.rpartition(".")[0] == path else stored] = update
    return options


def _parameters(model: Any) -> Any:
    return nnx.state(model, nnx.Param) if isinstance(model, nnx.Module) else model


def _by_path(model: Any) -> dict[str, Array]:
    return {leaf.path: leaf.array for leaf in resolve(_parameters(model), 0, 0)}


def _copy(model: Any) -> Any:
    return copy_of(model) if isinstance(model, nnx.Module) else model


def _with_parameters(model: Any, parameters: Any) -> Any:
    if not isinstance(model, nnx.Module):
        return parameters
    graph, _, rest = nnx.split(model, nnx.Param, ...)
    return nnx.merge(graph, parameters, copy_of(rest))


def _paired(*models: Any) -> list[tuple[Array, ...]]:
    """Each parameter with its counterparts in the other models."""
    tables = [_by_path(model) for model in models]
    for path in sorted(set().union(*tables)):
        shapes = [jnp.shape(table[path]) if path in table else "missing" for table in tables]
        if len(set(shapes)) > 1:
            raise ValueError(
                f"The models differ: {path!r} is {shapes[0]} in one, {shapes[1]} in the other."
            )
    return [tuple(table[path] for table in tables) for path in tables[0]]


def _combine(function: Callable[..., Array], model: Any, *others: Any) -> Any:
    leaves = [function(*each).astype(jnp.result_type(each[0])) for each in _paired(model, *others)]
    result = _with_parameters(model, jax.tree.structure(_parameters(model)).unflatten(leaves))
    other_rules = [modules_of_type(other, SumsRule) for other in others]
    for path, rule in modules_of_type(result, SumsRule).items():
        # Gradients, for one, have no sums to add.
        if all(path in rules for rules in other_rules):
            state, *rest = (
                each.state.get_value() for each in (rule, *(rules[path] for rules in other_rules))
            )
            sums = jax.tree.map(function, state.sums, *(each.sums for each in rest))
            rule.state.set_value(state._replace(sums=sums))
    return result
