"""torchaudio's loss, and its `RNNTBeamSearch` on an nnkit transducer's weights."""

from typing import Any

import numpy as np
import torch
from flax import nnx
from torch.nn import functional
from torchaudio.functional import rnnt_loss
from torchaudio.models import RNNTBeamSearch

from benchmarks.cases import Call
from benchmarks.torch_tools import device, synchronised, tensor
from nnkit.transducer import LSTMPredictor, Transducer
from nnkit.transducer.search import MAX_SYMBOLS


def loss_call(arrays: list, targets: list) -> Call:
    """The loss and gradients of logits, or of a joint's kernel, bias and two inputs."""
    leaves, labels = [tensor(each).requires_grad_() for each in arrays], [*map(tensor, targets)]

    def call() -> float:
        logits = leaves[0]
        if len(leaves) > 1:
            kernel, bias, encoded, predicted = leaves
            hidden = torch.tanh(encoded[:, :, None] + predicted[:, None])
            logits = functional.linear(hidden, kernel.T, bias)
        loss = rnnt_loss(logits, *labels, blank=0, reduction="sum")
        torch.autograd.grad(loss, leaves)
        return loss.item()

    return synchronised(call)


class TorchSearch:
    """Has the methods that the search calls on a model. They are leaner than torchaudio's own.

    Its blank has to be the last token, so the ids are rolled by one.
    """

    def __init__(self, model: Transducer, beam: int):
        joint, predictor = model.joint, model.predictor
        self._beam, self._activation = beam, getattr(torch, joint.activation)
        self._encoder = _linear(joint.encoder_projection)
        self._predictor = _linear(joint.predictor_projection)
        self._output = (
            tensor(joint.kernel).T.roll(-1, 0).contiguous(),
            tensor(joint.bias).roll(-1),
        )
        self._embedding = tensor(predictor.embedding.embedding).roll(-1, 0)
        self._cell = self._mixture = None
        if isinstance(predictor, LSTMPredictor):
            weights = predictor.lstm.to_torch()
            self._cell = torch.nn.LSTMCell(*self._embedding.shape[1:], predictor.out_features)
            self._cell.load_state_dict({n[:-3]: tensor(w) for n, w in weights.items()})
            self._cell.to(device())
        else:
            self._mixture = tensor(predictor.weights)
        self._search = RNNTBeamSearch(
            self,
            blank=joint.tokens - 1,
            hypo_sort_key=lambda hypothesis: hypothesis[3],
            step_max_tokens=MAX_SYMBOLS,
        )

    def __call__(self, encoded: np.ndarray) -> list[int]:
        with torch.inference_mode():
            frames, length = tensor(encoded), torch.tensor(len(encoded))
            best, *_ = self._search(frames, length, self._beam)
        return [token + 1 for token in best[0][1:]]

    def transcribe(self, frames: torch.Tensor, lengths: torch.Tensor) -> tuple:
        return functional.linear(frames, *self._encoder), lengths

    def predict(self, tokens: torch.Tensor, lengths: torch.Tensor, state: Any) -> tuple:
        embedded = self._embedding[tokens[:, 0]]
        if self._cell is not None:
            kept = list(self._cell(embedded, state and tuple(state[0])))
            output = kept[0]
        else:
            earlier = state[0][0] if state else torch.zeros_like(self._mixture[None])
            kept = [torch.cat([earlier[:, 1:], embedded[:, None]], dim=1)]
            output = torch.relu((kept[0] * self._mixture).sum(dim=1))
        return functional.linear(output, *self._predictor)[:, None], lengths, [kept]

    def join(self, frame: torch.Tensor, one: Any, predicted: torch.Tensor, ones: Any) -> tuple:
        hidden = self._activation(frame[:, :, None] + predicted[:, None])
        return functional.linear(hidden, *self._output), one, ones


def _linear(layer: nnx.Linear) -> tuple[torch.Tensor, torch.Tensor]:
    return tensor(layer.kernel).T.contiguous(), tensor(layer.bias)
