"""A layer's statistics, to and from the averages that a file has."""

from typing import Any

import jax
import numpy as np

from nnkit import layers as L
from nnkit.formats.nnet3.fields import Values
from nnkit.functional import ActivationSums, ClipCounts
from nnkit.layers.rules import SelfRepair


def set_statistics(layer: Any, stats: Values) -> None:
    frames = stats.get("frames", 0)
    if not frames > 0:
        return
    if isinstance(layer, L.BatchNorm):
        for name in ("mean", "variance"):
            if stats[name].shape != layer.mean.shape:
                raise ValueError(
                    f"its {name} has {len(stats[name])} values, expected {layer.mean.size}."
                )
        layer.count.set_value(_array(frames))
        layer.mean.set_value(_array(stats["mean"]))
        layer.variance.set_value(_array(np.maximum(stats["variance"], 0)))
    elif isinstance(layer, L.ClipGradient):
        state = layer.counter.state.get_value()
        counts = ClipCounts(_array(frames), _array(stats["clipped"]))
        layer.counter.state.set_value(
            state._replace(sums=counts, repaired=_array(stats["repaired"]))
        )
    for row, rule in enumerate(rules := _repairs(layer)):
        state = rule.state.get_value()
        shape = len(rules), len(state.sums.values)
        # A softmax keeps no slopes, and an old file no derivatives.
        values, slopes, rms = (
            np.reshape(each, shape)[row] if np.size(each) == np.prod(shape) else np.zeros(shape[1])
            for each in (stats.get(name, ()) for name in ("values", "slopes", "derivative_rms"))
        )
        sums = ActivationSums(*(_array(frames * each) for each in (1, values, slopes, rms**2)))
        counts = {name: _array(stats.get(name, 0)) for name in ("repaired", "considered")}
        rule.state.set_value(state._replace(sums=sums, **counts))


def statistics_of(layer: Any) -> Values:
    if isinstance(layer, L.BatchNorm):
        # With a count of 0, Kaldi would make up statistics at random.
        frames = float(layer.count[...]) or 1e-6
        return {"frames": frames, "mean": layer.mean[...], "variance": layer.variance[...]}
    if isinstance(layer, L.ClipGradient):
        sums, repaired, steps = jax.device_get(layer.counter.state.get_value())
        return {**sums._asdict(), "repaired": repaired, "steps": steps}
    if not (states := jax.device_get([rule.state.get_value() for rule in _repairs(layer)])):
        return {}
    frames = np.array([[state.sums.frames] for state in states])
    values, slopes, squares = (
        np.stack([state.sums[index] for state in states]) / np.where(frames > 0, frames, 1)
        for index in (1, 2, 3)
    )
    averages = {"values": values, "slopes": slopes, "derivative_rms": np.sqrt(squares)}
    return {name: each if len(states) > 1 else each[0] for name, each in averages.items()} | {
        "frames": frames.mean(),
        "derivative_frames": frames.mean(),
        "repaired": states[0].repaired,
        "considered": states[0].considered,
        "repaired_proportions": [state.repaired / max(state.considered, 1) for state in states],
    }


def _repairs(layer: Any) -> list[SelfRepair]:
    if isinstance(layer, L.LstmNonlinearity):
        return list(layer.repairs)
    return [layer.repair] if hasattr(layer, "repair") else []


def _array(values: Any) -> jax.Array:
    return jax.device_put(np.asarray(values, np.float32))
