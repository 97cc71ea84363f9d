"""nnet3's whole update, as one chain."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import optax

from nnkit.optim import limits
from nnkit.optim.components import add_l2, scale_by_component
from nnkit.optim.momentum import kaldi_momentum
from nnkit.optim.orthogonal import semi_orthogonal
from nnkit.optim.settings import check_settings


@dataclass(frozen=True, kw_only=True)
class UpdateOptions:
    """How the optimiser treats one component's weights, with Kaldi's names and defaults.

    A layer takes it as `update=`, and `nnkit.update_options` collects those for `kaldi_sgd`.

    Attributes:
        learning_rate_factor: What the learning rate is multiplied by; 0 freezes the component.
        max_change: The largest 2-norm of the component's change in one step; 0 means any.
        l2: The constant of the l2 penalty (Kaldi's `l2-regularize`). See `add_l2`.
        orthonormal_constraint: If not 0, the component's matrix is kept near a semi-orthogonal one
            times this scale. A negative value lets the scale float. See `semi_orthogonal`.
        max_norm: The largest 2-norm of a matrix's row after a step (nnet1's `<MaxNorm>`); 0 means
            any.
    """

    learning_rate_factor: float = 1.0
    max_change: float = 0.0
    l2: float = 0.0
    orthonormal_constraint: float = 0.0
    max_norm: float = 0.0

    def __post_init__(self) -> None:
        for name in ("learning_rate_factor", "max_change", "l2", "max_norm"):
            check_settings(name, getattr(self, name))
        check_settings("orthonormal_constraint", self.orthonormal_constraint, least=-math.inf)


def kaldi_sgd(
    learning_rate: optax.ScalarOrSchedule,
    components: Mapping[str, UpdateOptions],
    *,
    momentum: float = 0.0,
    max_change: float = 2.0,
    sequences: float | None = None,
    seed: int = 0,
) -> optax.GradientTransformationExtraArgs:
    """Stochastic gradient descent with the update rules of Kaldi's nnet3-train.

    Each step adds the l2 term, scales by the learning rate, applies momentum and each component's
    learning-rate factor, and limits the change of each component and of the whole model. It then
    applies any orthonormal constraint or max-norm. An update that is not finite is skipped.

    Args:
        learning_rate: A rate or an Optax schedule, for a loss that is summed over frames.
        components: Each component's settings by its dotted path, as `nnkit.update_options(model)`
            collects them. Any other parameter has the defaults.
        momentum: The share of its buffer that `kaldi_momentum` keeps at each step, below 1. It
            leaves the effective learning rate as it is.
        max_change: The largest 2-norm of the whole model's change in one step (Kaldi's
            `--max-param-change`); 0 means any.
        sequences: The number of sequences in a minibatch, which only l2 needs. It may be passed to
            `update` instead.
        seed: Seeds the choice of the steps on which the orthonormal constraint acts.

    Returns:
        An Optax transform. Its `update` needs the parameters if a component has l2, an orthonormal
        constraint or a max-norm.

    Raises:
        ValueError: If a setting is out of range.

    Example:
        A steep gradient moves this layer no further than its max-change.

        >>> import jax.numpy as jnp
        >>> from nnkit.optim import UpdateOptions, kaldi_sgd
        >>> params = {"hidden": {"bias": jnp.zeros(2)}}
        >>> optimiser = kaldi_sgd(0.1, {"hidden": UpdateOptions(max_change=0.5)})
        >>> grads = {"hidden": {"bias": jnp.array([30.0, -40.0])}}
        >>> updates, state = optimiser.update(grads, optimiser.init(params), params)
        >>> [round(step, 3) for step in updates["hidden"]["bias"].tolist()]
        [-0.3, 0.4]
    """
    no_momentum = isinstance(momentum, int | float) and momentum == 0
    descent = optax.chain(
        optax.scale_by_learning_rate(learning_rate),
        optax.identity() if no_momentum else kaldi_momentum(momentum),
    )
    return with_update_options(
        descent, components, max_change=max_change, sequences=sequences, seed=seed
    )


def with_update_options(
    optimiser: optax.GradientTransformation,
    components: Mapping[str, UpdateOptions],
    *,
    max_change: float = 0.0,
    sequences: float | None = None,
    seed: int = 0,
) -> optax.GradientTransformationExtraArgs:
    """Applies Kaldi's settings for each component around any optimiser, such as Adam.

    The l2 term is added before it. Learning-rate factors, max-change, orthonormal constraints and
    max-norms follow it, in that order.

    Args:
        optimiser: An Optax transform from gradients to steps, which includes the learning rate.
        components: Each component's settings by its dotted path, as `nnkit.update_options(model)`
            collects them. Any other parameter has the defaults.
        max_change: The largest 2-norm of the whole model's change in one step (Kaldi's
            `--max-param-change`); 0 means any.
        sequences: The number of sequences in a minibatch, which only l2 needs. It may be passed to
            `update` instead.
        seed: Seeds the choice of the steps on which the orthonormal constraint acts.

    Returns:
        An Optax transform. Its `update` needs the parameters if a component has l2, an orthonormal
        constraint or a max-norm.
    """

    def each(setting: str) -> dict[str, float]:
        return {path: getattr(options, setting) for path, options in components.items()}

    # Kaldi constrains a frozen matrix too, which moves it.
    factors = each("learning_rate_factor")
    scales, norms = (
        {path: value * bool(factors[path]) for path, value in each(setting).items()}
        for setting in ("orthonormal_constraint", "max_norm")
    )
    return optax.chain(
        add_l2(each("l2"), sequences) if any(each("l2").values()) else optax.identity(),
        optimiser,
        scale_by_component(factors),
        limits.max_change(each("max_change"), max_change),
        semi_orthogonal(scales, seed=seed) if any(scales.values()) else optax.identity(),
        limits.max_norm(norms) if any(norms.values()) else optax.identity(),
    )
