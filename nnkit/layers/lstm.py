"""The LSTM as a Flax NNX module."""

import dataclasses
from collections.abc import Callable, Mapping
from operator import attrgetter
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.core import Tracer
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float, PRNGKeyArray

from nnkit import functional
from nnkit._core.host import on_device, zero_key
from nnkit.functional import LSTMOptions, LSTMSpec, LSTMStack, LSTMState, LSTMWeights
from nnkit.functional.lstm.cell import CellWatch
from nnkit.functional.lstm.stack import check_dropout, with_dtype, zero_state
from nnkit.functional.lstm.weights import Merge, blank_lstm
from nnkit.functional.sequences import Lengths
from nnkit.layers.component import PLAIN_UPDATE, checked_rngs
from nnkit.layers.layer import Layer
from nnkit.layers.module import Module
from nnkit.layers.preconditioners import (
    AffinePreconditioner,
    NaturalGradient,
    Preconditioned,
    chosen_options,
    options_of,
)
from nnkit.layers.reminder import remind_of_rules
from nnkit.optim import UpdateOptions

_WEIGHTS_OF = attrgetter(*LSTMWeights._fields)


class LSTMCellParameters(Module, Preconditioned):
    """One direction of one layer: an `nnx.Param`, or `None`, for each field of `LSTMWeights`."""

    def __init__(
        self, weights: LSTMWeights, natural_gradient: NaturalGradient | None, update: UpdateOptions
    ):
        for name, weight in weights._asdict().items():
            setattr(self, name, None if weight is None else nnx.Param(weight))
        self.update = update
        self._affine_bias = weights.total_bias is not None and weights.norm_scales is None
        self.gate_preconditioner = natural_gradient and AffinePreconditioner(
            [weights.input_kernel, weights.recurrent_kernel], self._affine_bias, natural_gradient
        )
        self.projection_preconditioner = (
            None
            if natural_gradient is None or weights.projection is None
            else AffinePreconditioner([weights.projection], False, natural_gradient)
        )

    def active_hook(self) -> CellWatch | None:
        gates = self.gate_preconditioner and self.gate_preconditioner.active_hook()
        projection = self.projection_preconditioner and self.projection_preconditioner.active_hook()
        return gates and CellWatch(gates, projection)

    def precondition(self) -> None:
        parameters = vars(self)
        if self.gate_preconditioner is not None:
            biases = [parameters[name] for name in ("bias", "recurrent_bias") if self._affine_bias]
            # Two biases have the same gradient, before and after.
            first, *others = [bias for bias in biases if bias is not None] or [None]
            kernels = [parameters["input_kernel"], parameters["recurrent_kernel"]]
            self.gate_preconditioner.apply(kernels, first)
            for other in others:
                other.set_value(first[...])
        if self.projection_preconditioner is not None:
            self.projection_preconditioner.apply([parameters["projection"]], None)

    @property
    def weights(self) -> LSTMWeights:
        values = [each if each is None else _value(each) for each in _WEIGHTS_OF(self)]
        return LSTMWeights._make(values)


def _value(parameter: nnx.Param) -> Array:
    """`get_value`, whose checks would take as long as a small cell's step."""
    value = parameter.get_raw_value()
    concrete = isinstance(value, jax.Array) and not isinstance(value, Tracer)
    plain = type(parameter) is nnx.Param and not parameter.has_metadata("on_get_value")
    return value if concrete and plain else parameter.get_value()


class LSTM(Layer):
    """A stacked, optionally projected and bidirectional LSTM: PyTorch's, cuDNN's or Kaldi's.

    Like any NNX module it starts in training mode; `eval()` turns off dropout and random zoneout.

    Args:
        in_features: The width of a frame.
        hidden_features: The width of the cell.
        layers: How many layers are stacked.
        projection: The width that the output is projected to before it is fed back.
        bidirectional: Give each layer a backward direction too.
        merge: Whether to concatenate or sum a layer's directions.
        peepholes: Let the three sigmoid gates see the cell.
        cell_clip: Bounds the cell to this magnitude. Gradients pass straight through.
        diff_clip: Bounds each derivative of the four gates' sums at every step, like nnet1's
            `<DiffClip>`.
        cell_diff_clip: Bounds each derivative of the cell, like nnet1's `<CellDiffClip>`.
        dropout: The chance of dropping each input of every layer but the first.
        bias: Give the gates a bias.
        recurrent_bias: Give them PyTorch's and cuDNN's second bias too.
        layer_norm: Normalise each gate before its bias, and the cell before its tanh.
        zoneout: The chance that a unit of `h` or `c` keeps its previous value.
        remat: Recompute the gates in the backward pass instead of storing them.
        custom_vjp: Use the tuned loop. Turn it off for `jax.jvp` or second derivatives.
        natural_gradient: Precondition the gradients under `nnkit.value_and_grad`: `True` for
            Kaldi's settings, or a `NaturalGradient`.
        update: How `nnkit.optim.kaldi_sgd` treats each direction of each layer.
        init_scale: Weights start uniform in `[-init_scale, init_scale]`; by default the scale is
            PyTorch's `hidden_features ** -0.5`.
        dtype: The type of matrix products' operands and of the outputs; by default that of the
            inputs and weights. Sums and the state are at least float32.
        param_dtype: The type of the weights.
        precision: The precision of matrix products, as in `jax.lax.dot`.
        rngs: Supplies the `params` stream, and `dropout` if dropout or zoneout is on.
    """

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        *,
        layers: int = 1,
        projection: int | None = None,
        bidirectional: bool = False,
        merge: Merge = "concat",
        peepholes: bool = False,
        cell_clip: float | None = None,
        diff_clip: float | None = None,
        cell_diff_clip: float | None = None,
        dropout: float = 0.0,
        bias: bool = True,
        recurrent_bias: bool = False,
        layer_norm: bool = False,
        zoneout: float = 0.0,
        remat: bool = False,
        custom_vjp: bool = True,
        natural_gradient: NaturalGradient | bool = False,
        update: UpdateOptions = PLAIN_UPDATE,
        init_scale: float | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: jax.lax.PrecisionLike = None,
        rngs: nnx.Rngs,
    ):
        check_dropout(dropout)
        self.spec = LSTMSpec(
            in_features,
            hidden_features,
            layers=layers,
            projection=projection,
            bidirectional=bidirectional,
            merge=merge,
            peepholes=peepholes,
            bias=bias,
            recurrent_bias=recurrent_bias,
            layer_norm=layer_norm,
        )
        self.options = LSTMOptions(
            cell_clip=cell_clip,
            diff_clip=diff_clip,
            cell_diff_clip=cell_diff_clip,
            zoneout=zoneout,
            dtype=dtype,
            precision=precision,
            remat=remat,
            custom_vjp=custom_vjp,
        )
        self.dropout = dropout
        self.deterministic = False
        checked_rngs(rngs)
        if init_scale == 0:
            stack = blank_lstm(self.spec, param_dtype)
        else:
            key = rngs.params()
            stack = functional.init_lstm(key, self.spec, scale=init_scale, dtype=param_dtype)
        settings = chosen_options(natural_gradient, NaturalGradient())
        self.cells = nnx.List(
            [LSTMCellParameters(cell, settings, update) for layer in stack for cell in layer]
        )
        self.rngs = rngs.dropout.fork() if dropout or zoneout else None

    def constructor_arguments(self) -> dict[str, Any]:
        settings = {"natural_gradient": options_of(self.cells[0].gate_preconditioner)}
        return super().constructor_arguments() | vars(self.spec) | vars(self.options) | settings

    @classmethod
    def kaldi_blstm(
        cls, in_features: int, hidden_features: int, out_features: int, **options: Any
    ) -> Self:
        """The 2015 Kaldi BLSTM: peepholes, a cell clip of 50, and projected directions summed.

        `options`, which must include `rngs`, go to the constructor and override those settings.
        """
        settings: dict[str, Any] = {
            "projection": out_features,
            "bidirectional": True,
            "merge": "sum",
            "peepholes": True,
            "cell_clip": 50.0,
            "init_scale": 0.02,
        }
        return cls(in_features, hidden_features, **(settings | options))

    @classmethod
    def from_weights(cls, weights: LSTMStack, *, merge: Merge = "concat", **options: Any) -> Self:
        """Wraps existing weights, whose shapes give the sizes.

        `options`, such as `dropout`, go to the constructor. `rngs` defaults to `nnx.Rngs(0)`.
        """
        spec = LSTMSpec.of(weights, merge)
        param_dtype = jnp.result_type(float, weights[0][0].input_kernel)
        defaults = {"rngs": nnx.Rngs(zero_key()), "param_dtype": param_dtype, "init_scale": 0}
        lstm = cls(**dataclasses.asdict(spec), **(defaults | options))
        lstm.set_weights(weights)
        return lstm

    @classmethod
    def from_torch(cls, state_dict: Mapping[str, ArrayLike], **options: Any) -> Self:
        """Copies a `torch.nn.LSTM`, given its state dict. See `from_weights` for `options`."""
        return cls.from_weights(functional.from_torch(state_dict), **options)

    def to_torch(self) -> dict[str, np.ndarray]:
        """The weights under `torch.nn.LSTM`'s names. Refuses a model that PyTorch cannot run."""
        for name in ("cell_clip", "zoneout"):
            if getattr(self.options, name):
                raise ValueError(
                    f"torch.nn.LSTM has no {name}, so it would give other outputs. For the weights "
                    "regardless, call nnkit.functional.to_torch(lstm.weights)."
                )
        if self.spec.bidirectional and self.spec.merge == "sum":
            raise ValueError("torch.nn.LSTM has no summed directions.")
        return functional.to_torch(self.weights)

    @property
    def weights(self) -> LSTMStack:
        """The weights by layer and direction, as `nnkit.functional` takes them."""
        cells, directions = [cell.weights for cell in self.cells], self.spec.directions
        return [cells[start : start + directions] for start in range(0, len(cells), directions)]

    def set_weights(self, weights: LSTMStack) -> None:
        """Overwrites the parameters with `weights`, which must have the same shapes.

        If this LSTM has one bias and `weights` have two, it gets their sum.
        """
        found = LSTMSpec.of(weights, self.spec.merge)
        if found.recurrent_bias and not self.spec.recurrent_bias:
            weights = [
                [cell._replace(bias=cell.total_bias, recurrent_bias=None) for cell in layer]
                for layer in weights
            ]
            found = LSTMSpec.of(weights, self.spec.merge)
        for name, expected in dataclasses.asdict(self.spec).items():
            if getattr(found, name) != expected:
                raise ValueError(
                    f"weights have {name}={getattr(found, name)}, expected {expected}."
                )
        new_cells = (cell for layer in weights for cell in layer)
        for cell, new in zip(self.cells, new_cells, strict=True):
            for name, weight in new._asdict().items():
                if weight is not None:
                    parameter = getattr(cell, name)
                    parameter.set_value(on_device(weight, parameter.dtype))

    @property
    def out_features(self) -> int:
        return self.spec.out_features

    @property
    def parameter_count(self) -> int:
        return self.spec.parameter_count

    def __call__(
        self,
        x: Float[ArrayLike, "batch time features"],
        lengths: Lengths | None = None,
        state: LSTMState | None = None,
        *,
        key: PRNGKeyArray | None = None,
    ) -> tuple[Float[Array, "batch time output"], LSTMState]:
        """Runs whole sequences, or chunks of them.

        Args:
            x: Frames. What is on padding does not matter, even NaN.
            lengths: Valid frames per sequence; all of them by default.
            state: `[layers * directions, batch, width]`; zeros by default. Between chunks, pass
                the returned state through `carry`.
            key: Seeds dropout and zoneout in training mode, instead of the module's own stream.

        Returns:
            The last layer's outputs, zero on padding, and the state after the last valid step.
        """
        y, state = functional.stacked_lstm(
            self.weights,
            x,
            lengths,
            state,
            merge=self.spec.merge,
            dropout=self.dropout,
            key=self._training_key(key),
            options=self.options,
            watches=self._active_hooks(),
        )
        remind_of_rules(self, y)
        return y, state

    def step(
        self,
        x: Float[Array, "batch features"],
        state: LSTMState | None = None,
        *,
        key: PRNGKeyArray | None = None,
    ) -> tuple[Float[Array, "batch output"], LSTMState]:
        """Advances a forward-only LSTM by one frame, for streaming."""
        key = self._training_key(key)
        y, new_state = functional.stacked_lstm_step(
            self.weights,
            x,
            state,
            dropout=self.dropout,
            key=key,
            options=self.options,
            watches=self._active_hooks(),
        )
        remind_of_rules(self, y)
        return y, new_state

    def initial_state(self, batch: int, input_dtype: DTypeLike = jnp.float32) -> LSTMState:
        """Zeros, like the state that a call returns. Only float64 inputs need `input_dtype`."""
        return zero_state(self.spec, batch, with_dtype(self.options, self.weights, input_dtype))

    def carry(self, state: LSTMState, reset: ArrayLike | list[bool] | None = None) -> LSTMState:
        """The next chunk's initial state: zeros for backward directions and `reset` streams."""
        return functional.carry_state(state, reset, bidirectional=self.spec.bidirectional)

    def statistics(
        self,
        x: Float[ArrayLike, "batch time features"] | None = None,
        lengths: Lengths | None = None,
        state: LSTMState | None = None,
        *,
        loss: Callable[[Float[Array, "batch time output"]], Float[Array, ""]] | None = None,
    ) -> functional.LSTMStatistics:
        """Moments of the weights; with `x`, of the gates; with `loss(y)`, of the derivatives."""
        return functional.lstm_statistics(
            self.weights, x, lengths, state, loss=loss, merge=self.spec.merge, options=self.options
        )

    def set_view(self, deterministic: bool | None = None) -> None:
        """Lets `nnx.view` choose the mode.

        Args:
            deterministic: Turns off dropout and random zoneout.
        """
        if deterministic is not None:
            self.deterministic = deterministic

    def _active_hooks(self) -> list[CellWatch] | None:
        return [hook for cell in self.cells if (hook := cell.active_hook())] or None

    def _training_key(self, key: PRNGKeyArray | None) -> PRNGKeyArray | None:
        if self.deterministic or not (self.dropout or self.options.zoneout):
            return None
        if key is not None:
            return key
        if self.rngs is None:
            raise ValueError(
                "This LSTM was built without dropout or zoneout; pass key= to use them."
            )
        return self.rngs()
