"""Learning-rate factors and l2 regularisation, by component."""

from typing import Any

import jax
import optax

from nnkit.optim.settings import PerComponent, check_settings, rebuild, resolve


def scale_by_component(factors: PerComponent) -> optax.GradientTransformation:
    """Multiplies each component's update by its own factor, like Kaldi's `learning-rate-factor`.

    Args:
        factors: The factor. It is one number for all components, or numbers by dotted path, where
            the longest path that covers a parameter wins. A parameter under no path has 1.

    Returns:
        An Optax transform with no state.

    Raises:
        ValueError: If a factor is negative or not finite.
    """
    check_settings("factors", factors)

    def scale(updates: optax.Updates, params: Any) -> optax.Updates:
        return rebuild(
            updates, [leaf.setting * leaf.array for leaf in resolve(updates, factors, 1)]
        )

    return optax.stateless(scale)


def add_l2(
    l2: PerComponent, sequences: float | None = None
) -> optax.GradientTransformationExtraArgs:
    """Adds the gradient of an l2 penalty, as Kaldi's `l2-regularize` does.

    The term is `2 * l2 * sequences * weights`, biases included. So the penalty grows with the
    minibatch, like the summed loss that it is added to.

    Args:
        l2: The penalty's constant. It is one number for all components, or numbers by dotted path,
            where the longest path that covers a parameter wins. A parameter under no path has 0.
        sequences: The number of sequences in a minibatch. Passing `sequences=` to `update`
            overrides it, and one of the two is needed.

    Returns:
        An Optax transform with no state, whose `update` needs the parameters.

    Raises:
        ValueError: If a setting is negative or not finite.
    """
    check_settings("l2", l2)
    check_settings("sequences", 0 if sequences is None else sequences)

    def update(
        updates: optax.Updates,
        state: Any,
        params: Any = None,
        *,
        sequences: Any = sequences,
        **_: Any,
    ) -> tuple[optax.Updates, Any]:
        if params is None or sequences is None:
            raise ValueError(
                "l2 needs the parameters and the minibatch's number of sequences: pass "
                "sequences= to the optimiser or to its update."
            )
        pairs = zip(jax.tree.leaves(updates), resolve(params, l2, 0), strict=True)
        added = [gradient + 2 * leaf.setting * sequences * leaf.array for gradient, leaf in pairs]
        return rebuild(updates, added), state

    return optax.GradientTransformationExtraArgs(lambda params: optax.EmptyState(), update)
