"""Components that read several frames for each one that they give."""

from collections.abc import Sequence
from functools import partial
from typing import Unpack

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array

from nnkit._core.checks import check_divides, check_range, check_size
from nnkit.functional import per_element_offset, windows
from nnkit.functional.natural_gradient import watch_spliced
from nnkit.functional.rows import Mask
from nnkit.functional.windows import MAX_SHIFT, Frames, Window
from nnkit.layers.affine import MatrixOptions, PreconditionedMatrix
from nnkit.layers.component import Component
from nnkit.layers.preconditioners import NaturalGradient, set_side_by_side, side_by_side

# Each is a copy of the input in the compiled program.
MAX_ATTENDED_FRAMES = 4096


class WindowComponent(Component):
    """A component that reads several frames for each one that it gives.

    It takes `[batch, time, features]`, and subclasses define `window` and `on_frames`. In a
    network, padding supplies the frames that its window requires, as in Kaldi. Called on its own,
    it takes those outside a sequence as zero.
    """

    @property
    def window(self) -> Window:
        """The time offsets that it reads, and which of them must be defined."""
        raise NotImplementedError

    def on_frames(self, frames: Frames, mask: Mask) -> Array:
        """Computes the layer's map. Subclasses define it, and users call the layer instead.

        Args:
            frames: The input. `frames.at(offset)` gives, for every output frame, the input at one
                of the window's offsets.
            mask: `[batch, time]`, true on the output frames that are not padding, or `None` if none
                is padding.

        Returns:
            The outputs, `[batch, time, out_features]`.
        """
        raise NotImplementedError

    def forward(self, x: Array, mask: Mask) -> Array:
        if x.ndim != 3:
            raise ValueError(f"x has shape {x.shape}, expected (batch, time, {self.in_features}).")
        lengths = x.shape[1] if mask is None else mask.sum(axis=1, keepdims=True)
        return self.on_frames(windows.frames_of(x, lengths, self.window), mask)


class Splice(WindowComponent):
    """Puts several frames side by side, as nnet1's `<Splice>` does.

    A sequence's first and last frames stand for those outside it.

    Args:
        features: The width of an input frame. The output has this many for each offset.
        offsets: The times to read, relative to the output frame's, in the output's order.
    """

    def __init__(self, features: int, offsets: Sequence[int]):
        self.offsets = _checked_shifts("offsets", offsets)
        super().__init__(features, features * len(self.offsets))

    @property
    def window(self) -> Window:
        return Window(range(min(0, *self.offsets), max(0, *self.offsets) + 1), None, inside=True)

    def on_frames(self, frames: Frames, mask: Mask) -> Array:
        return windows.splice(frames, self.offsets)


class Tdnn(WindowComponent, PreconditionedMatrix):
    """An affine map of several frames side by side, as in Kaldi's TdnnComponent.

    This is a convolution over time. `kernel` is `[out_features, len(time_offsets) * in_features]`.

    Args:
        in_features: The width of an input frame (Kaldi's `input-dim`).
        out_features: The width of an output frame (Kaldi's `output-dim`).
        time_offsets: The times to read, relative to the output frame's, such as `(-1, 0, 1)`.
        use_bias: Whether it has a bias.
        natural_gradient: Whether `nnkit.value_and_grad` preconditions the gradients: `True` for
            Kaldi's settings, `False`, or a `NaturalGradient`.
        rngs: Supplies the `params` stream that draws the weights. It may be `None` if they start
            with a deviation of 0.
        **options: Any of `param_stddev`, the deviation of the kernel's normal initial values (by
            default one over the root of its number of columns), `bias_mean` and `bias_stddev` (0
            and 1 by default) of the bias's, `update` for `nnkit.optim.kaldi_sgd`, `dtype` of the
            product's operands and output (by default their common type), `param_dtype` of the
            weights (float32), and `precision` as in `jax.lax.dot`.
    """

    default_natural_gradient = NaturalGradient()

    def __init__(
        self,
        in_features: int,
        out_features: int,
        time_offsets: Sequence[int],
        *,
        use_bias: bool = True,
        natural_gradient: NaturalGradient | bool = True,
        rngs: nnx.Rngs | None,
        **options: Unpack[MatrixOptions],
    ):
        super().__init__(in_features, out_features)
        self.time_offsets, self.use_bias = _checked_shifts("time_offsets", time_offsets), use_bias
        shape = out_features, in_features * len(self.time_offsets)
        self._create_weights(shape, 1.0 if use_bias else None, options, rngs)
        self._create_preconditioner(natural_gradient, self.default_natural_gradient)

    @property
    def window(self) -> Window:
        return Window.whole(self.time_offsets)

    def on_frames(self, frames: Frames, mask: Mask) -> Array:
        y = self._apply(partial(windows.spliced_affine, self.time_offsets), frames)
        hook = self.preconditioner and self.preconditioner.active_hook()
        return y if hook is None else watch_spliced(self.time_offsets, frames, y, mask, hook)


class TimeHeightConvolution(WindowComponent, PreconditionedMatrix):
    """A convolution over time and height, as in Kaldi's TimeHeightConvolutionComponent.

    Height is usually frequency. A frame is `[height, filters]`, flattened.

    Args:
        filters_in: The number of input channels (Kaldi's `num-filters-in`).
        filters_out: The number of output channels (Kaldi's `num-filters-out`).
        height_in: The height of an input frame.
        height_out: The height of an output frame.
        offsets: The (time, height) offset of each element of the filter. Heights outside a frame
            are zero.
        height_subsample: The stride along height (Kaldi's `height-subsample-out`).
        required_time_offsets: The time offsets at which the input must be defined; by default all.
            At any other, an undefined frame counts as zero.
        natural_gradient: Whether `nnkit.value_and_grad` preconditions the gradients: `True` for
            Kaldi's settings, `False`, or a `NaturalGradient`. It acts on the rows, and then the
            columns, of the summed gradient.
        rngs: Supplies the `params` stream that draws the weights. It may be `None` if they start
            with a deviation of 0.
        **options: Any of `param_stddev`, the deviation of the kernel's normal initial values (by
            default one over the root of its number of columns), `bias_mean` and `bias_stddev`
            (0 by default) of the bias's, `update` for `nnkit.optim.kaldi_sgd`, `dtype` of the
            product's operands and output (by default their common type), `param_dtype` of the
            weights (float32), and `precision` as in `jax.lax.dot`.
    """

    def __init__(
        self,
        filters_in: int,
        filters_out: int,
        height_in: int,
        height_out: int,
        offsets: Sequence[tuple[int, int]],
        *,
        height_subsample: int = 1,
        required_time_offsets: Sequence[int] | None = None,
        natural_gradient: NaturalGradient | bool = True,
        rngs: nnx.Rngs | None,
        **options: Unpack[MatrixOptions],
    ):
        self.filters_in, self.filters_out = filters_in, filters_out
        self.height_in, self.height_out = height_in, height_out
        self.height_subsample = height_subsample
        for name in ("filters_in", "filters_out", "height_in", "height_out", "height_subsample"):
            check_size(name, getattr(self, name))
        super().__init__(filters_in * height_in, filters_out * height_out)
        self.offsets = tuple((int(time), int(height)) for time, height in offsets)
        times = _checked_shifts("offsets", sorted({time for time, _ in self.offsets}))
        for _, height in self.offsets:
            check_range("A height offset's size", abs(height), 0, height_in + height_out)
        # Any later output would see no input at all.
        most = (2 * height_in + height_out) // max(height_out - 1, 1)
        check_range("height_subsample", height_subsample if height_out > 1 else 1, 1, most)
        required = times if required_time_offsets is None else required_time_offsets
        self.required_time_offsets = _checked_shifts("required_time_offsets", required)
        if len(set(self.offsets)) < len(self.offsets) or set(required) - set(times):
            raise ValueError("offsets must differ, and include each of required_time_offsets.")
        self._create_weights((filters_out, filters_in * len(self.offsets)), 0.0, options, rngs)
        default = self.default_natural_gradient(self.kernel.shape[1])
        self._create_preconditioner(natural_gradient, default)

    @classmethod
    def default_natural_gradient(cls, columns: int) -> NaturalGradient:
        """Gives Kaldi's settings for natural gradient, which here depend on the kernel's size.

        Args:
            columns: The width of the kernel, `filters_in * len(offsets)`.

        Returns:
            The settings that `natural_gradient=True` stands for.
        """
        rank = min(80, columns // 2 + 1)
        return NaturalGradient(rank_in=rank, update_period=1, num_minibatches_history=4.0)

    @property
    def window(self) -> Window:
        times, required = sorted({time for time, _ in self.offsets}), self.required_time_offsets
        return Window(tuple(times), (min(required), max(required)))

    def on_frames(self, frames: Frames, mask: Mask) -> Array:
        dtype = self.dtype or jnp.result_type(frames.data, self.kernel[...])
        sizes = self.offsets, self.height_out, self.height_subsample, self.precision
        y = windows.time_height_convolution(frames, self.kernel[...].astype(dtype), *sizes)
        assert self.bias is not None
        return per_element_offset(y.reshape(*y.shape[:2], -1), self.bias[...].astype(dtype))

    def precondition(self) -> None:
        if self.preconditioner is not None:
            gradient = side_by_side([self.kernel], self.bias)
            gradient, scale = self.preconditioner.inputs.shrink_own_rows(gradient)
            gradient = self.preconditioner.outputs.apply_to_own_rows(gradient.mT).mT
            set_side_by_side([self.kernel], self.bias, scale * gradient)


class RestrictedAttention(WindowComponent):
    """Self-attention over nearby frames, as in Kaldi's RestrictedAttentionComponent.

    It has no weights. For each head, an input frame has a key, a value, a query, and a score for
    each of the `left + 1 + right` positions, which is added to that of the query and key. The
    method is from Povey et al., 2018.

    Args:
        key_features: The width of a head's key, and of its query (Kaldi's `key-dim`).
        value_features: The width of a head's value (Kaldi's `value-dim`).
        left: How many earlier frames a frame attends to (Kaldi's `num-left-inputs`).
        right: How many later frames it attends to (Kaldi's `num-right-inputs`).
        heads: The number of heads.
        time_stride: The distance between those frames.
        left_required: How many of the earlier frames must be defined; by default all. Any other
            counts as zero where it is undefined.
        right_required: The same for the later frames.
        output_context: Follow each head's output with its attention weights.
        key_scale: What the product of a query and a key is multiplied by; by default
            `key_features ** -0.5`.
    """

    def __init__(
        self,
        key_features: int,
        value_features: int,
        left: int,
        right: int,
        *,
        heads: int = 1,
        time_stride: int = 1,
        left_required: int | None = None,
        right_required: int | None = None,
        output_context: bool = True,
        key_scale: float | None = None,
    ):
        self.key_features, self.value_features, self.heads = key_features, value_features, heads
        self.left, self.right, self.time_stride = left, right, time_stride
        for name in ("key_features", "value_features", "heads", "time_stride"):
            check_size(name, getattr(self, name))
        self.left_required = left if left_required is None else left_required
        self.right_required = right if right_required is None else right_required
        check_range("left_required", self.left_required, 0, left)
        check_range("right_required", self.right_required, 0, right)
        check_range("The window's length", (left + right) * time_stride, 0, MAX_SHIFT)
        check_range("left + right", left + right, 0, MAX_ATTENDED_FRAMES)
        self.output_context = output_context
        self.key_scale = key_features**-0.5 if key_scale is None else key_scale
        context = left + 1 + right
        outs = value_features + output_context * context
        super().__init__(heads * (2 * key_features + value_features + context), heads * outs)

    @property
    def window(self) -> Window:
        step = self.time_stride
        required = -self.left_required * step, self.right_required * step
        return Window(range(-self.left * step, self.right * step + 1, step), required)

    def on_frames(self, frames: Frames, mask: Mask) -> Array:
        sizes = self.heads, self.key_features, self.value_features
        return windows.restricted_attention(frames, *sizes, self.key_scale, self.output_context)


class StatisticsExtraction(WindowComponent):
    """Sums frames over short periods, as Kaldi's StatisticsExtractionComponent does.

    An output frame has its period's count of frames, their sum and perhaps their sum of squares,
    for `StatisticsPooling` to read.

    Args:
        features: The width of an input frame (Kaldi's `input-dim`).
        input_period: One input frame in this many is counted. It divides `output_period`.
        output_period: The number of frames in a period.
        include_variance: Give the sum of squares too.
    """

    def __init__(
        self,
        features: int,
        *,
        input_period: int = 1,
        output_period: int = 1,
        include_variance: bool = True,
    ):
        super().__init__(features, 1 + features * (1 + include_variance))
        check_range("output_period", output_period, 1, MAX_SHIFT)
        check_divides("input_period", input_period, "output_period", output_period)
        self.input_period, self.output_period = input_period, output_period
        self.include_variance = include_variance

    @property
    def window(self) -> Window:
        return Window.partial(range(0, self.output_period, self.input_period), self.output_period)

    def on_frames(self, frames: Frames, mask: Mask) -> Array:
        return windows.extract_statistics(frames, self.include_variance)


class StatisticsPooling(WindowComponent):
    """Averages statistics over a long window, as Kaldi's StatisticsPoolingComponent does.

    It reads the output of `StatisticsExtraction`, from whichever frames of the window are defined.

    Args:
        features: The width of that output, with its count.
        left_context: How many frames back the window reaches; a multiple of `input_period`.
        right_context: How many frames ahead it reaches; likewise a multiple.
        input_period: The distance between the frames that it reads: the extraction's
            `output_period`.
        log_count_features: How many copies of the count's logarithm come before the means (Kaldi's
            `num-log-count-features`).
        output_stddevs: Turn the mean squares into standard deviations.
        variance_floor: The least variance behind such a deviation.
    """

    def __init__(
        self,
        features: int,
        left_context: int,
        right_context: int,
        *,
        input_period: int = 1,
        log_count_features: int = 0,
        output_stddevs: bool = False,
        variance_floor: float = 1e-10,
    ):
        super().__init__(features, features - 1 + log_count_features)
        for name, frames in (("left_context", left_context), ("right_context", right_context)):
            check_range(name, frames, 0, MAX_SHIFT)
            check_divides("input_period", input_period, name, frames)
        check_range("log_count_features", log_count_features, 0)
        if output_stddevs and features % 2 == 0:
            raise ValueError(f"features is {features}, expected a count, sums and as many squares.")
        self.left_context, self.right_context = left_context, right_context
        self.input_period, self.log_count_features = input_period, log_count_features
        self.output_stddevs, self.variance_floor = output_stddevs, variance_floor

    @property
    def window(self) -> Window:
        shifts = range(-self.left_context, self.right_context + 1, self.input_period)
        return Window.partial(shifts, self.input_period)

    def on_frames(self, frames: Frames, mask: Mask) -> Array:
        options = self.log_count_features, self.output_stddevs, self.variance_floor
        return windows.pool_statistics_over_time(frames, *options)


def _checked_shifts(name: str, shifts: Sequence[int]) -> tuple[int, ...]:
    values = np.asarray(shifts)
    if values.ndim != 1 or values.dtype.kind != "i" or np.abs(values).max() > MAX_SHIFT:
        raise ValueError(f"{name} is {shifts!r}, expected whole numbers of up to {MAX_SHIFT}.")
    return tuple(values.tolist())
