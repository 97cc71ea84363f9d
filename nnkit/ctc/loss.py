"""The CTC loss."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int

from nnkit._core.lengths import Lengths
from nnkit._core.sharding import sharded_by_compiler, vary_like
from nnkit._core.transcripts import Transcripts, checked_blank, checked_transcripts
from nnkit.functional.log_space import IMPOSSIBLE, log_add, log_likelihoods
from nnkit.functional.rows import sum_dtype
from nnkit.functional.sequences import frame_mask, zero_padding


def ctc_loss(
    log_probs: Float[ArrayLike, "batch steps tokens"],
    steps: Lengths | None,
    labels: Int[ArrayLike, "batch labels"],
    label_lengths: Lengths | None,
    *,
    blank: int = 0,
) -> Float[Array, " batch"]:
    """Computes the connectionist temporal classification loss (Graves et al., 2006).

    Padding may hold anything, NaN included.

    Args:
        log_probs: Each step's scores. They are normalised here, so logits serve too.
        steps: Valid steps per utterance, or `None` for all.
        labels: Each transcript's ids.
        label_lengths: Valid labels per utterance, or `None` for all. A transcript may be empty.
        blank: The blank's index; a negative one counts from the end.

    Returns:
        The negative log-likelihood of each transcript, in at least float32. It is infinite, and
        has no gradient, for a transcript that does not fit in its steps.

    Raises:
        ValueError: A transcript has the blank or an id out of range, or a length is beyond its
            axis. Under `jit`, where that cannot be checked, the utterance's loss is NaN instead.
    """
    log_probs = jnp.asarray(log_probs)
    if log_probs.ndim != 3:
        raise ValueError(f"log_probs has shape {log_probs.shape}, expected (batch, steps, tokens).")
    blank = checked_blank(blank, log_probs.shape[2])
    targets = checked_transcripts(labels, steps, label_lengths, log_probs.shape, blank, "steps")
    return _compiled_loss(log_probs, targets, blank)


def steps_needed(labels: Sequence[int]) -> int:
    """CTC needs a step for each label, and a blank between repeats."""
    return len(labels) + sum(left == right for left, right in pairwise(labels))


@partial(jax.jit, static_argnums=2)
def _compiled_loss(logits: Array, targets: Transcripts, blank: int) -> Array:
    return sharded_by_compiler(partial(_loss, blank=blank), logits, 0)(logits, targets)


def _loss(logits: Array, targets: Transcripts, blank: int) -> Array:
    """Position `u` has two states: in the blank after `u` labels, and in the `u`th label."""
    batch, time, tokens = logits.shape
    logits = zero_padding(logits, targets.frame_lengths).astype(sum_dtype(logits.dtype))
    log_probs = jnp.maximum(jax.nn.log_softmax(logits), IMPOSSIBLE)
    # A product, since the gradient of a gather adds in no fixed order on a GPU.
    picks = jax.nn.one_hot(targets.labels, tokens, dtype=logits.dtype)
    of_labels = jnp.einsum("btv,buv->tbu", log_probs, picks, precision=lax.Precision.HIGHEST)
    # Past its last step a path takes free blanks.
    valid = frame_mask(targets.frame_lengths, time).T[..., None]
    scores = (
        jnp.where(valid, log_probs[:, :, blank].T[..., None], 0),
        jnp.where(valid, of_labels, IMPOSSIBLE),
    )
    repeats = targets.labels == jnp.pad(targets.labels, ((0, 0), (1, 0)))[:, :-1]

    def either(in_blank: Array, in_label: Array) -> Array:
        return log_add(in_blank, jnp.pad(in_label, ((0, 0), (1, 0)), constant_values=IMPOSSIBLE))

    def step(states: tuple[Array, Array], scores: tuple[Array, Array]) -> tuple[tuple, None]:
        in_blank, in_label = states
        reached = either(in_blank, in_label)
        entering = jnp.where(repeats, in_blank[:, :-1], reached[:, :-1])
        return (reached + scores[0], log_add(in_label, entering) + scores[1]), None

    nowhere = jnp.full((batch, repeats.shape[1] + 1), IMPOSSIBLE, logits.dtype)
    start = vary_like(scores[1], (nowhere.at[:, 0].set(0), nowhere[:, 1:]))
    reached = either(*lax.scan(step, start, scores)[0])
    totals = jnp.take_along_axis(reached, targets.label_lengths[:, None], axis=1)[:, 0]
    return -log_likelihoods(totals, targets.well_formed)
