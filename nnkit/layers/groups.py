"""Components that combine or reorder a row's elements."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Array

from nnkit._core.budget import reserve
from nnkit._core.checks import check_divides, check_permutation, check_range, check_size
from nnkit.functional import activations
from nnkit.functional.affine_maps import blocks
from nnkit.functional.rows import Mask
from nnkit.layers.component import Component


class Reduction(Component):
    """A component whose output width divides its input width."""

    def __init__(self, in_features: int, out_features: int):
        super().__init__(in_features, out_features)
        check_divides("out_features", out_features, "in_features", in_features)


class Pnorm(Reduction):
    """Gives the 2-norm of each group of neighbouring features, as Kaldi's PnormComponent does.

    Args:
        in_features: The width of an input frame (Kaldi's `input-dim`).
        out_features: The number of groups. It divides `in_features`.
    """

    def forward(self, x: Array, mask: Mask) -> Array:
        return activations.pnorm(x, self.out_features)


class ElementwiseProduct(Reduction):
    """Multiplies a frame's consecutive blocks, as Kaldi's ElementwiseProductComponent does.

    Args:
        in_features: The width of an input frame (Kaldi's `input-dim`).
        out_features: The width of a block. It divides `in_features` into two or more.
    """

    def __init__(self, in_features: int, out_features: int):
        super().__init__(in_features, out_features)
        if in_features == out_features:
            raise ValueError(f"out_features is {out_features}, expected less than in_features.")

    def forward(self, x: Array, mask: Mask) -> Array:
        return activations.elementwise_product(x, self.out_features)


class SumBlock(Reduction):
    """Adds up a frame's consecutive blocks, as Kaldi's SumBlockComponent does.

    Args:
        in_features: The width of an input frame (Kaldi's `input-dim`).
        out_features: The width of a block. It divides `in_features`.
        scale: What the sum is multiplied by.
    """

    def __init__(self, in_features: int, out_features: int, *, scale: float = 1.0):
        super().__init__(in_features, out_features)
        self.scale = scale

    def forward(self, x: Array, mask: Mask) -> Array:
        return activations.sum_block(x, self.out_features, self.scale)


class SumGroup(Component):
    """Adds up each group of neighbouring features, as Kaldi's SumGroupComponent does.

    Give either both widths, for groups of equal size, or `sizes`.

    Args:
        in_features: The width of an input frame (Kaldi's `input-dim`).
        out_features: The number of groups. It divides `in_features`.
        sizes: The number of features in each group, in order.
    """

    def __init__(
        self,
        in_features: int | None = None,
        out_features: int | None = None,
        *,
        sizes: Sequence[int] | None = None,
    ):
        if sizes is None and in_features is not None and out_features is not None:
            check_divides("out_features", out_features, "in_features", in_features)
            # Flax makes objects for each entry of `sizes`, whenever it splits the layer.
            reserve(1000 * out_features)
            sizes = [in_features // out_features] * out_features
        elif sizes is None or (in_features, out_features) != (None, None):
            raise ValueError("SumGroup takes either in_features and out_features, or sizes.")
        self.sizes = tuple(np.asarray(sizes).tolist())
        for size in dict.fromkeys(self.sizes):
            check_size("A group's size", size)
        super().__init__(sum(self.sizes), len(self.sizes))

    def _derived_arguments(self) -> dict[str, Any]:
        return {"in_features": None, "out_features": None}

    def forward(self, x: Array, mask: Mask) -> Array:
        return activations.sum_group(x, self.sizes)


class Normalize(Component):
    """Scales each frame to a fixed root mean square, as Kaldi's NormalizeComponent does.

    Args:
        features: The width of an input frame (Kaldi's `input-dim`).
        block_features: Each block of this width is scaled on its own (Kaldi's `block-dim`). It
            divides `features`, and by default equals it.
        target_rms: The root mean square of an output block.
        add_log_stddev: Follow each block with one more feature, the logarithm of its former root
            mean square.
    """

    def __init__(
        self,
        features: int,
        *,
        block_features: int | None = None,
        target_rms: float = 1.0,
        add_log_stddev: bool = False,
    ):
        self.block_features = features if block_features is None else block_features
        check_divides("block_features", self.block_features, "features", features)
        check_range("target_rms", target_rms, 1e-30)
        super().__init__(features, features + add_log_stddev * features // self.block_features)
        self.target_rms, self.add_log_stddev = target_rms, add_log_stddev

    def forward(self, x: Array, mask: Mask) -> Array:
        y = activations.normalise(
            blocks(x, self.block_features), self.target_rms, self.add_log_stddev
        )
        return y.reshape(*x.shape[:-1], self.out_features)


class Permute(Component):
    """Reorders a frame's features, as Kaldi's PermuteComponent does.

    Args:
        column_map: Output `i` is input `column_map[i]`. It has each of the numbers from 0 to the
            width less one, once.
    """

    def __init__(self, column_map: Sequence[int]):
        super().__init__(len(column_map))
        self.column_map = tuple(np.asarray(column_map).tolist())
        check_permutation(self.column_map, self.in_features)

    def forward(self, x: Array, mask: Mask) -> Array:
        return activations.permute(x, self.column_map)
