"""Finding a network's last affine layer and its softmax."""

from nnkit import layers
from nnkit._core.errors import InputError
from nnkit.graph import Network, Node
from nnkit.graph.topology import look_through


def final_softmax(network: Network, output: str | None = None) -> Node | None:
    """The `Softmax` or `LogSoftmax` that an output ends in, if any; by default the main one."""
    node, _ = look_through(network.topology.nodes, output or network.signature().output)
    layer = network.components.get(node.component or "")
    if isinstance(layer, layers.nnet1.BlockSoftmax):
        raise InputError(f"Node {node.name!r} is a BlockSoftmax, expected one set of pdfs.")
    return node if isinstance(layer, layers.Softmax | layers.LogSoftmax) else None


def output_layer(network: Network, output: str | None = None) -> str:
    """The name of the affine component that gives the logits."""
    softmax = final_softmax(network, output := output or network.signature().output)
    node, _ = look_through(network.topology.nodes, softmax.inputs[0] if softmax else output)
    if not (node.component and isinstance(network.layer(node.name), layers.Affine)):
        raise InputError(
            f"The output layer must be affine, but {node.name!r} is a {network.kind(node.name)}."
        )
    return node.component
