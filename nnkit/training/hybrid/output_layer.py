"""Finding and replacing a network's last affine layer and its softmax."""

from dataclasses import replace

from flax import nnx

from nnkit import layers
from nnkit._core.budget import check_values
from nnkit._core.errors import InputError
from nnkit.graph import Network, ops
from nnkit.graph.topology import Node
from nnkit.layers.arguments import arguments_of, construct
from nnkit.training.hybrid.ports import Ports


def final_softmax(network: Network) -> Node | None:
    """The `Softmax` or `LogSoftmax` that the output gives, if it gives one."""
    node = _computing(network, Ports.of(network).output)
    layer = network.components.get(node.component or "")
    if isinstance(layer, layers.nnet1.BlockSoftmax):
        raise InputError(f"Node {node.name!r} is a BlockSoftmax, expected one set of pdfs.")
    return node if isinstance(layer, layers.Softmax | layers.LogSoftmax) else None


def output_layer(network: Network) -> str:
    """The name of the affine component that gives the logits."""
    softmax = final_softmax(network)
    node = _computing(network, softmax.inputs[0] if softmax else Ports.of(network).output)
    if not (node.component and isinstance(network.layer(node.name), layers.Affine)):
        raise InputError(
            f"The output layer must be affine, but {node.name!r} is a {network.kind(node.name)}."
        )
    return node.component


def output_bias(network: Network) -> nnx.Param | None:
    """The bias of the logits, if they have one."""
    try:
        return network.components[output_layer(network)].bias
    except InputError:
        return None


def with_new_output(network: Network, pdfs: int) -> Network:
    """The layer starts at zero, as in Kaldi's recipes, and keeps its training settings."""
    draft, name, metadata = network.draft(), output_layer(network), network.metadata
    old = network.components[name]
    check_values(old.in_features * pdfs)
    zeros = {"param_stddev": 0.0} | ({"bias_stddev": 0.0} if old.has_bias else {})
    update = replace(old.update, learning_rate_factor=old.update.learning_rate_factor or 1.0)
    arguments = arguments_of(old) | zeros | {"out_features": pdfs, "update": update}
    draft.components[name] = construct(type(old), arguments, nnx.Rngs(0))
    if (softmax := final_softmax(network)) and softmax.component:
        draft.components[softmax.component] = type(network.layer(softmax.name))(pdfs)
    kaldi = metadata.get("kaldi", {})
    if pdfs != old.out_features:
        kaldi.pop("transition_model", None)
    # They were the old layer's. An empty list says that the decoder expects none.
    if kaldi.get("priors"):
        del kaldi["priors"]
    return network.finished(draft, metadata=metadata)


def _computing(network: Network, name: str) -> Node:
    """Looks through the nodes that only rename or delay another."""
    node = network.node(name)
    while isinstance(node.op, ops.Identity | ops.Offset):
        node = network.node(node.inputs[0])
    return node
