"""A chain of components that trades time for memory."""

from itertools import pairwise
from typing import Any

from flax import nnx
from jaxtyping import Array

from nnkit._core.checks import check_size
from nnkit.functional import map_row_chunks
from nnkit.functional.rows import Mask
from nnkit.layers.batch_norm import BatchNorm
from nnkit.layers.clipping import BackpropTruncation
from nnkit.layers.component import Component
from nnkit.layers.dropout import RandomComponent
from nnkit.layers.windows import WindowComponent

_NOT_CHILDREN = RandomComponent | BatchNorm | BackpropTruncation | WindowComponent


class Composite(Component):
    """A chain of components that saves memory, like Kaldi's CompositeComponent.

    It runs them in turn on a chunk of frames at a time. Nothing between them is stored: the
    backward pass computes it again.

    Args:
        *components: The layers, in order. Each maps every frame on its own, so none may be random,
            a `BatchNorm`, a `BackpropTruncation` or another `Composite`, or read several frames.
        max_rows: The most frames in a chunk (Kaldi's `max-rows-process`); `None` means all.

    Raises:
        ValueError: If there is no component, one is of such a kind, or their widths do not fit.
    """

    def __init__(self, *components: Component, max_rows: int | None = 4096):
        if not components:
            raise ValueError("Composite needs at least one component.")
        for index, part in enumerate(components):
            if not isinstance(part, Component) or isinstance(part, Composite | _NOT_CHILDREN):
                raise ValueError(
                    f"Composite's component {index} is a {type(part).__name__}, expected an nnkit "
                    "component that is neither random nor a Composite, and maps each frame alone."
                )
        for index, (before, after) in enumerate(pairwise(components), start=1):
            if before.out_features != after.in_features:
                raise ValueError(
                    f"Composite's component {index}, a {type(after).__name__}, takes "
                    f"{after.in_features} features, but gets {before.out_features}."
                )
        if max_rows is not None:
            check_size("max_rows", max_rows)
        super().__init__(components[0].in_features, components[-1].out_features)
        self.components, self.max_rows = nnx.List(components), max_rows

    def _derived_arguments(self) -> dict[str, Any]:
        return {"components": list(self.components)}

    def forward(self, x: Array, mask: Mask) -> Array:
        def chain(x: Array, mask: Mask) -> Array:
            for component in self.components:
                x = component(x, mask)
            return x

        return map_row_chunks(chain, x, mask, max_rows=self.max_rows)
