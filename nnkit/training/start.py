"""Training that starts from an existing model."""

from collections.abc import Callable, Iterator
from typing import TypeVar

import numpy as np

from nnkit._core.errors import InputError
from nnkit.ctc.recogniser import METADATA_KEY, stored_settings
from nnkit.data import Batcher, Vocabulary
from nnkit.graph import Network
from nnkit.training.config import RecogniserConfig, TransducerConfig
from nnkit.transducer.recogniser import TransducerRecogniser

Start = Network | TransducerRecogniser
AnyConfig = TypeVar("AnyConfig", bound=RecogniserConfig)


def config_for(config: AnyConfig, start: Start) -> tuple[AnyConfig, Vocabulary | None]:
    """`config` with the model's frame rate and, if it is a recogniser, features and tokens."""
    changes, stored = {}, None
    if isinstance(start, Network):
        changes["model"] = config.model.model_copy(update={"stack_frames": start.subsampling})
        stored = stored_settings(start) if METADATA_KEY in start.metadata else None
    elif isinstance(config, TransducerConfig):
        stored = start.features, start.vocabulary
        if "max_symbols" not in config.model_fields_set:
            changes["max_symbols"] = start.max_symbols
    else:
        raise InputError("It is a transducer, so the config needs 'task: transducer'.")
    if stored is None:
        return config.model_copy(update=changes), None
    features, vocabulary = stored
    # How audio is converted says nothing about the model, so it is the config's to choose.
    chosen = config.features.model_fields_set & {"channel", "resample"}
    features = features.model_copy(update={name: getattr(config.features, name) for name in chosen})
    own = {"features": features, "tokens": vocabulary.unit}
    stated = {
        "features": config.features.model_fields_set - chosen,
        "tokens": "tokens" in config.model_fields_set,
    }
    for name, value in own.items():
        if stated[name] and getattr(config, name) != value:
            raise InputError(f"The config's {name} differ from the model's; leave them out.")
    return config.model_copy(update=changes | own), vocabulary


def precomputed(network: Network, check: Callable[[Network], object], batches: Batcher) -> Network:
    """A copy, with any means and deviations that it lacked. `check` sees that it has one input."""
    try:
        check(network)
        (name,) = network.inputs_of(network.tagged("output"))
        return network.precompute(_Features(name, batches), again=False)
    except ValueError as error:
        raise InputError(str(error)) from error


class _Features:
    def __init__(self, name: str, batches: Batcher):
        self.name, self.batches = name, batches

    def __iter__(self) -> Iterator[tuple[dict[str, np.ndarray], np.ndarray]]:
        return (({self.name: batch.features}, batch.lengths) for batch in self.batches.epoch())
