"""Scores a hypothesis's next token, for every search: predictor, joint and language model."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from nnkit._core.checks import check_range
from nnkit._core.modules import copy_of
from nnkit.functional.rows import sum_dtype
from nnkit.layers.structure import overrides
from nnkit.transducer.joint import Joint, has_own_call, logits_of_pairs
from nnkit.transducer.model import Transducer
from nnkit.transducer.module_checks import check_searchable
from nnkit.transducer.predictors import Stepper

# A model that rules out the blank would otherwise leave no hypothesis at all.
MIN_BLANK_SCORE = -1e4
_ODD_BATCH = 37


class Prediction(NamedTuple):
    """All that depends on a hypothesis's labels alone.

    Attributes:
        lm_scores: The language model's weighted score for each next token.
    """

    predicted: Float[Array, "*rows features"]
    lm_scores: Float[Array, "*rows tokens"] | None
    states: Any


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Scorer:
    predictor: Stepper
    joint: Joint
    language_model: Stepper | None
    lm_weight: float | Array
    blank: int = field(metadata={"static": True})

    @classmethod
    def of(cls, model: Transducer, language_model: Stepper | None, lm_weight: float) -> Self:
        if not isinstance(model, Transducer):
            raise ValueError(f"model is a {type(model).__name__}, expected a Transducer.")
        if not isinstance(language_model, nnx.Module | None):
            raise ValueError(
                f"language_model is a {type(language_model).__name__}, expected an nnx.Module "
                "with initial_state(batch) and step(tokens, state)."
            )
        check_range("lm_weight", lm_weight, 0)
        if model.check_modules:
            check_searchable(model, overrides(model, Transducer, "predict"))
        return cls(model.predictor, model.joint, language_model, lm_weight, model.blank)

    def for_inference(self) -> Self:
        modules = copy_of((self.predictor, self.joint, self.language_model), buffers=False)
        for module in modules:
            if isinstance(module, nnx.Module):
                module.eval()
        return replace(self, predictor=modules[0], joint=modules[1], language_model=modules[2])

    def frames(self, encoded: Float[Array, "batch time width"]) -> Array:
        """The encoder's output as `scores` takes it."""
        return encoded if has_own_call(self.joint) else self.joint.project_encoded(encoded)

    def start(self, batch: int) -> Prediction:
        # An odd size, so that no other axis is likely to pass for the batch.
        jax.eval_shape(lambda: self._first_states(_ODD_BATCH))
        return self.predict(jnp.full(batch, self.blank, jnp.int32), self._first_states(batch))

    def _first_states(self, batch: int) -> tuple:
        steppers = self.predictor, self.language_model
        states = tuple(None if each is None else each.initial_state(batch) for each in steppers)
        for name, state in zip(("predictor", "language model"), states, strict=True):
            if odd := [leaf.shape for leaf in jax.tree.leaves(state) if leaf.shape[:1] != (batch,)]:
                raise ValueError(
                    f"The {name}'s initial_state({batch}) has an array of shape {odd[0]}, expected "
                    "the batch first. An LSTMState has it second, so swap its axes."
                )
        return states

    def predict(self, tokens: Int[Array, " rows"], states: Any) -> Prediction:
        predicted, state = self.predictor.step(tokens, states[0])
        if not has_own_call(self.joint):
            predicted = self.joint.project_predicted(predicted)
        if self.language_model is None:
            return Prediction(predicted, None, (state, None))
        scores, lm_state = self.language_model.step(tokens, states[1])
        if scores.shape != (expected := (len(tokens), self.joint.tokens)):
            raise ValueError(f"The language model gave shape {scores.shape}, expected {expected}.")
        # A weight of zero turns off even a score of -inf.
        lm_scores = jnp.where(self.lm_weight > 0, self.lm_weight * scores, 0)
        return Prediction(predicted, lm_scores, (state, lm_state))

    def scores(
        self, frames: Float[Array, "*#rows features"], prediction: Prediction
    ) -> tuple[Float[Array, "*rows"], Float[Array, "*rows tokens"]]:
        """What the blank adds to a score, and what each label does. Any NaN shows in the first."""
        if has_own_call(self.joint):
            logits = logits_of_pairs(self.joint, frames, prediction.predicted)
        else:
            logits = self.joint.weights(frames, prediction.predicted)
        scores = jax.nn.log_softmax(logits.astype(sum_dtype(logits.dtype)))
        blank = jnp.maximum(scores[..., self.blank], MIN_BLANK_SCORE)
        is_blank = jax.lax.broadcasted_iota(jnp.int32, scores.shape, scores.ndim - 1) == self.blank
        if prediction.lm_scores is not None:
            lm_scores = jnp.where(is_blank, 0, prediction.lm_scores).astype(scores.dtype)
            scores, blank = (
                scores + lm_scores,
                jnp.where(jnp.isnan(lm_scores).any(-1), jnp.nan, blank),
            )
        return blank, jnp.where(is_blank, -jnp.inf, scores)


def where_rows(condition: Array, chosen: Any, other: Any) -> Any:
    """`jnp.where` on pytrees, by their leading axes."""

    def where(chosen: Array, other: Array) -> Array:
        mask = condition.reshape(condition.shape + (1,) * (chosen.ndim - condition.ndim))
        return jnp.where(mask, chosen, other)

    return jax.tree.map(where, chosen, other)
