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
    """One component's settings, with Kaldi's defaults.

    Attributes:
        learning_rate_factor: Multiplies the learning rate.
        max_change: The longest step; 0 means any.
        l2: See `add_l2`.
        orthonormal_constraint: See `semi_orthogonal`.
        max_norm: The longest row of a matrix after a step; 0 means any.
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
    """l2, learning rates, momentum, max-change and the orthonormal constraint, in Kaldi's order.

    Args:
        learning_rate: A rate or a schedule, for a loss that is summed over frames.
        components: By dotted path, as `nnkit.update_options(model)` collects them.
        momentum: See `kaldi_momentum`.
        max_change: The longest step of the whole model; 0 means any.
        sequences: See `add_l2`. It is needed only if a component has l2.
        seed: Of the orthonormal constraint's draws.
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
    """Puts the components' l2 before any optimiser, and their other settings after it.

    See `kaldi_sgd` for the arguments.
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
