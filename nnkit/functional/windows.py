"""Maps that read several frames for each one that they give."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from nnkit.functional.affine_maps import affine, blocks, per_element_offset
from nnkit.functional.rows import sum_dtype

Sequences = Float[Array, "batch time features"]
MAX_ADDED_SHIFTS = 32
MAX_SHIFT = 100_000


class Window(NamedTuple):
    """Frame `t` reads the frames `t // period * period + shift`.

    Attributes:
        shifts: In ascending order.
        required: The frame is defined where the input starts by the first of these shifts, and
            lasts to the second. `None` if it always is.
        inside: Frames outside the sequence count as undefined, even if padding could give them.
        fixed: The frame is the shift itself, whatever `t` is.
    """

    shifts: Sequence[int] = (0,)
    required: tuple[int, int] | None = (0, 0)
    period: int = 1
    inside: bool = False
    fixed: bool = False

    @classmethod
    def whole(cls, shifts: Sequence[int], period: int = 1) -> "Window":
        """Needs all its frames."""
        return cls(tuple(sorted(shifts)), (min(shifts), max(shifts)), period)

    @classmethod
    def partial(cls, shifts: range, period: int) -> "Window":
        """Needs any one of its frames."""
        return cls(shifts, (shifts[-1], shifts[0]), period)

    @property
    def shift(self) -> int:
        return self.shifts[0]

    def needs(self, shift: int) -> bool:
        return self.required is not None and self.required[0] <= shift <= self.required[1]


class Frames(NamedTuple):
    """An input, as seen through a window from each output frame.

    Attributes:
        locate: Where in `data` each output frame's shift is.
        first: The first index that is defined for each `[batch, time]`, and likewise `stop`.
    """

    data: Float[Array, "batch size features"]
    window: Window
    locate: Callable[[int], Int[np.ndarray, " time"]]
    first: Any
    stop: Any

    def defined(self, shift: int) -> Any:
        index = self.locate(shift)[None]
        return ((self.first <= index) & (index < self.stop))[..., None]

    def at(self, shift: int) -> Sequences:
        """Zero where the frame is not defined."""
        frames = take(self.data, self.locate(shift))
        return frames if self.window.needs(shift) else jnp.where(self.defined(shift), frames, 0)

    def total(self) -> Sequences:
        """The sum over the window."""
        shifts = self.window.shifts
        frames = self._replace(data=self.data.astype(sum_dtype(self.data.dtype)))
        if len(shifts) <= MAX_ADDED_SHIFTS:
            return sum(map(frames.at, shifts[1:]), frames.at(shifts[0]))
        earliest, latest = self.locate(shifts[0])[None], self.locate(shifts[-1])[None]
        stride = int(self.locate(shifts[1])[0] - earliest[0, 0])
        low = earliest - jnp.minimum(earliest - self.first, 0) // stride * stride
        count = jnp.maximum((jnp.minimum(latest, self.stop - 1) - low) // stride + 1, 0)
        low, sums, total = jnp.broadcast_to(low, (len(self.data), low.shape[1])), frames.data, 0
        # In runs of 1, 2, 4... frames. The difference of two running sums would lose digits.
        for bit in range(min(len(shifts), self.data.shape[1]).bit_length()):
            used, reach = (count >> bit) & 1, stride << bit
            total += jnp.where(used[..., None] > 0, gather(sums, low), 0)
            low += used * reach
            sums += take(sums, np.arange(sums.shape[1]) + reach)
        return jnp.asarray(total)


def frames_of(x: Sequences, lengths: Any, window: Window) -> Frames:
    """A window on whole sequences, which are zero outside."""
    times = np.arange(x.shape[1]) // window.period * window.period
    return Frames(x, window._replace(required=None), lambda shift: times + shift, 0, lengths)


def take(data: Array, index: Int[np.ndarray, " taken"]) -> Array:
    """Frames at ascending indices, with zeros for those out of range."""
    before, after = int((index < 0).sum()), int((index >= data.shape[1]).sum())
    found = index[before : len(index) - after]
    steps = set(np.diff(found).tolist()) or {1}
    if not len(found):
        frames = data[:, :0]
    elif len(steps) == 1 and 0 not in steps:
        frames = lax.slice_in_dim(data, int(found[0]), int(found[-1]) + 1, steps.pop(), axis=1)
    else:
        frames = jnp.take(data, found, axis=1, mode="clip")
    return jnp.pad(frames, ((0, 0), (before, after), (0, 0))) if before or after else frames


def gather(data: Array, index: Int[Array, "batch taken"]) -> Array:
    """Each row's own frames, or the nearest for those out of range."""
    index = jnp.clip(index, 0, data.shape[1] - 1)
    return jnp.take_along_axis(data, index[..., None], axis=1, mode="promise_in_bounds")


def splice(frames: Frames, offsets: Sequence[int]) -> Sequences:
    """Frames side by side, the nearest in the sequence standing for any outside it."""
    shape = len(frames.data), len(frames.locate(0))

    def nearest(offset: int) -> Array:
        index = jnp.clip(frames.locate(offset)[None], frames.first, frames.stop - 1)
        return gather(frames.data, jnp.broadcast_to(index, shape))

    return jnp.concatenate([*map(nearest, offsets)], axis=-1)


def spliced_affine(
    offsets: Sequence[int],
    frames: Frames,
    kernel: Float[Array, "out_features offsets*in_features"],
    bias: Float[Array, " out_features"] | None = None,
    **options: Any,
) -> Sequences:
    """`affine` of the frames at `offsets`, side by side."""
    (_, size, features), outs = frames.data.shape, len(kernel)
    if outs >= features or size > 1.1 * len(frames.locate(0)):
        return affine(jnp.concatenate([*map(frames.at, offsets)], axis=-1), kernel, bias, **options)
    # The output is the narrower side, so it is the one to shift.
    # Each kernel row becomes one row for each offset, which moves no weights.
    mixed = affine(frames.data, kernel.reshape(-1, features), **options)
    parts = jnp.unstack(blocks(mixed, len(offsets)), axis=-1)
    y: Any = sum(frames._replace(data=part).at(n) for part, n in zip(parts, offsets, strict=True))
    return y if bias is None else per_element_offset(y, bias.astype(parts[0].dtype))


def time_height_convolution(
    frames: Frames,
    kernel: Float[Array, "filters_out offsets*filters_in"],
    offsets: Sequence[tuple[int, int]],
    height_out: int,
    height_subsample: int = 1,
    precision: lax.PrecisionLike = None,
) -> Float[Array, "batch time height_out filters_out"]:
    """A frame is `[height, filters_in]`, and zero beyond that. An offset is (time, height)."""
    times, heights = (sorted(set(each)) for each in zip(*offsets, strict=True))
    filters = kernel.shape[1] // len(offsets)
    dilation = math.gcd(*(height - heights[0] for height in heights)) or 1
    places = [((h - heights[0]) // dilation, times.index(t)) for t, h in offsets]
    dense = jnp.zeros((max(places)[0] + 1, len(times), filters, len(kernel)), kernel.dtype)
    dense = dense.at[tuple(np.transpose(places))].set(kernel.T.reshape(len(offsets), filters, -1))
    x = jnp.concatenate([blocks(frames.at(time), filters) for time in times], axis=-1)
    beyond = (height_out - 1) * height_subsample + heights[-1] + 1 - x.shape[2]
    padded = lax.pad(
        x, jnp.zeros((), x.dtype), [(0, 0, 0)] * 2 + [(-heights[0], beyond, 0), (0, 0, 0)]
    )
    y = lax.conv_general_dilated(
        padded.reshape(-1, *padded.shape[2:]).astype(kernel.dtype),
        dense.reshape(len(dense), -1, len(kernel)),
        (height_subsample,),
        "VALID",
        rhs_dilation=(dilation,),
        dimension_numbers=("NWC", "WIO", "NWC"),
        precision=precision,
    )
    return y.reshape(*x.shape[:2], height_out, len(kernel))


def restricted_attention(
    frames: Frames,
    heads: int,
    key_features: int,
    value_features: int,
    key_scale: float,
    output_context: bool = True,
) -> Sequences:
    """Povey et al., 2018. A head's input is its key, value and query, and a score per shift."""
    size, ends = (
        frames.data.shape[2] // heads,
        np.cumsum([key_features, value_features, key_features]),
    )
    keys, values, _, _ = zip(
        *(
            jnp.split(blocks(frames.at(shift), size), ends, axis=-1)
            for shift in frames.window.shifts
        ),
        strict=True,
    )
    *_, query, scores = jnp.split(blocks(frames.at(0), size), ends, axis=-1)
    scores += key_scale * jnp.stack([(query * key).sum(axis=-1) for key in keys], axis=-1)
    weights = jax.nn.softmax(scores)
    mixed = jnp.asarray(sum(weights[..., n, None] * value for n, value in enumerate(values)))
    y = jnp.concatenate([mixed, weights], axis=-1) if output_context else mixed
    return y.reshape(*y.shape[:2], -1)


def extract_statistics(frames: Frames, include_variance: bool = True) -> Sequences:
    """The window's count, sum and, if asked, sum of squares."""
    x = frames.data.astype(sum_dtype(frames.data.dtype))
    parts = [jnp.ones_like(x[..., :1]), x, *([jnp.square(x)] if include_variance else [])]
    return frames._replace(data=jnp.concatenate(parts, axis=-1)).total()


def pool_statistics_over_time(
    frames: Frames, log_counts: int = 0, deviations: bool = False, variance_floor: float = 1e-10
) -> Sequences:
    """Turns the window's `extract_statistics` into copies of the log count, and means.

    With `deviations`, the mean squares become those.
    """
    total = frames.total()
    count = lax.stop_gradient(jnp.where(total[..., :1] > 0, total[..., :1], 1))
    parts = [jnp.repeat(jnp.log(count), log_counts, axis=-1), total[..., 1:] / count]
    if deviations:
        mean, squares = jnp.split(parts.pop(), 2, axis=-1)
        parts += [mean, jnp.sqrt(jnp.maximum(squares - jnp.square(mean), variance_floor))]
    return jnp.concatenate(parts, axis=-1)
