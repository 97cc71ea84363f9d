"""A Gaussian mixture as a layer."""

from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float

from nnkit._core.checks import check_size
from nnkit.functional import gmm_log_likelihood
from nnkit.layers.component import Component, masked, normal


class GMMLogLikelihood(Component):
    """Scores each frame under a mixture of spherical Gaussians, like CNTK's GMMLogLikelihood.

    The output has one feature, the log-likelihood. The mixture starts with equal weights, unit
    deviations and standard normal means.

    Args:
        features: The width of an input frame.
        components: The number of Gaussians.
        param_dtype: The type of the weights.
        rngs: Supplies the `params` stream that draws the means.
    """

    def __init__(
        self,
        features: int,
        components: int,
        *,
        param_dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ):
        super().__init__(features, 1)
        check_size("components", components)
        self.prior_logits = nnx.Param(jnp.zeros(components, param_dtype))
        self.means = nnx.Param(normal("means", (components * features,), 0, 1, param_dtype, rngs))
        self.log_stddevs = nnx.Param(jnp.zeros(components, param_dtype))

    def _derived_arguments(self) -> dict[str, Any]:
        return {"components": self.prior_logits.size}

    def __call__(
        self,
        x: Float[ArrayLike, "*rows features"],
        mask: ArrayLike | None = None,
        *,
        prior_logits: Float[Array, "*rows components"] | None = None,
        means: Float[Array, "*rows components*features"] | None = None,
        log_stddevs: Float[Array, "*rows components"] | None = None,
    ) -> Float[Array, "*rows 1"]:
        """Scores the frames. A parameter that is passed, for each frame, replaces the layer's own.

        Args:
            x: Frames, `[*rows, features]`.
            mask: `[*rows]`, true on the frames that are not padding. `None` means that none is
                padding.
            prior_logits: The unnormalised log weights of the Gaussians, `[*rows, components]`.
            means: Their means, one after another: `[*rows, components * features]`.
            log_stddevs: The logarithms of their standard deviations, `[*rows, components]`.

        Returns:
            The log-likelihoods, `[*rows, 1]`, which are zero on padding.

        Raises:
            ValueError: If an argument has another shape.
        """
        x, mask = self.checked(x, mask)

        def parameter(name: str, per_frame: Array | None) -> Array:
            shared = getattr(self, name)[...]
            if per_frame is None:
                return shared
            if per_frame.shape != (expected := (*x.shape[:-1], len(shared))):
                raise ValueError(f"{name} has shape {per_frame.shape}, expected {expected}.")
            return masked(per_frame, mask)

        scores = gmm_log_likelihood(
            parameter("prior_logits", prior_logits),
            parameter("means", means),
            parameter("log_stddevs", log_stddevs),
            masked(x, mask),
        )
        return masked(scores[..., None], mask)
