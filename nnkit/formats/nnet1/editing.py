"""The changes that nnet-forward makes to a model before it runs it."""

from dataclasses import replace

from nnkit._core.errors import InputError, errors_at
from nnkit.graph import Draft, Network, ops
from nnkit.graph.topology import below, look_through
from nnkit.layers import LogSoftmax, Softmax
from nnkit.layers.nnet1 import BlockSoftmax

BIASES_ALONE = "biases_alone"
"""In a component's metadata, it marks one that trains its biases but not its matrices."""

_SOFTMAXES = Softmax, LogSoftmax, BlockSoftmax


def with_transform(network: Network, transform: Network) -> Network:
    """Puts a feature transform in front of a network, as nnet-forward's `--feature-transform` does.

    Args:
        network: The network, which is not changed.
        transform: Another, whose output is as wide as the first's features.

    Returns:
        A network that takes the transform's input, under the name of `network`'s. The transform's
        nodes and components have `transform.` before their names, and are not trained.

    Raises:
        InputError: The widths differ, or either network lacks a single input of features.
    """
    with errors_at("The feature transform"):
        source, _, (result,) = transform.signature()
    with errors_at("The model"):
        # One that has no output yet can go only by its features.
        outputs = network.topology.main_output or network.tagged("feature")
        entry = network.node(network.signature(outputs).input)
    if transform.width(result) != network.width(entry.name):
        raise InputError(
            f"The feature transform gives {transform.width(result)} features, but the model "
            f"takes {network.width(entry.name)}."
        )
    draft, front = network.draft(), transform.set_learning_rate_multiplier(0).draft()
    nodes = [node for node in below(front.nodes, [result]).values() if node.name != source]
    names = {node.name: draft.unused(f"transform.{node.name}") for node in nodes}
    names[source] = entry.name
    stored = {
        name: draft.add_component(draft.unused(f"transform.{name}", draft.components), component)
        for name, component in front.components.items()
    }
    draft.redirect({entry.name: names[result]})
    later = {name: node for name, node in draft.nodes.items() if name != entry.name}
    draft.nodes = {entry.name: entry._replace(op=front.nodes[source].op)}
    for node in nodes:
        op = node.op
        if isinstance(op, ops.ComponentOp):
            op = replace(op, component=stored[op.component])
        draft.add(names[node.name], op, [names[each] for each in node.inputs])
    draft.nodes |= later

    kaldi, frozen = network.kaldi, {}
    for name, settings in transform.kaldi.components.items():
        if name in stored:
            frozen[stored[name]] = {key: settings[key] for key in settings if key != BIASES_ALONE}
    kaldi = replace(kaldi, components={**kaldi.components, **frozen})
    return network.finished(draft, metadata=kaldi.into(network.metadata))


def without_softmax(network: Network, output: str | None = None) -> Network:
    """Leaves out a final `Softmax`, `LogSoftmax` or `BlockSoftmax`, even behind a label delay.

    Args:
        network: The network, which is not changed.
        output: The node that ends in the softmax; by default the main output.

    Returns:
        A network in which that node gives the softmax's input, or `network` if it has no softmax.

    Raises:
        ValueError: There is no node named `output`.
    """
    if output is None and not network.topology.main_output:
        return network
    name = network.node(output or network.topology.main_output[0]).name
    last, reader = look_through(network.topology.nodes, name)
    if type(network.components.get(last.component or "")) not in _SOFTMAXES:
        return network
    draft, (logits,) = network.draft(), last.inputs
    if reader is not None:
        draft.redirect({last.name: logits}, [reader])
    elif draft.nodes[logits].tags or isinstance(draft.nodes[logits].op, ops.Input):
        draft.nodes[last.name] = last._replace(op=ops.Identity())
    else:
        del draft.nodes[last.name]
        make_output(draft, logits, last.name)
    return network.finished(draft)


def make_output(draft: Draft, old: str, new: str) -> None:
    """Renames and tags a node. Its component keeps the name that its metadata is under."""
    node = draft.nodes.pop(old)
    draft.add(new, node.op, node.inputs, node.tags | {"output"})
    draft.redirect({old: new})
