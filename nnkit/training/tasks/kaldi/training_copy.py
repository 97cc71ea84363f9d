"""The copy of a network that is trained. What is special to it stays out of the saved model."""

from collections.abc import Sequence

from flax import nnx

from nnkit import layers
from nnkit._core.errors import InputError
from nnkit._core.modules import copy_of, modules_of_type
from nnkit.graph import Network, ops
from nnkit.optim import UpdateOptions
from nnkit.training.tasks.kaldi.config import KaldiConfig, KaldiModelConfig
from nnkit.training.tasks.kaldi.optimiser import prepare_for_nnet1
from nnkit.training.tasks.kaldi.output_layer import final_softmax, output_layer


def training_copy(network: Network, outputs: Sequence[str], config: KaldiConfig) -> Network:
    """In training mode, with the frozen components held and no `Softmax` ending `outputs`."""
    draft = network.draft()
    for output in outputs:
        softmax = final_softmax(network, output)
        if softmax and isinstance(network.layer(softmax.name), layers.Softmax):
            # The log of a posterior that has underflowed would have no gradient.
            draft.nodes[softmax.name] = softmax._replace(op=ops.Identity())
    copy = network.finished(draft)
    copy.train()
    if config.training.optimiser == "nnet1":
        prepare_for_nnet1(copy, config.training)
    for name in _frozen(network, outputs, config.model) & copy.components.keys():
        _freeze(copy.components[name])
    return copy


def with_weights_of(copy: Network, network: Network) -> Network:
    """A copy of `network`, in inference mode, with the training copy's weights and statistics."""
    network = copy_of(network)
    for name, component in copy.components.items():
        nnx.update(network.components[name], nnx.state(component))
    network.eval()
    return network


def _frozen(network: Network, outputs: Sequence[str], settings: KaldiModelConfig) -> set[str]:
    if settings.freeze_hidden:
        trained = {output_layer(network, output) for output in outputs}
    else:
        # Another output's own layers get no gradient, so l2 alone would wear their weights away.
        trained = {network.node(name).component for name in network.find(below=outputs)}
    frozen = network.components.keys() - trained
    for pattern in settings.freeze:
        matched = {name for node in network.find(pattern) if (name := network.node(node).component)}
        if not matched:
            raise InputError(f"model.freeze: no layer matches {pattern!r}; nnkit info lists them.")
        frozen |= matched
    return frozen


def _freeze(component: nnx.Module) -> None:
    for module in modules_of_type(component, nnx.Module).values():
        if isinstance(module, layers.BatchNorm):
            module.eval()
        elif any(isinstance(each, nnx.Param) for each in vars(module).values()):
            # Without the orthonormal constraint too, which would move the weights at any rate.
            module.update = UpdateOptions(learning_rate_factor=0.0)
