"""Edits of the settings of the components that some of a draft's nodes apply."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from flax import nnx

from nnkit import layers
from nnkit._core.checks import check_range
from nnkit._core.modules import modules_of_type
from nnkit.graph.build.draft import Draft
from nnkit.optim import UpdateOptions

_RATES = {
    layers.Dropout: "proportion",
    layers.GeneralDropout: "proportion",
    layers.DropoutMask: "proportion",
    layers.InvertedDropout: "rate",
    layers.LSTM: "dropout",
    nnx.Dropout: "rate",
}


def set_learning_rate_factor(draft: Draft, nodes: Iterable[str], multiplier: float) -> None:
    check_range("multiplier", multiplier, 0)
    for path, module in modules_of_type(draft.used_components(nodes), nnx.Module).items():
        if any(isinstance(each, nnx.Param) for each in vars(module).values()):
            update = getattr(module, "update", UpdateOptions())
            if not isinstance(update, UpdateOptions):
                raise ValueError(f"{path!r} has an `update` that is not an UpdateOptions.")
            module.update = replace(update, learning_rate_factor=multiplier)


def set_dropout(draft: Draft, nodes: list[str], pattern: str, rate: float) -> None:
    for module in _modules(draft, nodes, pattern, tuple(_RATES), "dropout"):
        check_range("rate", rate, 0, 1, below=not isinstance(module, layers.Dropout))
        setattr(module, next(n for kind, n in _RATES.items() if isinstance(module, kind)), rate)


def set_batch_norm(
    draft: Draft, nodes: list[str], pattern: str, running: float | None, blend: float | None
) -> None:
    for norm in _modules(draft, nodes, pattern, layers.BatchNorm, "BatchNorm"):
        norm.set_time_constants(
            norm.time_constant if running is None else running,
            norm.blend_time_constant if blend is None else blend,
        )


def _modules(draft: Draft, nodes: list[str], pattern: str, kinds: Any, what: str) -> Iterable[Any]:
    if found := modules_of_type(draft.used_components(nodes), kinds):
        return found.values()
    raise ValueError(f"No {what} node matches {pattern!r}.")
