"""The copy of a network that is trained. What is special to it stays out of the saved model."""

from flax import nnx

from nnkit import layers
from nnkit._core.errors import InputError
from nnkit._core.modules import copy_of, modules_of_type
from nnkit.graph import Network, ops
from nnkit.optim import UpdateOptions
from nnkit.training.hybrid.config import HybridConfig, HybridModelConfig
from nnkit.training.hybrid.optimisers import prepare_for_nnet1
from nnkit.training.hybrid.output_layer import final_softmax, output_layer
from nnkit.training.hybrid.ports import Ports


def trainee_of(network: Network, config: HybridConfig) -> Network:
    """In training mode, with the frozen components held and no final `Softmax`."""
    draft, softmax = network.draft(), final_softmax(network)
    if softmax and isinstance(network.layer(softmax.name), layers.Softmax):
        # The log of a posterior that has underflowed would have no gradient.
        draft.nodes[softmax.name] = softmax._replace(op=ops.Identity())
    trainee = network.finished(draft)
    trainee.train()
    if config.training.optimiser == "nnet1":
        prepare_for_nnet1(trainee, config.training)
    for name in _frozen(network, config.model) & trainee.components.keys():
        _freeze(trainee.components[name])
    return trainee


def with_weights_of(trainee: Network, network: Network) -> Network:
    """A copy of `network`, in inference mode, with the trainee's weights and statistics."""
    network = copy_of(network)
    for name, component in trainee.components.items():
        nnx.update(network.components[name], nnx.state(component))
    network.eval()
    return network


def _frozen(network: Network, settings: HybridModelConfig) -> set[str]:
    # Another output's own layers get no gradient, so l2 alone would wear their weights away.
    reached = {
        network.node(name).component for name in network.find(below=Ports.of(network).output)
    }
    frozen = network.components.keys() - (
        {output_layer(network)} if settings.freeze_hidden else reached
    )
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
