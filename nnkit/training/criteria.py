"""What differs between the kinds of recogniser: the model, its loss and how it is scored."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray

from nnkit._core.modules import copy_of
from nnkit.ctc import CTCModel, Recogniser, ctc_loss, greedy_search
from nnkit.ctc.network import NetworkModel
from nnkit.data import Batch, Batcher
from nnkit.graph import Builder, Network
from nnkit.recognition.encoder import LSTMEncoder
from nnkit.training.config import Config, RecogniserConfig, TransducerConfig
from nnkit.training.corpus import Corpus
from nnkit.training.sampling import sample_of
from nnkit.training.start import Start, precomputed
from nnkit.transducer import Candidates, SimpleJoint, Transducer, score_candidates
from nnkit.transducer.architecture import Architecture, encoder_width
from nnkit.transducer.recogniser import TransducerRecogniser, recognise

Infer = Callable[..., Any]
"""`infer(function, *arrays)` is `function(model, *arrays)`, in inference mode, on the host."""


class Scored(NamedTuple):
    """A validation batch's results, by row."""

    losses: Float[np.ndarray, " batch"]
    hypotheses: list[Any]
    risks: Float[np.ndarray, " batch"] | None = None


class Criterion(ABC):
    def __init__(self, config: Any, corpus: Corpus):
        self.config, self.corpus = config, corpus
        self.sizes = config.features.dimension, corpus.vocabulary.size

    @abstractmethod
    def model(self, start: Start | None, batches: Batcher, rngs: nnx.Rngs) -> nnx.Module:
        """A new model, or a copy of `start`."""

    def prepare(self, infer: Infer, batch: Batch) -> Any:
        """What `loss` takes."""
        return batch

    @abstractmethod
    def loss(self, model: Any, batch: Any, key: PRNGKeyArray | None) -> Float[Array, " batch"]: ...

    @abstractmethod
    def score(self, infer: Infer, batch: Batch, corpus: Corpus) -> Scored: ...

    @abstractmethod
    def recogniser(self, model: Any) -> Recogniser | TransducerRecogniser: ...


class CTCCriterion(Criterion):
    config: Config

    def model(self, start: Start | None, batches: Batcher, rngs: nnx.Rngs) -> nnx.Module:
        if start is None:
            model = CTCModel(self.config.model, *self.sizes, rngs=rngs)
            model.fit_normalisation(sample_of(self.corpus.features))
            return model
        assert isinstance(start, Network)
        wrap = partial(NetworkModel, in_features=self.sizes[0], tokens=self.sizes[1])
        return wrap(precomputed(start, wrap, batches))

    def loss(self, model: Any, batch: Batch, key: PRNGKeyArray | None) -> Float[Array, " batch"]:
        return self._run(model, batch, key)[0]

    def score(self, infer: Infer, batch: Batch, corpus: Corpus) -> Scored:
        losses, log_probs, steps = infer(self._run, batch)
        # NaN shows in the loss, and it is the loop that reports that.
        rows = zip(np.nan_to_num(log_probs), steps, strict=True)
        return Scored(losses, [greedy_search(scores[:count]) for scores, count in rows])

    def recogniser(self, model: Any) -> Recogniser:
        return Recogniser(self.config.features, self.corpus.vocabulary, model)

    def _run(self, model: Any, batch: Batch, key: PRNGKeyArray | None = None) -> tuple:
        log_probs, steps = model(batch.features, batch.lengths, key=key)
        return ctc_loss(log_probs, steps, batch.labels, batch.label_lengths), log_probs, steps


class TransducerCriterion(Criterion):
    config: TransducerConfig

    def model(self, start: Start | None, batches: Batcher, rngs: nnx.Rngs) -> nnx.Module:
        config, pruned = self.config, self.config.loss.prune is not None
        if isinstance(start, TransducerRecogniser):
            model = copy_of(start.model)
            if pruned and model.simple_joint is None:
                model.simple_joint = SimpleJoint(model.joint, rngs=rngs)
            return model
        width = partial(encoder_width, in_features=self.sizes[0])
        encoder = self._new_encoder(rngs) if start is None else precomputed(start, width, batches)
        rest = Architecture(predictor=config.predictor, joint=config.joint, simple_joint=pruned)
        return rest.build(encoder, width(encoder), self.sizes[1], rngs)

    def loss(self, model: Any, batch: Batch, key: PRNGKeyArray | None) -> Float[Array, " batch"]:
        settings = self.config.loss
        if settings.prune is None:
            return model.loss(*batch[:4], fast_emit=settings.fast_emit, key=key)
        options = settings.model_dump(include={"smoothing", "fast_emit"})
        losses = model.pruned_loss(*batch[:4], width=settings.prune, key=key, **options)
        return losses.pruned + settings.simple_weight * losses.simple

    def score(self, infer: Infer, batch: Batch, corpus: Corpus) -> Scored:
        losses, hypotheses = infer(self._run, batch)
        return Scored(losses, _best_tokens(hypotheses))

    def recogniser(self, model: Any) -> TransducerRecogniser:
        config = self.config
        return TransducerRecogniser(
            config.features, self.corpus.vocabulary, model, config.max_symbols
        )

    def _new_encoder(self, rngs: nnx.Rngs) -> Network:
        encoder, g = LSTMEncoder(self.config.model, self.sizes[0], rngs=rngs), Builder()
        encoder.fit_normalisation(sample_of(self.corpus.features))
        encoder.wire(g, tags=("output",))
        return g.build(subsampling=self.config.model.stack_frames)

    def _search(self, model: Transducer, batch: Batch) -> Any:
        config = self.config
        options = config.mbr.beam, config.max_symbols, config.mbr.length_normalise
        return recognise(model, batch.features, batch.lengths, *options)

    def _run(self, model: Transducer, batch: Batch) -> tuple:
        return model.loss(*batch[:4]), self._search(model, batch)


class RiskCriterion(TransducerCriterion):
    """Each step first searches with the weights that it is about to change."""

    def prepare(self, infer: Infer, batch: Batch) -> tuple[Batch, Candidates]:
        return batch, self._candidates(infer(self._search, batch), batch, self.corpus)

    def loss(self, model: Any, batch: Any, key: PRNGKeyArray | None) -> Float[Array, " batch"]:
        return self._risk(model, batch[0], batch[1], key).total

    def score(self, infer: Infer, batch: Batch, corpus: Corpus) -> Scored:
        hypotheses = infer(self._search, batch)
        candidates = self._candidates(hypotheses, batch, corpus)
        _, risks, losses = infer(self._risk, batch, candidates)
        return Scored(losses, _best_tokens(hypotheses), risks)

    def _candidates(self, hypotheses: Any, batch: Batch, corpus: Corpus) -> Candidates:
        references = corpus.references(batch.indices)
        return score_candidates(_without_nan(hypotheses), references, corpus.vocabulary.decode)

    def _risk(self, model: Any, batch: Batch, candidates: Candidates, key: Any = None) -> Any:
        options = self.config.mbr.model_dump(exclude={"beam"})
        options |= {"fast_emit": self.config.loss.fast_emit, "key": key}
        return model.risk_loss(*batch[:4], candidates, **options)


def criterion_for(config: RecogniserConfig, corpus: Corpus) -> Criterion:
    if not isinstance(config, TransducerConfig):
        return CTCCriterion(config, corpus)
    return (RiskCriterion if config.mbr.beam else TransducerCriterion)(config, corpus)


def _without_nan(hypotheses: Any) -> Any:
    """The loss is then NaN too, and it is the loop that reports that."""
    scores = np.asarray(hypotheses.scores)
    return hypotheses._replace(scores=np.where(np.isnan(scores), -np.inf, scores))


def _best_tokens(hypotheses: Any) -> list[tuple[int, ...]]:
    return [entries[0].tokens if entries else () for entries in _without_nan(hypotheses).lists()]
