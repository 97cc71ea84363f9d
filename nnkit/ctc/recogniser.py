"""A trained model with all that it needs to turn audio into words."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from nnkit.ctc.model import CTCModel
from nnkit.ctc.search import beam_search, greedy_search
from nnkit.data import Batcher, FeatureConfig, Vocabulary
from nnkit.data.features import Features

BATCH_SIZE = 32
# Padding is cheap, since the LSTM stops at a batch's longest sequence, and compiling is not.
SHORTEST_BUCKET = 512


@dataclass(frozen=True)
class Recogniser:
    """What a model file holds."""

    features: FeatureConfig
    vocabulary: Vocabulary
    model: CTCModel

    def transcribe(
        self, features: Sequence[Features], beam: int | None = None
    ) -> list[tuple[str, ...]]:
        """Each utterance's words, in the order given: greedily, or by prefix search with `beam`."""
        for index, frames in enumerate(features):
            if np.shape(frames)[1:] != (self.features.dimension,):
                raise ValueError(
                    f"features[{index}] has shape {np.shape(frames)}, expected "
                    f"(frames, {self.features.dimension}): one matrix per utterance."
                )
        model = nnx.clone(self.model)
        model.eval()
        transcripts: list[tuple[str, ...]] = [()] * len(features)
        batches = Batcher(features, batch_size=BATCH_SIZE, shortest_bucket=SHORTEST_BUCKET)
        for batch in batches.epoch():
            log_probs, steps = map(np.asarray, _run(model, batch.features, batch.lengths))
            for row in np.flatnonzero(batch.indices >= 0):
                scores = log_probs[row, : steps[row]]
                if np.isnan(scores).any():
                    raise ValueError(
                        f"The model's output for utterance {batch.indices[row]} is NaN."
                    )
                ids = greedy_search(scores) if beam is None else beam_search(scores, beam)[0][0]
                transcripts[batch.indices[row]] = self.vocabulary.decode(ids)
        return transcripts


@nnx.jit
def _run(
    model: CTCModel, features: Float[np.ndarray, "batch time features"], lengths: np.ndarray
) -> tuple[Array, Array]:
    return model(features, lengths)
