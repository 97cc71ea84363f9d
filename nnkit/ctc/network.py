"""A network as a CTC model, and the built-in model as a network."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray

from nnkit import layers
from nnkit.ctc.model import CTCModel
from nnkit.functional.sequences import Lengths
from nnkit.graph import Builder, Network


class NetworkModel(nnx.Module):
    """Calls a network, whose one output scores the tokens, as a `CTCModel` is called."""

    def __init__(self, network: Network, in_features: int, tokens: int):
        if mismatch := width_mismatch(network, in_features, tokens):
            advice = ""
            if "kaldi" in network.metadata:
                advice = " It is a Kaldi model: to train it on alignments, use 'task: hybrid'."
            raise ValueError(f"The network does not fit: {mismatch}.{advice}")
        outputs = network.tagged("output")
        inputs = network.inputs_of(outputs)
        self.network, self._input, self._output = network, inputs[0], outputs[0]

    def __call__(
        self,
        features: Float[Array | np.ndarray, "batch time features"],
        lengths: Lengths,
        *,
        key: PRNGKeyArray | None = None,
    ) -> tuple[Float[Array, "batch steps tokens"], Int[Array, " batch"]]:
        result = self.network({self._input: features}, lengths, key=key)
        return jax.nn.log_softmax(result.outputs[self._output]), result.lengths


def width_mismatch(network: Network, in_features: int, tokens: int) -> str | None:
    outputs = network.tagged("output")
    inputs = network.inputs_of(outputs)
    widths = [[network.width(name) for name in names] for names in (inputs, outputs)]
    if widths == [[in_features], [tokens]]:
        return None
    return (
        f"its inputs {inputs} and outputs {outputs} have widths {widths[0]} and {widths[1]}. A "
        f"recogniser needs one input of {in_features} features, and one output for {tokens} "
        "tokens, the blank included"
    )


def network_of(model: CTCModel) -> Network:
    g, stack = Builder(), model.config.stack_frames
    x = model.wire(g)
    assert model.output.bias is not None
    matrix = jnp.hstack([model.output.kernel[...].T, model.output.bias[...][:, None]])
    x = g.layer(layers.Affine.from_matrix(matrix), x, name="logits")
    g.layer(layers.LogSoftmax, x, name="output", tags="output")
    network = g.build(subsampling=stack)
    if model.lstm.deterministic:
        network.eval()
    return network
