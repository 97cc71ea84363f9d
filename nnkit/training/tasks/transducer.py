"""Training a recogniser with the RNN-T loss, exact or pruned, or for minimum risk."""

from functools import partial
from typing import Any, Literal, Self

import numpy as np
import pydantic
from flax import nnx
from jaxtyping import Array, PRNGKeyArray

from nnkit._core.modules import copy_of
from nnkit._core.settings import Settings
from nnkit._core.sizes import MAX_BEAM
from nnkit.data import Batch
from nnkit.functional import LSTMSpec
from nnkit.graph import Network
from nnkit.recognition import Recogniser
from nnkit.recognition.architecture import (
    MAX_SYMBOLS_LIMIT,
    Architecture,
    JointConfig,
    PredictorConfig,
)
from nnkit.recognition.encoder import encoder_network, encoder_width, new_lstm
from nnkit.recognition.transducer import recognise
from nnkit.training.step import Trainer
from nnkit.training.tasks.recogniser.config import RecogniserConfig
from nnkit.training.tasks.recogniser.corpus import Corpus
from nnkit.training.tasks.recogniser.task import BatchScores, Infer, RecogniserTask
from nnkit.transducer import Candidates, SimpleJoint, Transducer, score_candidates
from nnkit.transducer.search import MAX_SYMBOLS


class LossConfig(Settings):
    """The transducer's loss.

    Attributes:
        prune: The width of the pruned loss's band; by default the loss is exact.
        simple_weight: That of the simple joint's loss, beside the pruned one.
        smoothing: The share of the simple joint's scores that comes from the predictor alone.
        fast_emit: FastEmit's weight, which favours emitting early; 0 turns it off.
    """

    prune: int | None = pydantic.Field(default=None, ge=2, le=1024)
    simple_weight: float = pydantic.Field(default=0.5, gt=0)
    smoothing: float = pydantic.Field(default=0.25, ge=0, lt=1)
    fast_emit: float = pydantic.Field(default=0.0, ge=0, le=10)


class RiskConfig(Settings):
    """The settings of minimum-risk training. See `Transducer.risk_loss`.

    Attributes:
        beam: The length of the n-best lists. Setting it turns minimum-risk training on.
        rnnt_weight: That of the reference's RNN-T loss, beside the expected risk.
        posterior_scale: Multiplies the hypotheses' log-likelihoods before they are normalised.
        length_normalise: Whether each is first divided by its number of labels plus one.
    """

    beam: int | None = pydantic.Field(default=None, ge=2, le=MAX_BEAM)
    rnnt_weight: float = pydantic.Field(default=0.01, ge=0)
    posterior_scale: float = pydantic.Field(default=1.0, gt=0)
    length_normalise: bool = False

    @pydantic.model_validator(mode="after")
    def _check_on(self) -> Self:
        if self.beam is None and self.model_dump(exclude_defaults=True):
            raise ValueError("beam is missing; it is what turns minimum-risk training on.")
        return self


class TransducerConfig(RecogniserConfig):
    """The settings of transducer (RNN-T) training. Its `model` is the encoder.

    Attributes:
        task: Always `transducer`.
        predictor: The prediction network.
        joint: The joint network.
        loss: Pruning and FastEmit.
        mbr: Minimum-risk training, which is off unless it has a `beam`.
        max_symbols: The most labels that a search emits in a frame. It is stored in the model.
    """

    task: Literal["transducer"] = "transducer"
    predictor: PredictorConfig = PredictorConfig()
    joint: JointConfig = JointConfig()
    loss: LossConfig = LossConfig()
    mbr: RiskConfig = RiskConfig()
    max_symbols: int = pydantic.Field(default=MAX_SYMBOLS, ge=1, le=MAX_SYMBOLS_LIMIT)

    @pydantic.model_validator(mode="after")
    def _check_losses(self) -> Self:
        if self.mbr.beam and self.loss.prune:
            raise ValueError("mbr uses exact likelihoods; leave out loss.prune.")
        return self

    def _least_weights(self) -> int:
        predictor, width = self.predictor, self.predictor.features
        count = super()._least_weights()
        count += (self._encoder_spec().out_features + width) * self.joint.features
        count += (self.joint.rank or 0) * self.joint.features
        if predictor.kind == "lstm":
            spec = LSTMSpec(predictor.embedding_features or width, width, layers=predictor.layers)
            count += spec.parameter_count
        return count


class TransducerTask(RecogniserTask[TransducerConfig]):
    """For minimum risk, each step first searches with the weights that it is about to change."""

    config_type = TransducerConfig

    @property
    def validates_first(self) -> bool:
        return bool(self.config.mbr.beam)

    def build_model(self, rngs: nnx.Rngs) -> nnx.Module:
        config, pruned = self.config, self.config.loss.prune is not None
        if isinstance(self.start, Recogniser):
            model = copy_of(self.start.model)
            if pruned and model.simple_joint is None:
                model.simple_joint = SimpleJoint(model.joint, rngs=rngs)
            return model
        width = partial(encoder_width, in_features=config.features.dimension)
        encoder = self._new_encoder(rngs) if self.start is None else self.precomputed(width)
        rest = Architecture(predictor=config.predictor, joint=config.joint, simple_joint=pruned)
        return rest.build(encoder, width(encoder), self.corpus.vocabulary.size, rngs)

    def inputs(self, trainer: Trainer, batch: Batch, progress: float) -> Any:
        candidates = None
        if self.config.mbr.beam:
            candidates = _candidates(trainer.infer(self._search, batch), batch, self.corpus)
        return self.team.split((batch, candidates))

    def loss(self, model: Transducer, inputs: Any, key: PRNGKeyArray) -> tuple[Array, None]:
        (batch, candidates), settings = inputs, self.config.loss
        if candidates is not None:
            return self._risk(model, batch, candidates, key).total.sum(), None
        if settings.prune is None:
            return model.loss(*batch[:4], fast_emit=settings.fast_emit, key=key).sum(), None
        options = settings.model_dump(include={"smoothing", "fast_emit"})
        losses = model.pruned_loss(*batch[:4], width=settings.prune, key=key, **options)
        return (losses.pruned + settings.simple_weight * losses.simple).sum(), None

    def score(self, infer: Infer, batch: Batch, corpus: Corpus) -> BatchScores:
        if not self.config.mbr.beam:
            losses, hypotheses = infer(self._loss_and_search, batch)
            return BatchScores(losses, _best_tokens(hypotheses))
        hypotheses = infer(self._search, batch)
        _, risks, losses = infer(self._risk, batch, _candidates(hypotheses, batch, corpus))
        return BatchScores(losses, _best_tokens(hypotheses), risks)

    def export(self, model: Transducer, progress: float) -> Recogniser:
        model.eval()
        config, vocabulary = self.config, self.corpus.vocabulary
        return Recogniser(config.features, vocabulary, model, config.max_symbols)

    def _new_encoder(self, rngs: nnx.Rngs) -> Network:
        lstm = new_lstm(self.config.model, self.config.features.dimension, rngs)
        self.normalise(encoder := encoder_network(lstm, self.config.model.stack_frames))
        return encoder

    def _search(self, model: Transducer, batch: Batch) -> Any:
        config = self.config
        options = config.mbr.beam, config.max_symbols, config.mbr.length_normalise
        return recognise(model, batch.features, batch.lengths, *options)

    def _loss_and_search(self, model: Transducer, batch: Batch) -> tuple:
        return model.loss(*batch[:4]), self._search(model, batch)

    def _risk(self, model: Any, batch: Batch, candidates: Candidates, key: Any = None) -> Any:
        options = self.config.mbr.model_dump(exclude={"beam"})
        options |= {"fast_emit": self.config.loss.fast_emit, "key": key}
        return model.risk_loss(*batch[:4], candidates, **options)


def _candidates(hypotheses: Any, batch: Batch, corpus: Corpus) -> Candidates:
    references = corpus.references(batch.indices)
    return score_candidates(_without_nan(hypotheses), references, corpus.vocabulary.decode)


def _without_nan(hypotheses: Any) -> Any:
    """The loss is then NaN too, and it is the loop that reports that."""
    scores = np.asarray(hypotheses.scores)
    return hypotheses._replace(scores=np.where(np.isnan(scores), -np.inf, scores))


def _best_tokens(hypotheses: Any) -> list[tuple[int, ...]]:
    return [entries[0].tokens if entries else () for entries in _without_nan(hypotheses).lists()]
