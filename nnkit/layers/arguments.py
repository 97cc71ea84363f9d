"""Building a layer from its constructor's arguments, within a reader's limit on memory."""

import inspect
from typing import Any

import jax
from flax import nnx

from nnkit._core.budget import is_dry_run, reserve
from nnkit.layers.composite import Composite
from nnkit.layers.lstm import LSTM
from nnkit.layers.rules import RuleState

# The values that an LSTM's cell counts as, for its objects and the time that they take to make.
_CELL_OVERHEAD = 90_000


def construct(kind: type, arguments: dict[str, Any], rngs: nnx.Rngs) -> nnx.Module:
    """Calls `kind`, with `rngs` if it takes them. In a dry run, its arrays are only counted."""
    if is_dry_run() and not issubclass(kind, Composite):
        layer = abstract_layer(kind, arguments)
        counted = jax.tree.leaves(nnx.state(layer, nnx.Not(RuleState)))
    else:
        layer = _called(kind, arguments, rngs)
        counted = [each for each in vars(layer).values() if isinstance(each, nnx.BatchStat)]
    # A rule has reserved its own state.
    reserve(*(each.size for each in counted))
    return layer


def abstract_layer(kind: type, arguments: dict[str, Any]) -> nnx.Module:
    """A layer whose arrays have shapes and types, but no values."""
    if issubclass(kind, Composite):
        return _called(kind, arguments, None)
    if kind is LSTM:
        cells = arguments.get("layers", 1) * (1 + arguments.get("bidirectional", False))
        reserve(cells * _CELL_OVERHEAD)
        # Tracing the draws of a deep stack would take long.
        arguments = arguments | {"init_scale": 0}
    return nnx.eval_shape(lambda: _called(kind, arguments, nnx.Rngs(0)))


def _called(kind: type, arguments: dict[str, Any], rngs: nnx.Rngs | None) -> nnx.Module:
    arguments = dict(arguments)
    children = arguments.pop("components") if issubclass(kind, Composite) else ()
    if "rngs" in inspect.signature(kind.__init__).parameters:
        arguments.setdefault("rngs", rngs)
    return kind(*children, **arguments)
