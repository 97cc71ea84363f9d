"""Kaldi's and CNTK's dropout, which differ in when they rescale, and Kaldi's other masks."""

import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike
from jaxtyping import Array, PRNGKeyArray

from nnkit._core.checks import check_divides, check_range, check_size
from nnkit.functional import activations, masks
from nnkit.functional.affine_maps import blocks
from nnkit.layers.component import Component, Place, checked_rngs, masked


class RandomComponent(Component):
    """A component that is random until `eval()`. Subclasses define `drop`."""

    def __init__(
        self,
        features: int,
        rngs: nnx.Rngs | None,
        out_features: int | None = None,
        test_mode: bool = False,
    ):
        super().__init__(features, out_features)
        self.test_mode, self.deterministic = test_mode, False
        self.rngs = None if rngs is None else checked_rngs(rngs).dropout.fork()

    def __call__(
        self,
        x: ArrayLike,
        mask: ArrayLike | None = None,
        *,
        key: PRNGKeyArray | None = None,
        place: Place | None = None,
    ) -> Array:
        """Applies the layer, with a new random mask if it is training.

        Args:
            x: Frames, `[*rows, in_features]`.
            mask: `[*rows]`, true on the frames that are not padding. `None` means that none is
                padding.
            key: Seeds the draw, instead of the layer's own stream.
            place: Each frame's time and sequence number, which a network passes. By default they
                are read off the axes of `x`, as `[batch, time]` or `[batch]`.

        Returns:
            The outputs, `[*rows, out_features]`, which are zero on padding.

        Raises:
            ValueError: If it is training, and has neither `rngs` nor a `key`.
        """
        x, mask = self.checked(x, mask)
        if self.deterministic or self.test_mode:
            key = None
        elif key is None and self.rngs is None:
            raise ValueError(f"{type(self).__name__} is training, but has no rngs and got no key.")
        elif key is None and self.rngs is not None:
            key = self.rngs()
        return masked(self.drop(masked(x, mask), key, place or Place.of(x)), mask)

    def drop(self, x: Array, key: PRNGKeyArray | None, place: Place) -> Array:
        """Computes the layer's map. Subclasses define it, and users call the layer instead.

        Args:
            x: Frames, `[*rows, in_features]`, which are zero on padding.
            key: Seeds the draw. It is `None` at inference.
            place: Each frame's time and sequence number.

        Returns:
            The outputs, `[*rows, out_features]`.
        """
        raise NotImplementedError

    def set_view(self, deterministic: bool | None = None) -> None:
        """Lets `nnx.view` choose the mode.

        Args:
            deterministic: Turns off the random masks.
        """
        if deterministic is not None:
            self.deterministic = deterministic


class Dropout(RandomComponent):
    """Zeroes random values in training, as Kaldi's DropoutComponent does.

    It does not scale the others up. Instead it multiplies by `1 - proportion` at inference.
    `InvertedDropout` is the kind that PyTorch and Flax have.

    Args:
        features: The width of the input and of the output (Kaldi's `dim`).
        proportion: The chance that a value is zeroed (Kaldi's `dropout-proportion`).
        per_frame: Zero whole frames instead of single values.
        test_mode: Never be random, even in training, as with Kaldi's `test-mode`.
        rngs: Supplies the `dropout` stream. Without it, a call in training needs a `key`, which a
            network passes.
    """

    def __init__(
        self,
        features: int,
        proportion: float,
        *,
        per_frame: bool = False,
        test_mode: bool = False,
        rngs: nnx.Rngs | None = None,
    ):
        super().__init__(features, rngs, test_mode=test_mode)
        check_range("proportion", proportion, 0, 1)
        self.proportion, self.per_frame = proportion, per_frame

    def drop(self, x: Array, key: PRNGKeyArray | None, place: Place) -> Array:
        return activations.dropout(x, self.proportion, key, per_frame=self.per_frame)


class InvertedDropout(RandomComponent):
    """Zeroes random values in training and scales the rest up, as in CNTK and PyTorch.

    It does nothing at inference.

    Args:
        features: The width of the input and of the output.
        rate: The chance that a value is zeroed, below 1. The rest are divided by `1 - rate`.
        rngs: Supplies the `dropout` stream. Without it, a call in training needs a `key`, which a
            network passes.
    """

    def __init__(self, features: int, rate: float, *, rngs: nnx.Rngs | None = None):
        super().__init__(features, rngs)
        check_range("rate", rate, 0, 1, below=True)
        self.rate = rate

    def drop(self, x: Array, key: PRNGKeyArray | None, place: Place) -> Array:
        return activations.inverted_dropout(x, self.rate, key)


class GeneralDropout(RandomComponent):
    """Dropout with one mask for a whole sequence, as in Kaldi's GeneralDropoutComponent.

    It does nothing at inference.

    Args:
        features: The width of the input and of the output (Kaldi's `dim`).
        proportion: The chance that a feature is zeroed, below 1. The rest are divided by
            `1 - proportion`.
        block_features: Features this far apart share a draw (Kaldi's `block-dim`). It divides
            `features`. By default none do.
        time_period: If not 0, a mask lasts this many frames instead of the whole sequence.
        continuous: Scale each feature by a uniform factor within `2 * proportion` of 1, rather than
            zero it.
        specaugment_max_proportion: If not 0, zero a band of up to this share of a block instead, as
            SpecAugment's frequency mask does.
        specaugment_max_regions: The most pieces that the band is then in.
        test_mode: Never be random, even in training, as with Kaldi's `test-mode`.
        rngs: Supplies the `dropout` stream. Without it, a call in training needs a `key`, which a
            network passes.
    """

    placed = True

    def __init__(
        self,
        features: int,
        proportion: float = 0.5,
        *,
        block_features: int | None = None,
        time_period: int = 0,
        continuous: bool = False,
        specaugment_max_proportion: float = 0.0,
        specaugment_max_regions: int = 1,
        test_mode: bool = False,
        rngs: nnx.Rngs | None = None,
    ):
        super().__init__(features, rngs, test_mode=test_mode)
        self.block_features = features if block_features is None else block_features
        check_divides("block_features", self.block_features, "features", features)
        check_range("proportion", proportion, 0, 1, below=True)
        check_range("time_period", time_period, 0)
        check_range("specaugment_max_proportion", specaugment_max_proportion, 0, 1)
        check_range("specaugment_max_regions", specaugment_max_regions, 1, 64)
        self.proportion, self.time_period, self.continuous = proportion, time_period, continuous
        self.specaugment_max_proportion = specaugment_max_proportion
        self.specaugment_max_regions = specaugment_max_regions

    def drop(self, x: Array, key: PRNGKeyArray | None, place: Place) -> Array:
        band = self.specaugment_max_proportion, self.specaugment_max_regions
        if key is None or not (band[0] or masks.may_be_nonzero(self.proportion)):
            return x

        def draw(key: PRNGKeyArray) -> Array:
            if band[0]:
                return masks.band_mask(key, self.block_features, *band)
            return masks.scaled_mask(key, (self.block_features,), self.proportion, self.continuous)

        periods = place.times // self.time_period if self.time_period else 0
        drawn = masks.for_each(draw, key, place.sequences, periods).astype(x.dtype)
        x_blocks = blocks(x, self.block_features)
        return (x_blocks * drawn.reshape(*drawn.shape[: x.ndim - 1], 1, -1)).reshape(x.shape)


class DropoutMask(RandomComponent):
    """Gives a dropout mask for each frame, as Kaldi's DropoutMaskComponent does.

    `LstmNonlinearity` takes such a mask for its gates. At inference every value is the mask's mean.

    Args:
        in_features: The width of the input, whose values are ignored.
        out_features: The width of the mask. If it is 2 or 3, the first two values are drawn so that
            they are zero together as seldom as possible.
        proportion: The chance that a value is 0 rather than 1.
        continuous: Give uniform values within `2 * proportion` of 1 instead.
        test_mode: Never be random, even in training, as with Kaldi's `test-mode`.
        rngs: Supplies the `dropout` stream. Without it, a call in training needs a `key`, which a
            network passes.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        proportion: float = 0.5,
        *,
        continuous: bool = False,
        test_mode: bool = False,
        rngs: nnx.Rngs | None = None,
    ):
        super().__init__(in_features, rngs, out_features, test_mode)
        check_range("proportion", proportion, 0, 1)
        self.proportion, self.continuous = proportion, continuous

    def drop(self, x: Array, key: PRNGKeyArray | None, place: Place) -> Array:
        shape = (*x.shape[:-1], self.out_features)
        if key is None:
            return jnp.full(shape, 1 if self.continuous else 1 - self.proportion, x.dtype)
        if self.continuous:
            return masks.scaled_mask(key, shape, self.proportion, True).astype(x.dtype)
        return masks.gate_mask(key, shape, self.proportion).astype(x.dtype)


class SpecAugmentTimeMask(RandomComponent):
    """Zeroes random runs of frames in training, as Kaldi's SpecAugmentTimeMaskComponent does.

    It takes `[batch, time, features]`, and does nothing at inference.

    Args:
        features: The width of the input and of the output (Kaldi's `dim`).
        zeroed_proportion: About what share of the frames is zeroed, below 1.
        max_frames: The longest run of zeroed frames (Kaldi's `time-mask-max-frames`).
        test_mode: Never be random, even in training, as with Kaldi's `test-mode`.
        rngs: Supplies the `dropout` stream. Without it, a call in training needs a `key`, which a
            network passes.
    """

    def __init__(
        self,
        features: int,
        zeroed_proportion: float = 0.25,
        *,
        max_frames: int = 10,
        test_mode: bool = False,
        rngs: nnx.Rngs | None = None,
    ):
        super().__init__(features, rngs, test_mode=test_mode)
        check_range("zeroed_proportion", zeroed_proportion, 0, 1, below=True)
        check_size("max_frames", max_frames)
        self.zeroed_proportion, self.max_frames = zeroed_proportion, max_frames

    def drop(self, x: Array, key: PRNGKeyArray | None, place: Place) -> Array:
        if key is None or not self.zeroed_proportion:
            return x
        if x.ndim != 3:
            raise ValueError(f"x has shape {x.shape}, expected (batch, time, features).")

        def draw(key: PRNGKeyArray) -> Array:
            return masks.time_mask(key, x.shape[1], self.zeroed_proportion, self.max_frames)

        return masked(x, masks.for_each(draw, key, jnp.arange(len(x)), 0))
