"""The constructor arguments that give a layer's structure and settings as they are now.

An argument that a layer keeps in an attribute of the same name needs no entry here. Those that only
say how weights start are left out, and so is `update`, which any module may have.
"""

import dataclasses
import inspect
from functools import singledispatch
from typing import Any

import jax
from flax import nnx

from nnkit._core.budget import is_rehearsal, reserve
from nnkit.layers.activations import Activation
from nnkit.layers.affine import Affine, BlockAffine, FixedAffine, RepeatedAffine
from nnkit.layers.clipping import ClipGradient
from nnkit.layers.composite import Composite
from nnkit.layers.elementwise import (
    ConstantFunction,
    FixedBias,
    FixedScale,
    PerElementOffset,
    PerElementScale,
    ScaleAndOffset,
)
from nnkit.layers.gates import GruNonlinearity, LstmNonlinearity, OutputGruNonlinearity
from nnkit.layers.gmm import GMMLogLikelihood
from nnkit.layers.groups import SumGroup
from nnkit.layers.lstm import LSTM
from nnkit.layers.preconditioners import (
    AffinePreconditioner,
    NaturalGradient,
    Preconditioner,
    side_by_side,
)
from nnkit.layers.rules import RuleState
from nnkit.layers.windows import Tdnn, TimeHeightConvolution

# The values that an LSTM's cell counts as, for its objects and the time that they take to make.
_CELL_OVERHEAD = 90_000


def arguments_of(layer: nnx.Module) -> dict[str, Any]:
    """`Composite`'s children are under `components`, and the rest are keyword arguments."""
    parameters = inspect.signature(type(layer).__init__).parameters
    takes_any = any(each.kind == each.VAR_KEYWORD for each in parameters.values())
    attributes = {"features": getattr(layer, "in_features", None)} | vars(layer)
    weights = nnx.state(layer, nnx.Not(nnx.Any(RuleState, nnx.RngState)))
    if leaves := jax.tree.leaves(weights):
        attributes["param_dtype"] = leaves[0].dtype
    names = [*parameters, *(("dtype", "param_dtype", "precision") if takes_any else ())]
    plain = {
        name: attributes[name]
        for name in names
        if name in attributes
        and name not in ("rngs", "update")
        and not isinstance(attributes[name], nnx.Variable)
    }
    return plain | _special(layer)


def construct(kind: type, arguments: dict[str, Any], rngs: nnx.Rngs) -> nnx.Module:
    """Calls `kind`, with `rngs` if it takes them. In a rehearsal, its arrays are only counted."""
    if is_rehearsal() and not issubclass(kind, Composite):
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


@singledispatch
def _special(layer: nnx.Module) -> dict[str, Any]:
    return {}


@_special.register
def _(layer: Activation) -> dict[str, Any]:
    options = dataclasses.asdict(layer.repair.options)
    del options["kind"]
    return {"self_repair_scale": options.pop("scale"), **options}


@_special.register
def _(layer: Affine | Tdnn | TimeHeightConvolution | GruNonlinearity) -> dict[str, Any]:
    return {"natural_gradient": _affine_settings(layer.preconditioner)}


@_special.register
def _(layer: FixedAffine) -> dict[str, Any]:
    return {"matrix": side_by_side([layer.kernel], layer.bias)}


@_special.register
def _(layer: BlockAffine | RepeatedAffine) -> dict[str, Any]:
    name = "blocks" if isinstance(layer, BlockAffine) else "repeats"
    return {name: layer.in_features // layer.kernel.shape[1]}


@_special.register
def _(layer: ClipGradient) -> dict[str, Any]:
    return dataclasses.asdict(layer.counter.options)


@_special.register
def _(layer: Composite) -> dict[str, Any]:
    return {"components": list(layer.components)}


@_special.register
def _(layer: PerElementScale | LstmNonlinearity | OutputGruNonlinearity) -> dict[str, Any]:
    return _vector_settings(layer.preconditioner)


@_special.register
def _(layer: PerElementOffset) -> dict[str, Any]:
    return {"block_features": layer.offsets.size, **_vector_settings(layer.preconditioner)}


@_special.register
def _(layer: ScaleAndOffset) -> dict[str, Any]:
    return {"block_features": layer.scales.size, **_vector_settings(layer.scale_preconditioner)}


@_special.register
def _(layer: ConstantFunction) -> dict[str, Any]:
    updatable = isinstance(layer.output, nnx.Param)
    return {"updatable": updatable, **_vector_settings(layer.preconditioner)}


@_special.register
def _(layer: FixedScale | FixedBias) -> dict[str, Any]:
    name = "scales" if isinstance(layer, FixedScale) else "bias"
    return {name: getattr(layer, name)[...]}


@_special.register
def _(layer: GMMLogLikelihood) -> dict[str, Any]:
    return {"components": layer.prior_logits.size}


@_special.register
def _(layer: SumGroup) -> dict[str, Any]:
    return {"in_features": None, "out_features": None}


@_special.register
def _(layer: LSTM) -> dict[str, Any]:
    settings = _affine_settings(layer.cells[0].gate_preconditioner)
    return {**vars(layer.spec), **vars(layer.options), "natural_gradient": settings}


def _affine_settings(preconditioner: AffinePreconditioner | None) -> NaturalGradient | bool:
    return False if preconditioner is None else preconditioner.settings


def _vector_settings(preconditioner: Preconditioner | None) -> dict[str, Any]:
    return {"natural_gradient": False if preconditioner is None else preconditioner.options}
