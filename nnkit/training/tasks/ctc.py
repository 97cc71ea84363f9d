"""Training a recogniser with connectionist temporal classification."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Literal

import numpy as np
from flax import nnx
from jaxtyping import Array, PRNGKeyArray

from nnkit._core.sizes import ceil_div
from nnkit.ctc import ctc_loss, greedy_search
from nnkit.ctc.loss import steps_needed
from nnkit.data import Batch
from nnkit.recognition import CTCModel, Recogniser
from nnkit.training.tasks.recogniser.config import RecogniserConfig
from nnkit.training.tasks.recogniser.corpus import Corpus
from nnkit.training.tasks.recogniser.task import BatchScores, Infer, RecogniserTask


class Config(RecogniserConfig):
    """The settings of CTC training.

    Attributes:
        task: Always `ctc`, which is also what a config with no `task` means.
    """

    task: Literal["ctc"] = "ctc"

    def has_room(self, frames: int, labels: Sequence[int]) -> bool:
        return ceil_div(frames, self.model.stack_frames) >= steps_needed(labels)


class CTCTask(RecogniserTask[Config]):
    config_type = Config

    def build_model(self, rngs: nnx.Rngs) -> nnx.Module:
        features, tokens = self.config.features.dimension, self.corpus.vocabulary.size
        if self.start is None:
            model = CTCModel(self.config.model, features, tokens, rngs=rngs)
            self.normalise(model.network)
            return model
        wrap = partial(CTCModel, in_features=features, tokens=tokens)
        return wrap(self.precomputed(wrap))

    def loss(self, model: Any, inputs: Batch, key: PRNGKeyArray) -> tuple[Array, None]:
        return _forward(model, inputs, key)[0].sum(), None

    def score(self, infer: Infer, batch: Batch, corpus: Corpus) -> BatchScores:
        losses, log_probs, steps = infer(_forward, batch)
        # NaN shows in the loss, and it is the loop that reports that.
        rows = zip(np.nan_to_num(log_probs), steps, strict=True)
        return BatchScores(losses, [greedy_search(scores[:count]) for scores, count in rows])

    def export(self, model: Any, progress: float) -> Recogniser:
        model.eval()
        return Recogniser(self.config.features, self.corpus.vocabulary, model)


def _forward(model: Any, batch: Batch, key: PRNGKeyArray | None = None) -> tuple:
    log_probs, steps = model(batch.features, batch.lengths, key=key)
    return ctc_loss(log_probs, steps, batch.labels, batch.label_lengths), log_probs, steps
