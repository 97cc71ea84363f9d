"""Finds, by trying it, a call of a user's encoder whose result does not depend on padding."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from nnkit.functional.sequences import zero_padding
from nnkit.graph.build.encoder_calls import (
    Arguments,
    Call,
    OutputError,
    named_arguments,
    other_arguments,
)
from nnkit.graph.build.probing import NUDGE, StandIn, differs, probed

# Most strides divide it.
PROBE_FRAMES = 48

MASK_ADVICE = (
    "Its mask is a boolean [batch, time], true on valid frames, as nnkit's layers take it. Pass "
    "mask[:, None, None, :] to nnx.MultiHeadAttention, and mask[..., None] to nnx.BatchNorm or "
    "to multiply frames"
)
_LEAKS = (
    "lets padding change its output, so an utterance's result would depend on its batch. It has "
    "to take `lengths` or `mask`, keep padding out of attention, recurrences and statistics, and "
    f"set it to zero before each convolution. {MASK_ADVICE}. "
    "Transducer(..., check_modules=False) runs it as it is"
)
_LENGTHS_ADVICE = "It has to take a parameter `lengths`, and return each sequence's valid steps"


class _Run(NamedTuple):
    frames: np.ndarray
    lengths: np.ndarray

    def valid(self, lengths: np.ndarray) -> np.ndarray:
        return np.concatenate([row[:n] for row, n in zip(self.frames, lengths, strict=True)])


def verified_call(encoder: Any, x: Array | np.ndarray) -> Call | None:
    """It is `None` if the encoder runs on no made-up batch.

    Raises:
        OutputError: No call gives the right result.
    """
    time = x.shape[1]
    # An encoder may have a longest, a shortest or a fixed number of frames.
    for axes in (PROBE_FRAMES, 2 * PROBE_FRAMES), (time // 2, time), (time, time):
        if axes[0] > 1 and (found := probed(_choose, encoder, x.shape[2:], x.dtype, *axes)):
            if isinstance(found, str):
                raise OutputError(found)
            return found
    return None


def _choose(stand_in: StandIn, *settings: Any) -> Call | str | None:
    """The call, or else the fault, or nothing if no call ran."""
    probe, encoder = _EncoderProbe(stand_in, *settings), stand_in.module()
    named, faults = named_arguments(encoder), []
    for arguments in named:
        if isinstance(found := probe.outcome(arguments), Call):
            return found
        faults += [(arguments, found)] if found else []
    for arguments in other_arguments(encoder):
        found = probe.outcome(arguments)
        if isinstance(found, Call) and probe.depends_on(arguments):
            return found
        # A parameter that makes no difference is not the one that was meant.
        if isinstance(found, str) and not faults:
            faults.append((arguments, found))
    if not faults:
        # Its real call might run, by a chance broadcast, if there are as many sequences as frames.
        if "mask" in dict(named[0]) and probe.outcome(()):
            return f"fails on its mask ({probe.failures[0]}). {MASK_ADVICE}"
        return None
    arguments, fault = faults[0]
    if fault == _LEAKS:
        for guess in stand_in.with_causal_masks():
            if isinstance(found := replace(probe, stand_in=guess).outcome(arguments), Call):
                return found
    return fault


@dataclass(frozen=True)
class _EncoderProbe:
    """Runs the same sequences on a `short` and on a `long` time axis."""

    stand_in: StandIn
    frame_shape: tuple[int, ...]
    dtype: np.dtype
    short: int
    long: int
    failures: list[str] = field(default_factory=list)

    def outcome(self, arguments: Arguments) -> Call | str | None:
        call = Call(arguments)
        try:
            if fault := self._fault(call, self.short):
                return fault
        except OutputError as error:
            return str(error)
        except Exception as error:
            self.failures.append(f"{type(error).__name__}: {error}")
            return None
        if self.short == self.long:
            return call
        try:
            if not self._fault(call, self.short - 1):
                return call
        except Exception:
            return call
        # A strided layer's "same" padding moves its windows with the remainder of the time axis.
        lengths = self._lengths(self.short)
        steps = [self._run(call, lengths, time).frames.shape[1] for time in (self.short, self.long)]
        stride = round((self.long - self.short) / max(steps[1] - steps[0], 1))
        call = Call(arguments, max(stride, 1))
        return self._fault(call, self.short - 1) or call

    def depends_on(self, arguments: Arguments) -> bool:
        """Whether it goes wrong when told that there is no padding."""
        unpadded = tuple(
            (name, lambda lengths, x, form=form: form(jnp.full_like(lengths, x.shape[1]), x))
            for name, form in arguments
        )
        return isinstance(self.outcome(unpadded), str)

    def _fault(self, call: Call, time: int) -> str | None:
        lengths = self._lengths(time)
        tight, padded = self._run(call, lengths, time), self._run(call, lengths, self.long)
        steps, axis = tight.lengths, tight.frames.shape[1]
        if not axis:
            raise ValueError("The sequences are too short for this encoder.")
        given = f"for sequences of {lengths.tolist()} frames it returned lengths {steps.tolist()}"
        if (steps != padded.lengths).any() or (axis > 3 and (steps == axis).all()):
            return f"counts padding as frames: {given}. {_LENGTHS_ADVICE}"
        if steps.max() > axis:
            return f"returns too great lengths: {given}, and {axis} steps. {_LENGTHS_ADVICE}"
        nudged = self._run(call, lengths, time, scale=NUDGE, seed=1)
        if differs(*(each.valid(steps) for each in (padded, tight, nudged))):
            return _LEAKS
        if 3 * steps[0] < 2 * axis:
            late = np.where(np.arange(time) < 2 * time // 3, 1, 2)
            moved = self._run(call, lengths, time, scale=late).frames[0] != tight.frames[0]
            if moved.any() and not moved[: steps[0]].any():
                return f"returns too small lengths: {given}, and {axis} steps. {_LENGTHS_ADVICE}"
        return None

    def _lengths(self, time: int) -> np.ndarray:
        # A batch as long as another axis would let a mask broadcast the wrong way.
        batch = next(size for size in range(3, 9) if size not in (time, self.long))
        shorter = min(2 * self.short // 3 | 1, time), self.short // 2
        return np.resize(np.array([time, *shorter], np.int32), batch)

    def _run(
        self, call: Call, lengths: np.ndarray, time: int, scale: Any = 1, seed: int = 0
    ) -> _Run:
        shape = len(lengths), self.long, *self.frame_shape
        x = np.random.default_rng(0).uniform(0.1, 2, shape)[:, :time]
        if jnp.issubdtype(self.dtype, jnp.floating):
            x = x * np.reshape(scale, (-1, *[1] * len(self.frame_shape)))
        counts = jnp.asarray(lengths)
        x = zero_padding(np.asarray(x, self.dtype), counts)
        frames, steps = call(self.stand_in.module(seed), x, counts, jax.random.key(seed))
        return _Run(np.asarray(frames), np.maximum(np.asarray(steps), 0))
