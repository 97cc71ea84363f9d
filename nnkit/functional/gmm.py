"""The log-likelihood under a mixture of spherical Gaussians."""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from nnkit.functional.rows import along_rows, sum_dtype


def gmm_log_likelihood(
    prior_logits: Float[Array, "... components"],
    means: Float[Array, "... components*features"],
    log_stddevs: Float[Array, "... components"],
    x: Float[Array, "*rows features"],
) -> Float[Array, "*rows"]:
    """Scores frames under a mixture of spherical Gaussians, as CNTK's GMMLogLikelihood does.

    Each parameter is either one vector for all frames, or has the leading axes of `x`.

    Args:
        prior_logits: `[components]`. The components' weights are their softmax.
        means: `[components * features]`: the first component's, then the second's, and so on.
        log_stddevs: The log of each component's one standard deviation, `[components]`.
        x: Frames, `[..., features]`.

    Returns:
        Each frame's log-likelihood, `[...]`, in at least float32.

    Raises:
        ValueError: A parameter has another shape.
    """
    *rows, features = x.shape
    components = prior_logits.shape[-1]
    for name, parameter, width in (
        ("prior_logits", prior_logits, components),
        ("means", means, components * features),
        ("log_stddevs", log_stddevs, components),
    ):
        if parameter.shape not in ((width,), (*rows, width)):
            raise ValueError(
                f"{name} has shape {parameter.shape}, expected {(width,)} or {(*rows, width)}."
            )
    dtype = sum_dtype(jnp.result_type(x, means))
    x, means = x.astype(dtype), means.astype(dtype).reshape(*means.shape[:-1], components, features)
    prior_logits = along_rows(prior_logits.astype(dtype), x)
    log_stddevs = along_rows(log_stddevs.astype(dtype), x)
    peaks = jax.nn.log_softmax(prior_logits) - features * (log_stddevs + math.log(2 * math.pi) / 2)

    def scores(squared_distances: Array) -> Array:
        return peaks - 0.5 * squared_distances * jnp.exp(-2 * log_stddevs)

    if means.ndim > 2:
        return jax.nn.logsumexp(scores(jnp.square(x[..., None, :] - means).sum(axis=-1)), axis=-1)
    # The expansion loses digits where a tight component is far from the centre, so the component
    # that matters most to each row is measured again, directly.
    distances = _expanded_distances(x, means)
    best = scores(distances).argmax(axis=-1)
    direct = jnp.square(x - jnp.take(means, best, axis=0, mode="clip")).sum(axis=-1, keepdims=True)
    distances = jnp.where(jax.nn.one_hot(best, components, dtype=bool), direct, distances)
    return jax.nn.logsumexp(scores(distances), axis=-1)


def _expanded_distances(
    x: Float[Array, "*rows features"], means: Float[Array, "components features"]
) -> Float[Array, "*rows components"]:
    """Squared distances through one matrix product, with no array of all the differences."""
    centre = lax.stop_gradient(means.mean(axis=0))
    x, means = x - along_rows(centre, x), means - centre[None]
    cross = jnp.einsum("...f,cf->...c", x, means, precision="highest")
    lengths = along_rows(jnp.square(means).sum(axis=1), x)
    return jnp.maximum(jnp.square(x).sum(axis=-1, keepdims=True) - 2 * cross + lengths, 0)
