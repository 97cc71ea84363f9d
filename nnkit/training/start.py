"""Training that starts from an existing network."""

from collections.abc import Iterator

import numpy as np

from nnkit.ctc import Recogniser
from nnkit.ctc.network import NetworkModel
from nnkit.ctc.recogniser import METADATA_KEY
from nnkit.data import Batcher, Vocabulary
from nnkit.errors import InputError
from nnkit.graph import Network
from nnkit.training.config import Config


def config_for(config: Config, network: Network) -> tuple[Config, Vocabulary | None]:
    """`config` with the network's frame rate and, if it is a recogniser, features and tokens."""
    changes = {"model": config.model.model_copy(update={"stack_frames": network.subsampling})}
    if METADATA_KEY not in network.metadata:
        return config.model_copy(update=changes), None
    recogniser = Recogniser.from_network(network)
    own = {"features": recogniser.features, "tokens": recogniser.vocabulary.unit}
    for name, value in own.items():
        if name in config.model_fields_set and getattr(config, name) != value:
            raise InputError(f"The config's {name} differ from the model's; leave them out.")
    return config.model_copy(update=changes | own), recogniser.vocabulary


def starting_model(network: Network, sizes: tuple[int, int], batches: Batcher) -> NetworkModel:
    """A copy in training mode, with any means and deviations that it lacked."""
    try:
        NetworkModel(network, *sizes)
        (name,) = network.inputs_of(network.tagged("output"))
        model = NetworkModel(network.precompute(_Features(name, batches), again=False), *sizes)
    except ValueError as error:
        raise InputError(str(error)) from error
    model.train()
    return model


class _Features:
    def __init__(self, name: str, batches: Batcher):
        self.name, self.batches = name, batches

    def __iter__(self) -> Iterator[tuple[dict[str, np.ndarray], np.ndarray]]:
        return (({self.name: batch.features}, batch.lengths) for batch in self.batches.epoch())
