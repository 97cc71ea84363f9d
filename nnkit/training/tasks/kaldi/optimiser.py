"""Stochastic gradient descent with the update rules of nnet3 or of nnet1."""

from dataclasses import replace

import jax
import optax
from flax import nnx
from jaxtyping import Array

from nnkit import layers
from nnkit._core.modules import modules_of_type
from nnkit.algebra import count, update_options
from nnkit.formats.nnet1.editing import BIASES_ALONE
from nnkit.graph import Network
from nnkit.optim import UpdateOptions, clipped_momentum, kaldi_sgd, with_update_options
from nnkit.training.tasks.kaldi.config import KaldiTrainingConfig

NNET3_MAX_CHANGE = 2.0
RECURRENT_MAX_CHANGE, RECURRENT_MAX_RMS_CHANGE = 0.125, 5e-4
"""The longest step of a recurrent layer's direction under nnet1's update, or, if that allows more,
the largest root mean square of its weights' changes. Kaldi has no such limit.

One long step can make a recurrence chaotic, and its gradients are then noise for good. Clipping
them does not undo that, and whether it happens depends on the order of the batches, in Kaldi too.
"""
_NNET1_BIASES = "bias", "peepholes"


def optimiser_for(
    network: Network, settings: KaldiTrainingConfig, rate: optax.Schedule, seed: int
) -> optax.GradientTransformation:
    """Its `update` needs `sequences=`."""
    components, limit = update_options(network), settings.max_change
    if settings.optimiser == "nnet1":
        descent = _nnet1_descent(network, rate, settings.momentum)
        return with_update_options(descent, components, max_change=limit or 0.0, seed=seed)
    limit = NNET3_MAX_CHANGE if limit is None else limit
    return kaldi_sgd(rate, components, momentum=settings.momentum, max_change=limit, seed=seed)


def prepare_for_nnet1(network: Network, settings: KaldiTrainingConfig) -> None:
    """Changes, in place, the update options that nnet1's descent needs otherwise."""
    kept = network.kaldi.components
    looped = {network.node(name).component for loop in network.loops() for name in loop.names}
    lstms = {network.node(name).component for name in network.find(kind=layers.LSTM)}
    for name, component in network.components.items():
        recurrent = name in looped or name in lstms
        for module in modules_of_type(component, nnx.Module).values():
            if not isinstance(update := getattr(module, "update", None), UpdateOptions):
                continue
            if recurrent and settings.max_change is None and not update.max_change:
                by_size = RECURRENT_MAX_RMS_CHANGE * count(module) ** 0.5
                update = replace(update, max_change=max(RECURRENT_MAX_CHANGE, by_size))
            if kept.get(name, {}).get(BIASES_ALONE) and not update.learning_rate_factor:
                update, component.biases_alone = replace(update, learning_rate_factor=1.0), True
            module.update = update


def _nnet1_descent(
    network: Network, rate: optax.Schedule, momentum: float
) -> optax.GradientTransformation:
    """Momentum with each component's `<GradClip>` and `<BiasLearnRateCoef>`."""
    kept, rules = network.kaldi.components, {}

    def label(path: tuple, leaf: Array) -> str:
        _, component, *_, attribute = (each.key for each in path if hasattr(each, "key"))
        # The parts that factorising makes of a component are named after it.
        owners = (name for name in kept if f"{component}.".startswith(f"{name}."))
        own, scale = kept.get(max(owners, key=len, default=""), {}), 1.0
        if attribute in _NNET1_BIASES and "BiasLearnRateCoef" in own:
            # The component's own factor is applied afterwards, to the biases as well.
            updates = update_options(network.components[component]).values()
            factor = max((each.learning_rate_factor for each in updates), default=1.0)
            scale = own["BiasLearnRateCoef"] / (factor or 1.0)
        elif getattr(network.components[component], "biases_alone", False):
            scale = 0.0
        clip = max(own.get("GradClip", 0.0), 0.0)
        name = f"{scale} {clip}"
        rules[name] = optax.chain(clipped_momentum(rate, momentum, clip), optax.scale(scale))
        return name

    labels = jax.tree.map_with_path(label, nnx.state(network, nnx.Param))
    return optax.partition(rules, lambda _: labels)
