"""Limits on a step: Kaldi's max-change and max-norm, and skipping a step that is not finite."""

from collections import defaultdict
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Int

from nnkit.optim.settings import (
    PerComponent,
    check_settings,
    rebuild,
    resolve,
    squared_norm,
    widened,
)


class SkipState(NamedTuple):
    """The state of `skip_non_finite`.

    Attributes:
        skipped: The number of updates that it has replaced with zeros.
    """

    skipped: Int[Array, ""]


class MaxChangeState(NamedTuple):
    """The state of `max_change`, which counts the steps that it has shortened.

    Attributes:
        component_limited: How many steps each component's limit has shortened, by its dotted path.
        globally_limited: How many steps the limit on the whole model has shortened.
    """

    component_limited: dict[str, Int[Array, ""]]
    globally_limited: Int[Array, ""]


def skip_non_finite() -> optax.GradientTransformation:
    """Replaces an update whose norm is not finite with zeros.

    Returns:
        An Optax transform, whose `SkipState` counts those updates.
    """

    def update(updates: optax.Updates, state: Any, params: Any = None) -> tuple[Any, SkipState]:
        finite = jnp.isfinite(squared_norm(updates))
        kept = jax.tree.map(lambda leaf: jnp.where(finite, leaf, 0), updates)
        return kept, SkipState(jnp.where(finite, state.skipped, state.skipped + 1))

    return optax.GradientTransformation(lambda params: SkipState(jnp.int32(0)), update)


def max_change(
    per_component: PerComponent = 0.0, overall: float = 0.0
) -> optax.GradientTransformation:
    """Limits the size of each component's step and then of the whole step, as Kaldi does.

    It goes after the learning rate in a chain, and includes `skip_non_finite`. A step that is too
    long is scaled down, and keeps its direction.

    Args:
        per_component: The largest 2-norm of a component's step; 0 means any. It is one number for
            all components, or numbers by dotted path, where the longest path that covers a
            parameter wins. With one number, a component is the parameters that have the same
            parent.
        overall: The largest 2-norm of the whole step (Kaldi's `--max-param-change`); 0 means any.

    Returns:
        An Optax transform, whose state has a `SkipState` and a `MaxChangeState`.

    Raises:
        ValueError: If a limit is negative or not finite.
    """
    check_settings("per_component", per_component)
    check_settings("overall", overall)

    def init(params: optax.Params) -> MaxChangeState:
        counts = {leaf.component: jnp.int32(0) for leaf in resolve(params, per_component, 0)}
        return MaxChangeState(counts, jnp.int32(0))

    def update(
        updates: optax.Updates, state: Any, params: Any = None
    ) -> tuple[Any, MaxChangeState]:
        leaves, members = resolve(updates, per_component, 0), defaultdict(list)
        for leaf in leaves:
            members[leaf.component].append(leaf)
        factors, total = {}, 0.0
        for name, group in members.items():
            squared = squared_norm([leaf.array for leaf in group])
            factors[name] = _shortening(squared, group[0].setting)
            total += factors[name] ** 2 * squared
        factor = _shortening(total, overall)
        state = MaxChangeState(
            {
                name: _counted(count, factors[name])
                for name, count in state.component_limited.items()
            },
            _counted(state.globally_limited, factor),
        )
        return rebuild(
            updates, [leaf.array * (factors[leaf.component] * factor) for leaf in leaves]
        ), state

    return optax.chain(skip_non_finite(), optax.GradientTransformation(init, update))


def max_norm(limits: PerComponent) -> optax.GradientTransformation:
    """Changes each update so that no row of a matrix ends up too long, like nnet1's `<MaxNorm>`.

    It goes last in a chain.

    Args:
        limits: The largest 2-norm of a row; 0 means any. It is one number for all components, or
            numbers by dotted path, where the longest path that covers a parameter wins.

    Returns:
        An Optax transform with no state, whose `update` needs the parameters.

    Raises:
        ValueError: If a limit is negative or not finite.
    """
    check_settings("limits", limits)

    def shrink(updates: optax.Updates, params: Any) -> optax.Updates:
        if params is None:
            raise ValueError("max_norm needs the parameters; pass them to update.")
        steps = jax.tree.leaves(updates)
        for index, (matrix, _, _, limit) in enumerate(resolve(params, limits, 0)):
            if limit and matrix.ndim >= 2:
                moved = widened(matrix + steps[index])
                factors = _shortening(jnp.square(moved).sum(axis=-1, keepdims=True), limit)
                steps[index] += (factors - 1) * moved
        return rebuild(updates, steps)

    return optax.stateless(shrink)


def _shortening(squared: Array | float, limit: float) -> Array:
    norm = jnp.sqrt(squared)
    return jnp.where((limit > 0) & (norm > limit), limit / norm, 1)


def _counted(count: Array, factor: Array) -> Array:
    return jnp.where(factor < 1, count + 1, count)
