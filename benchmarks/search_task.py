"""A transducer that recognises something, without having to be trained."""

from typing import NamedTuple

import numpy as np
from flax import nnx

from benchmarks.cases import noise
from nnkit import transducer


class Task(NamedTuple):
    model: transducer.Transducer
    encoded: np.ndarray
    lengths: np.ndarray
    references: list[list[int]]


def search_task(seed: int, tokens: int, width: int, batch: int, frames: int) -> Task:
    """One frame in five is a token's code, in noise. The weights are set to recognise that.

    So its scores are peaked like a trained model's, which random weights' are not.
    """
    code, said = min(width // 2, 128), max(frames // 5, 1)
    rng, rngs, same = np.random.default_rng(seed), nnx.Rngs(seed), np.eye(code, dtype=np.float32)
    codes = np.sign(noise(seed, tokens, code)) * (np.arange(tokens) > 0)[:, None]
    predictor = transducer.LSTMPredictor(tokens, width, embedding_features=2 * code, rngs=rngs)
    widths = {"encoder_features": code, "predictor_features": width}
    joint = transducer.Joint(width, tokens, **widths, activation="relu", rngs=rngs)

    # The LSTM's first units hold a tenth of the last token's code, which the joint subtracts.
    embedding, cell = predictor.embedding.embedding, predictor.lstm.cells[0]
    embedding[:, :code] = codes
    for gate, bias in enumerate([10, -10, 0, 10]):
        units = slice(gate * width, gate * width + code)
        cell.input_kernel[units], cell.recurrent_kernel[units], cell.bias[units] = 0, 0, bias
    cell.input_kernel[2 * width : 2 * width + code, :code] = 0.1 * same
    both_signs = np.hstack([same, -same])
    joint.encoder_projection.kernel[:, : 2 * code] = both_signs
    joint.predictor_projection.kernel[:, : 2 * code] = -8 * np.eye(width, code) @ both_signs
    joint.kernel[: 2 * code] = both_signs.T @ codes.T / 2
    joint.bias[1:] = -code / 4

    labels, spoken = rng.integers(1, tokens, (batch, said)), np.zeros((batch, 5 * said), int)
    np.put_along_axis(spoken, 5 * np.arange(said) + rng.integers(5, size=labels.shape), labels, 1)
    counts = rng.integers((said + 1) // 2, said + 1, len(labels), np.int32)
    references = [ids[:count].tolist() for ids, count in zip(labels, counts, strict=True)]
    encoded = codes[spoken] + code / 107 * noise(seed, *spoken.shape, code)
    model = transducer.Transducer(nnx.Module(), predictor, joint)
    return Task(model, encoded, 5 * counts, references)
