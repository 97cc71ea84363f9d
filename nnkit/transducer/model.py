"""An encoder, a predictor and a joint, as one module."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int, PRNGKeyArray

from nnkit._core.checks import check_range
from nnkit._core.lengths import Lengths, lengths_or_full
from nnkit._core.modules import inference_copy
from nnkit._core.transcripts import checked_blank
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
    """The two output layers whose sum guides the pruned loss. Decoding does not use them.

    Args:
        joint: The real joint, whose input widths, tokens and types these layers share.
        rngs: Seeds the weights.
    """

    def __init__(self, joint: Joint, *, rngs: nnx.Rngs):
        options = {"dtype": joint.dtype, "param_dtype": joint.kernel.dtype, "rngs": rngs}
        self.acoustic = nnx.Linear(joint.encoder_features, joint.tokens, **options)
        self.language = nnx.Linear(joint.predictor_features, joint.tokens, **options)


class Transducer(nnx.Module):
    """An RNN-T: an encoder, a predictor and a joint network, with their losses.

    Its methods take a padded batch, and give a result for each utterance. To decode, pass it and
    the result of `encode` to `greedy_search` or `beam_search`.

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

    Raises:
        ValueError: The predictor has fewer tokens than the joint, or `blank` is not one of them.

    Example:
        >>> import numpy as np
        >>> from flax import nnx
        >>> from nnkit import transducer
        >>> rngs, tokens = nnx.Rngs(0), 5  # the blank, which is 0, and four labels
        >>> model = transducer.Transducer(
        ...     encoder=nnx.Linear(8, 8, rngs=rngs),
        ...     predictor=transducer.StatelessPredictor(tokens, 8, rngs=rngs),
        ...     joint=transducer.Joint(8, tokens, rngs=rngs),
        ... )
        >>> features, labels = np.ones((2, 6, 8), np.float32), np.array([[1, 3], [4, 0]])
        >>> model.loss(features, [6, 4], labels, [2, 1]).shape
        (2,)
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
        """Runs the encoder on a padded batch.

        Args:
            features: Input frames, `[batch, time, width]`. Padding may hold anything.
            lengths: The number of valid frames in each utterance, `[batch]`; `None` for all.
            key: Seeds dropout. By default each module draws from its own `rngs`.

        Returns:
            Its frames, `[batch, steps, width]` with zeros on padding, and their lengths, `[batch]`,
            as a search takes them.

        Raises:
            ValueError: The encoder lets padding reach its output, or returns lengths that do not
                fit.
        """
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
        """Runs the predictor on whole transcripts, with the blank as its first input.

        Args:
            labels: Each transcript's token ids, `[batch, labels]`, with no blanks.
            label_lengths: The number of valid labels in each utterance, `[batch]`; `None` for all.
            key: Seeds dropout. By default each module draws from its own `rngs`.

        Returns:
            Its output before each label and after the last, `[batch, labels + 1, width]`.

        Raises:
            ValueError: A label is the blank or out of range, or the predictor sees later labels.
        """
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
        """Computes the exact RNN-T loss.

        It uses `fused_rnnt_loss`, which stores no logits, unless the joint has its own `__call__`.

        Args:
            features: Input frames, `[batch, time, width]`. Padding may hold anything.
            lengths: The number of valid frames in each utterance, `[batch]`; `None` for all.
            labels: Each transcript's token ids, `[batch, labels]`, with no blanks.
            label_lengths: The number of valid labels in each utterance, `[batch]`; `None` for all.
            fast_emit: FastEmit's λ. It multiplies the gradient of emitting a label by 1 + λ, and
                leaves the value alone.
            key: Seeds dropout. By default each module draws from its own `rngs`.

        Returns:
            The negative log-likelihood of each transcript, `[batch]`.
        """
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
        """Computes the pruned RNN-T loss, as `pruned_rnnt_loss` does.

        Args:
            features: Input frames, `[batch, time, width]`. Padding may hold anything.
            lengths: The number of valid frames in each utterance, `[batch]`; `None` for all.
            labels: Each transcript's token ids, `[batch, labels]`, with no blanks.
            label_lengths: The number of valid labels in each utterance, `[batch]`; `None` for all.
            width: The band's label positions at each frame, at least 2.
            smoothing: The share of the simple joint's log-probabilities that is the predictor's
                alone.
            fast_emit: FastEmit's λ. It multiplies the gradient of emitting a label by 1 + λ, and
                leaves the value alone.
            key: Seeds dropout. By default each module draws from its own `rngs`.

        Returns:
            Each utterance's loss within the band, its simple joint's loss, and the band.

        Raises:
            ValueError: The model has no `simple_joint`.
        """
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
        """Computes the minimum Bayes risk loss: the expected risk over each n-best list.

        Each candidate's posterior is from its exact likelihood, not from its score in the search.

        Args:
            features: Input frames, `[batch, time, width]`. Padding may hold anything.
            lengths: The number of valid frames in each utterance, `[batch]`; `None` for all.
            labels: Each transcript's token ids, `[batch, labels]`, with no blanks.
            label_lengths: The number of valid labels in each utterance, `[batch]`; `None` for all.
            candidates: The lists and their risks, from `score_candidates`.
            rnnt_weight: The weight of the transcript's own RNN-T loss, which keeps training stable.
            posterior_scale: Multiplies the log-likelihoods. Below 1 it flattens the posteriors.
            length_normalise: Divide each log-likelihood by its number of labels plus one.
            fast_emit: FastEmit's λ, for the transcript's own loss.
            key: Seeds dropout. By default each module draws from its own `rngs`.

        Returns:
            The total to minimise and its two terms, each `[batch]`.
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
        """Finds when the likeliest path emits each label, with dropout off: a forced alignment.

        Args:
            features: Input frames, `[batch, time, width]`. Padding may hold anything.
            lengths: The number of valid frames in each utterance, `[batch]`; `None` for all.
            labels: Each transcript's token ids, `[batch, labels]`, with no blanks.
            label_lengths: The number of valid labels in each utterance, `[batch]`; `None` for all.

        Returns:
            Each label's frame, counted in the encoder's output, and the path's log-probability.
        """
        return losses.alignment(self._inference_logits(features, lengths, labels, label_lengths))

    def occupancy(
        self,
        features: Features,
        lengths: Lengths | None,
        labels: Labels,
        label_lengths: Lengths | None,
    ) -> Edges:
        """Computes the posterior probability of each edge of the lattice, with dropout off.

        Args:
            features: Input frames, `[batch, time, width]`. Padding may hold anything.
            lengths: The number of valid frames in each utterance, `[batch]`; `None` for all.
            labels: Each transcript's token ids, `[batch, labels]`, with no blanks.
            label_lengths: The number of valid labels in each utterance, `[batch]`; `None` for all.

        Returns:
            The posteriors of each node's blank and label, each `[batch, steps, labels + 1]`.
        """
        return losses.posteriors(self._inference_logits(features, lengths, labels, label_lengths))

    def _inference_logits(self, *batch: Any) -> LatticeLogits:
        model = inference_copy(self)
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
