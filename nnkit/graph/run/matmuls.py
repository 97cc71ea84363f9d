"""Finds a loop's affine maps, so that the tuned loop can form their products."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from nnkit.functional import AffineWatch, Watch
from nnkit.functional.recurrence import Matmul
from nnkit.graph.ops import Append, Layer
from nnkit.graph.schedule.loops import Block
from nnkit.graph.schedule.schedule import Schedule
from nnkit.layers import Affine, Component, FixedAffine
from nnkit.layers.structure import overrides


class AffineGroup(NamedTuple):
    """Affine nodes that read the same input, and so share one product.

    Attributes:
        outer: The parts of that input from outside the loop.
        inner: The other parts.
        columns: The kernels' columns, with those of `outer` first.
    """

    names: list[str]
    outer: list[str]
    inner: list[str]
    columns: np.ndarray


def find_groups(
    schedule: Schedule, block: Block, components: Mapping[str, Any]
) -> list[AffineGroup]:
    members, widths, groups = set(block.names), schedule.topology.widths, {}
    for name in block.names:
        node = schedule.nodes[name]
        if not isinstance(node.op, Layer):
            continue
        layer = components[node.op.component]
        is_affine = type(layer).forward in (Affine.forward, FixedAffine.forward)
        if not is_affine or overrides(layer, Component, "__call__"):
            continue
        parts, pending = [], [node.inputs[0]]
        while pending:
            part = schedule.nodes[pending.pop()]
            if part.name in members and isinstance(part.op, Append):
                pending += reversed(part.inputs)
            else:
                parts.append(part.name)
        key = tuple(parts), layer.dtype, layer.precision, layer.kernel.dtype
        if key not in groups:
            inside = np.repeat([part in members for part in parts], [widths[p] for p in parts])
            outer = [part for part in parts if part not in members]
            inner = [part for part in parts if part in members]
            groups[key] = AffineGroup([], outer, inner, np.argsort(inside, kind="stable"))
        groups[key].names.append(name)
    return list(groups.values())


def matmul_of(
    group: AffineGroup, layers: list[Any], x: Array | None, counted: Array | None, dtype: Any
) -> Matmul:
    """`x` is the outer parts side by side, in the loop's `dtype`."""
    kernel = _permuted(jnp.vstack([layer.kernel[...] for layer in layers]), group.columns)
    bias = None
    if any(layer.bias is not None for layer in layers):
        biases = [
            jnp.zeros(layer.out_features, dtype) if layer.bias is None else layer.bias[...]
            for layer in layers
        ]
        bias = jnp.concatenate(biases).astype(dtype)
    hooks, rows, start = [], [], 0
    for layer in layers:
        preconditioner = getattr(layer, "preconditioner", None)
        if hook := preconditioner and preconditioner.active_hook():
            hooks.append(AffineWatch(_permuted_hook(hook.inputs, group.columns), hook.outputs))
            rows.append((start, start + layer.out_features))
        start += layer.out_features
    outer = 0 if x is None else x.shape[-1]
    return Matmul(
        kernel[:, outer:].astype(dtype),
        bias,
        kernel[:, :outer].astype(dtype) if outer else None,
        x,
        tuple(hooks),
        counted if hooks else None,
        tuple(rows),
        layers[0].dtype or dtype,
        layers[0].precision,
    )


def _permuted(matrix: Array, columns: np.ndarray) -> Array:
    """Any column past those listed, which is the bias's, stays last."""
    if (np.diff(columns) == 1).all():
        return matrix
    columns = np.concatenate([columns, np.arange(len(columns), matrix.shape[1])])
    runs = np.split(columns, np.flatnonzero(np.diff(columns) != 1) + 1)
    return jnp.hstack([matrix[:, run[0] : run[-1] + 1] for run in runs])


def _permuted_hook(hook: Watch, columns: np.ndarray) -> Watch:
    # The sums come back as the sink's gradient, so they are put back in order on the way.
    sink = hook.sink._replace(product=_permuted(hook.sink.product, columns))
    return hook._replace(sink=sink, basis=_permuted(hook.basis, columns))
