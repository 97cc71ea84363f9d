"""A network that scores CTC's tokens, and its search."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any

import jax
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray

from nnkit._core.errors import NaNOutputError
from nnkit._core.lengths import Lengths
from nnkit.ctc.search import GreedySearch, PrefixSearch
from nnkit.data import Batch
from nnkit.data.features import Features
from nnkit.graph import Network, RunningMoments
from nnkit.graph.build.encoder_calls import OutputError
from nnkit.graph.build.encoder_probe import verified_call
from nnkit.layers.structure import first_difference, overrides
from nnkit.recognition import encoder
from nnkit.recognition.encoder import ModelConfig
from nnkit.recognition.search import Search
from nnkit.transducer import Hypothesis


class CTCModel(nnx.Module):
    """A network from features to the log-probabilities of CTC's tokens.

    Args:
        config: The built-in encoder's architecture, which gets a softmax layer; or a network of
            your own, with one input and one output, which is used as it is.
        in_features: The width of a frame of features.
        tokens: The number of tokens, the blank included.
        rngs: Draws the built-in model's weights. A network needs none.

    Attributes:
        network: The model. The built-in one has the components `lstm` and `logits`.

    Raises:
        ValueError: The network's input or output does not fit, or a config comes with no `rngs`.
    """

    def __init__(
        self,
        config: ModelConfig | Network,
        in_features: int,
        tokens: int,
        *,
        rngs: nnx.Rngs | None = None,
    ):
        if isinstance(config, ModelConfig):
            if rngs is None:
                raise ValueError("The built-in model needs rngs, such as nnx.Rngs(0).")
            lstm = encoder.new_lstm(config, in_features, rngs)
            output = nnx.Linear(lstm.out_features, tokens, rngs=rngs)
            config = encoder.encoder_network(lstm, config.stack_frames, output)
        encoder.encoder_width(config, in_features, tokens)
        self.network = config

    def fit_normalisation(self, features: Iterable[Features]) -> None:
        """Makes the built-in encoder give these features zero mean and unit variance.

        Args:
            features: A `[frames, features]` matrix for each utterance.
        """
        seen = RunningMoments.of(features)
        encoder.set_normalisation(self.network, seen.mean, seen.inverse_deviation)

    def __call__(
        self,
        features: Float[Array | np.ndarray, "batch time features"],
        lengths: Lengths,
        *,
        key: PRNGKeyArray | None = None,
    ) -> tuple[Float[Array, "batch steps tokens"], Int[Array, " batch"]]:
        """Scores the tokens at each step.

        Args:
            features: A padded batch.
            lengths: The valid frames of each utterance.
            key: For dropout's draws. By default they come from the network's own stream.

        Returns:
            Each step's log-probabilities, and each utterance's number of steps.
        """
        signature = self.network.signature()
        result = self.network({signature.input: features}, lengths, key=key)
        return jax.nn.log_softmax(result.outputs[signature.output]), result.lengths


def network_of(model: Any, in_features: int, tokens: int) -> Network:
    """The model's network, or a `ValueError` if that would leave out part of the model."""
    if not isinstance(model, CTCModel):
        difference = f"its model is a {type(model).__name__}"
    elif overrides(model.network, Network, "__call__"):
        difference = f"its network is a {type(model.network).__name__}"
    else:
        plain = CTCModel(model.network, in_features, tokens)
        if not (difference := first_difference(model, plain, ignored="network")):
            return model.network
    raise ValueError(
        f"Only a plain CTCModel can be saved or streamed, and this recogniser differs: "
        f"{difference}. Build it as a Network, with your own modules as nodes, or checkpoint it "
        "with Orbax."
    )


class CTCSearch(Search):
    """Runs any model that is called as a `CTCModel` is, and searches its scores on the host."""

    def encode(self, features: Any, lengths: Any) -> tuple[Array, Array]:
        return self._jitted(_log_probs, features, lengths)

    def network(self) -> Network:
        return network_of(self.model, self.features.dimension, self.vocabulary.size)

    def lists(self, batch: Batch) -> list[list[Hypothesis]]:
        if self._ignores_padding:
            log_probs, steps = jax.device_get(self.encode(batch.features, batch.lengths))
            # A user's model may give anything for a row with no frames, as those that fill a batch.
            steps = np.where(batch.lengths > 0, steps, 0)
            scores = [row[: max(count, 0)] for row, count in zip(log_probs, steps, strict=True)]
        else:
            scores = map(self._unpadded, batch.features, batch.lengths)
        return [self._ranked(self._fed(self._new(), each, row)) for row, each in enumerate(scores)]

    def advance(self, outputs: Float[Array, "1 steps tokens"], steps: Int[Array, "1"]) -> None:
        self._fed(self._running, np.asarray(jax.nn.log_softmax(outputs))[0, : np.asarray(steps)[0]])

    def hypotheses(self) -> list[Hypothesis]:
        return self._ranked(self._running)

    @cached_property
    def _running(self) -> GreedySearch | PrefixSearch:
        return self._new()

    @cached_property
    def _ignores_padding(self) -> bool:
        # A network has tried its own nodes.
        if type(self.model) is CTCModel and type(self.model.network) is Network:
            return True
        try:
            empty = np.empty((0, 0, self.features.dimension), np.float32)
            call = verified_call(_Positional(self.model), empty)
        except OutputError:
            return False
        return call is not None and call.multiple == 1

    def _unpadded(self, frames: Features, length: np.ndarray) -> np.ndarray:
        if not length:
            return np.empty((0, self.vocabulary.size), np.float32)
        log_probs, steps = jax.device_get(self.encode(frames[None, :length], length[None]))
        return log_probs[0, : max(steps[0], 0)]

    def _new(self) -> GreedySearch | PrefixSearch:
        return GreedySearch() if self.beam is None else PrefixSearch(self.beam)

    def _fed(self, search: Any, log_probs: np.ndarray, row: int = 0) -> Any:
        if log_probs.shape[1] != self.vocabulary.size:
            raise ValueError(
                f"The model scores {log_probs.shape[1]} tokens, and the vocabulary has "
                f"{self.vocabulary.size}, the blank included."
            )
        if np.isnan(log_probs).any():
            raise NaNOutputError(row)
        search.advance(log_probs)
        return search

    def _ranked(self, search: GreedySearch | PrefixSearch) -> list[Hypothesis]:
        """As a transducer's search ranks its list."""
        found = search.transcripts()
        merit = np.array([s / (len(t) + 1 if self.length_normalise else 1) for t, _, s in found])
        posteriors = np.exp(merit - np.logaddexp.reduce(merit))
        order = np.argsort(-merit, kind="stable").tolist()
        return [Hypothesis._make((*found[index], float(posteriors[index]))) for index in order]


def _log_probs(model: Any, features: Array, lengths: Array) -> tuple[Array, Array]:
    """A user's model may give logits."""
    scores, steps = model(features, lengths)
    return jax.nn.log_softmax(scores), steps


class _Positional(nnx.Module):
    """Gives a model its lengths as `CTCSearch.encode` does, whatever it calls them."""

    def __init__(self, model: nnx.Module):
        self.model: Any = model

    def __call__(self, features: Array, lengths: Array) -> tuple[Array, Array]:
        return self.model(features, lengths)
