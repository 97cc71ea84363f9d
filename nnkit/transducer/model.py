"""An encoder, a predictor and a joint, as one module."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int, PRNGKeyArray

from nnkit._core.checks import check_range
from nnkit._core.modules import copy_of
from nnkit.functional.sequences import Lengths, lengths_or_full
from nnkit.functional.transcripts import checked_blank
from nnkit.transducer import losses
from nnkit.transducer.encoders import run_encoder
from nnkit.transducer.joint import Joint, checked_logits, has_own_call
from nnkit.transducer.lattice import Alignment, Edges, Labels, Targets
from nnkit.transducer.logits import FullLogits, FusedLogits, LatticeLogits
from nnkit.transducer.losses import PrunedLoss
from nnkit.transducer.module_checks import check_causal
from nnkit.transducer.predictors import Predictor, split_key
from nnkit.transducer.risk import Candidates, RiskLoss, expected_risk

Features = Float[ArrayLike, "batch time features"]


class _JointInputs(NamedTuple):
    encoded: Array
    predicted: Array
    labels: Labels
    steps: Array
    label_lengths: Lengths | None


class SimpleJoint(nnx.Module):
    """The output layers that guide the pruned loss. Decoding does not use them."""

    def __init__(self, joint: Joint, *, rngs: nnx.Rngs):
        options = {"dtype": joint.dtype, "param_dtype": joint.kernel.dtype, "rngs": rngs}
        self.acoustic = nnx.Linear(joint.encoder_features, joint.tokens, **options)
        self.language = nnx.Linear(joint.predictor_features, joint.tokens, **options)


class Transducer(nnx.Module):
    """An RNN-T. Its methods take a padded batch, and give a result for each utterance.

    Args:
        encoder: A `Network` with one input and output, or any module. One that mixes frames takes
            `lengths`, or a boolean `[batch, time]` `mask` that is true on valid frames. It returns
            frames, or `(frames, lengths)` if it subsamples.
        predictor: `LSTMPredictor`, `StatelessPredictor`, or a module with the same methods.
        joint: A `Joint`, or a subclass of it.
        blank: The blank's index. It is also the predictor's first input.
        simple_joint: Needed by `pruned_loss`.
        check_modules: Try each module of your own once on made-up inputs, and raise a `ValueError`
            if padding reaches the encoder's output, or the loss and the searches would disagree.
    """

    def __init__(
        self,
        encoder: nnx.Module,
        predictor: Predictor,
        joint: Joint,
        *,
        blank: int = 0,
        simple_joint: SimpleJoint | None = None,
        check_modules: bool = True,
    ):
        self.encoder, self.predictor, self.joint = encoder, predictor, joint
        self.simple_joint = nnx.data(simple_joint)
        self.check_modules = check_modules
        embedding = getattr(predictor, "embedding", None)
        if (known := getattr(embedding, "num_embeddings", joint.tokens)) < joint.tokens:
            raise ValueError(
                f"The predictor has {known} tokens, and the joint {joint.tokens}. "
                "Both count the blank."
            )
        self.blank = checked_blank(blank, joint.tokens)

    def encode(
        self, features: Features, lengths: Lengths | None = None, *, key: PRNGKeyArray | None = None
    ) -> tuple[Float[Array, "batch steps output"], Int[Array, " batch"]]:
        """The encoder's frames and their lengths, as a search takes them."""
        features = jnp.asarray(features)
        if features.ndim < 2:
            raise ValueError(f"features has shape {features.shape}, expected (batch, time, width).")
        lengths = lengths_or_full(lengths, len(features), features.shape[1])
        return run_encoder(self.encoder, features, lengths, key, self.check_modules)

    def predict(
        self,
        labels: Labels,
        label_lengths: Lengths | None = None,
        *,
        key: PRNGKeyArray | None = None,
    ) -> Float[Array, "batch labels+1 output"]:
        """The predictor's output before each label, and after the last."""
        if np.ndim(labels) != 2:
            raise ValueError(f"labels has shape {np.shape(labels)}, expected (batch, labels).")
        batch, count = np.shape(labels)
        shape = batch, 0, count + 1, self.joint.tokens
        targets = Targets.of(shape, labels, None, label_lengths, self.blank)
        if self.check_modules:
            check_causal(self.predictor, self.joint.tokens, self.blank)
        # The last column is always the blank.
        tokens = jnp.roll(targets.labels, 1, axis=1)
        return self.predictor(tokens, targets.label_lengths + 1, key=key)

    def loss(
        self,
        features: Features,
        lengths: Lengths | None,
        labels: Labels,
        label_lengths: Lengths | None,
        *,
        fast_emit: float = 0.0,
        key: PRNGKeyArray | None = None,
    ) -> Float[Array, " batch"]:
        """The exact loss, by `fused_rnnt_loss` unless the joint has its own `__call__`."""
        inputs = self._inputs(features, lengths, labels, label_lengths, key)
        return losses.exact_loss(self._logits(inputs), fast_emit)

    def pruned_loss(
        self,
        features: Features,
        lengths: Lengths | None,
        labels: Labels,
        label_lengths: Lengths | None,
        *,
        width: int = 5,
        smoothing: float = 0.25,
        fast_emit: float = 0.0,
        key: PRNGKeyArray | None = None,
    ) -> PrunedLoss:
        """See `pruned_rnnt_loss`."""
        if self.simple_joint is None:
            raise ValueError("The pruned loss needs simple_joint=SimpleJoint(joint, rngs=rngs).")
        inputs = self._inputs(features, lengths, labels, label_lengths, key)
        simple = (
            self.simple_joint.acoustic(inputs.encoded),
            self.simple_joint.language(inputs.predicted),
        )
        return losses.pruned_loss(self._logits(inputs), simple, width, smoothing, fast_emit)

    def risk_loss(
        self,
        features: Features,
        lengths: Lengths | None,
        labels: Labels,
        label_lengths: Lengths | None,
        candidates: Candidates,
        *,
        rnnt_weight: float = 0.01,
        posterior_scale: float = 1.0,
        length_normalise: bool = False,
        fast_emit: float = 0.0,
        key: PRNGKeyArray | None = None,
    ) -> RiskLoss:
        """The expected risk over an n-best list, interpolated with the RNN-T loss.

        Each candidate's posterior is from its exact likelihood, not from its score in the search.

        Args:
            candidates: From `score_candidates`.
            rnnt_weight: That of the transcript's own loss, which keeps training stable.
            posterior_scale: Multiplies the log-likelihoods. Below 1 it flattens the posteriors.
            length_normalise: Divide each log-likelihood by its number of labels plus one.
        """
        check_range("rnnt_weight", rnnt_weight, 0)
        check_range("posterior_scale", posterior_scale, 0)
        inputs = self._inputs(features, lengths, labels, label_lengths, key)
        batch, count, longest = candidates.labels.shape
        if batch != len(inputs.encoded):
            raise ValueError(f"There are {batch} lists for {len(inputs.encoded)} utterances.")
        rnnt = losses.exact_loss(self._logits(inputs), fast_emit)

        tokens = candidates.labels.reshape(batch * count, longest)
        token_counts = jnp.where(candidates.valid, candidates.lengths, 0)
        predicted = self.predict(tokens, token_counts.ravel(), key=split_key(key)[1])
        steps = jnp.where(candidates.valid, inputs.steps[:, None], 0).ravel()
        listed = _JointInputs(inputs.encoded, predicted, tokens, steps, token_counts.ravel())
        scores = -losses.exact_loss(self._logits(listed, count)).reshape(batch, count)
        scores *= posterior_scale / (token_counts + 1 if length_normalise else 1)
        risk = expected_risk(scores, candidates.risks, candidates.valid)
        return RiskLoss(risk + rnnt_weight * rnnt, risk, rnnt)

    def align(
        self,
        features: Features,
        lengths: Lengths | None,
        labels: Labels,
        label_lengths: Lengths | None,
    ) -> Alignment:
        """Forced alignment, in the encoder's output frames. It runs in inference mode."""
        return losses.alignment(self._inference_logits(features, lengths, labels, label_lengths))

    def occupancy(
        self,
        features: Features,
        lengths: Lengths | None,
        labels: Labels,
        label_lengths: Lengths | None,
    ) -> Edges:
        """See `rnnt_occupancy`. It runs in inference mode."""
        return losses.posteriors(self._inference_logits(features, lengths, labels, label_lengths))

    def _inference_logits(self, *batch: Any) -> LatticeLogits:
        model = copy_of(self, buffers=False)
        model.eval()
        return model._logits(model._inputs(*batch, key=None))

    def _inputs(
        self,
        features: Features,
        lengths: Lengths | None,
        labels: Labels,
        label_lengths: Lengths | None,
        key: PRNGKeyArray | None,
    ) -> _JointInputs:
        first, second = split_key(key)
        predicted = self.predict(labels, label_lengths, key=second)
        encoded, steps = self.encode(features, lengths, key=first)
        return _JointInputs(encoded, predicted, labels, steps, label_lengths)

    def _logits(self, inputs: _JointInputs, repeats: int = 1) -> LatticeLogits:
        """Each utterance's frames serve `repeats` transcripts in a row."""
        joint, encoded, predicted = self.joint, inputs.encoded, inputs.predicted
        transcripts = inputs.labels, inputs.steps, inputs.label_lengths, self.blank
        if has_own_call(joint):
            logits = checked_logits(joint, _repeated(encoded, repeats), predicted)
            return FullLogits.of(logits, *transcripts)
        encoded = _repeated(joint.project_encoded(encoded), repeats)
        predicted = joint.project_predicted(predicted)
        return FusedLogits.of(joint.weights, encoded, predicted, *transcripts)


def _repeated(rows: Array, count: int) -> Array:
    return rows if count == 1 else jnp.repeat(rows, count, axis=0)
