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
from nnkit._core.lengths import Lengths
from nnkit.functional import LSTMOptions, LSTMSpec, LSTMStack, LSTMState, LSTMWeights
from nnkit.functional.lstm.cell import CellWatch
from nnkit.functional.lstm.stack import check_dropout, with_dtype, zero_state
from nnkit.functional.lstm.weights import Merge, blank_lstm
from nnkit.layers.component import PLAIN_UPDATE, checked_rngs
from nnkit.layers.layer import Layer
from nnkit.layers.module import Module
from nnkit.layers.plain_gradients import warn_if_rules_are_off
from nnkit.layers.preconditioners import (
    AffinePreconditioner,
    NaturalGradient,
    Preconditioned,
    chosen_options,
    options_of,
)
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
        in_features: The width of an input frame (PyTorch's `input_size`).
        hidden_features: The width of the cell (PyTorch's `hidden_size`, Kaldi's `cell-dim`).
        layers: How many layers are stacked.
        projection: The width that the output is projected to before it is fed back (PyTorch's
            `proj_size`). By default there is no projection.
        bidirectional: Give each layer a backward direction too.
        merge: How a layer's two directions are joined: `"concat"` or `"sum"`.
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
        custom_vjp: Use nnkit's faster backward pass. Turn it off for `jax.jvp` or second
            derivatives.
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

    Example:
        >>> import numpy as np
        >>> from flax import nnx
        >>> import nnkit
        >>> lstm = nnkit.LSTM(3, 8, bidirectional=True, rngs=nnx.Rngs(0))
        >>> y, state = lstm(np.ones((2, 5, 3)), lengths=np.array([5, 2]))
        >>> y.shape, state.h.shape
        ((2, 5, 16), (2, 2, 8))

        The second sequence has two frames, so the rest of its output is zero.

        >>> bool(y[1, 2:].any())
        False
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
        # All of them, whatever a subclass's constructor takes: edits spell the cell out from these.
        settings = {"natural_gradient": options_of(self.cells[0].gate_preconditioner)}
        return super().constructor_arguments() | vars(self.spec) | vars(self.options) | settings

    @classmethod
    def kaldi_blstm(
        cls, in_features: int, hidden_features: int, out_features: int, **options: Any
    ) -> Self:
        """Makes the bidirectional LSTM that Kaldi's nnet1 had in 2015.

        It has peepholes and a cell clip of 50, its directions are projected and summed, and its
        weights start within 0.02 of zero.

        Args:
            in_features: The width of an input frame.
            hidden_features: The width of each direction's cell.
            out_features: The width of each direction's projection, and so of the output.
            **options: More arguments for the constructor, which override those settings. They must
                include `rngs`.

        Returns:
            The new LSTM.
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
        """Makes an LSTM with the given weights, whose shapes give its sizes.

        Args:
            weights: An `LSTMWeights` for each direction of each layer, as in `nnkit.functional`.
            merge: How a layer's two directions are joined: `"concat"` or `"sum"`.
            **options: More arguments for the constructor, such as `dropout`. `rngs` defaults to
                `nnx.Rngs(0)`.

        Returns:
            The new LSTM.

        Raises:
            ValueError: If the shapes are not those of one stack of layers.
        """
        spec = LSTMSpec.of(weights, merge)
        param_dtype = jnp.result_type(float, weights[0][0].input_kernel)
        defaults = {"rngs": nnx.Rngs(zero_key()), "param_dtype": param_dtype, "init_scale": 0}
        lstm = cls(**dataclasses.asdict(spec), **(defaults | options))
        lstm.set_weights(weights)
        return lstm

    @classmethod
    def from_torch(cls, state_dict: Mapping[str, ArrayLike], **options: Any) -> Self:
        """Makes an LSTM with a copy of the weights of a `torch.nn.LSTM`.

        Args:
            state_dict: That module's `state_dict()`, or arrays under the same names.
            **options: More arguments for the constructor, such as `dropout`. `rngs` defaults to
                `nnx.Rngs(0)`.

        Returns:
            The new LSTM. Its inputs are `[batch, time, features]`, as with `batch_first=True`.

        Raises:
            ValueError: If the names or shapes are not those of a `torch.nn.LSTM`.
        """
        return cls.from_weights(functional.from_torch(state_dict), **options)

    def to_torch(self) -> dict[str, np.ndarray]:
        """Exports the weights for a `torch.nn.LSTM`.

        Returns:
            NumPy arrays, under the names of that module's state dict.

        Raises:
            ValueError: If this LSTM has something that PyTorch's lacks, such as peepholes, a cell
                clip, zoneout or summed directions.
        """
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
        """Overwrites the parameters, in place.

        Args:
            weights: An `LSTMWeights` for each direction of each layer, shaped like this LSTM's. If
                they have two biases and it has one, it gets their sum.

        Raises:
            ValueError: If they are of an LSTM with other sizes or parts.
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
        """The width of an output frame, with both directions if they are concatenated."""
        return self.spec.out_features

    @property
    def parameter_count(self) -> int:
        """The number of trained values."""
        return self.spec.parameter_count

    def __call__(
        self,
        x: Float[ArrayLike, "batch time features"],
        lengths: Lengths | None = None,
        state: LSTMState | None = None,
        *,
        key: PRNGKeyArray | None = None,
    ) -> tuple[Float[Array, "batch time output"], LSTMState]:
        """Runs the LSTM over whole sequences, or chunks of them.

        Args:
            x: Frames, `[batch, time, in_features]`. What is on padding does not matter, even NaN.
            lengths: The number of valid frames in each sequence, `[batch]`; by default all.
            state: The initial `h` and `c`, each `[layers * directions, batch, width]`; by default
                zeros. Between chunks, pass the returned state through `carry`.
            key: Seeds dropout and zoneout in training mode, instead of the module's own stream.

        Returns:
            The last layer's outputs, `[batch, time, out_features]` and zero on padding, and the
            state after each sequence's last valid step.

        Raises:
            ValueError: If an argument has the wrong shape.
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
        warn_if_rules_are_off(self, y)
        return y, state

    def step(
        self,
        x: Float[Array, "batch features"],
        state: LSTMState | None = None,
        *,
        key: PRNGKeyArray | None = None,
    ) -> tuple[Float[Array, "batch output"], LSTMState]:
        """Advances a forward-only LSTM by one frame, for streaming.

        Args:
            x: One frame of each sequence, `[batch, in_features]`.
            state: What the previous step returned; by default zeros.
            key: Seeds dropout and zoneout in training mode, instead of the module's own stream.

        Returns:
            The last layer's output, `[batch, out_features]`, and the new state.

        Raises:
            ValueError: If the LSTM is bidirectional, or an argument has the wrong shape.
        """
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
        warn_if_rules_are_off(self, y)
        return y, new_state

    def initial_state(self, batch: int, input_dtype: DTypeLike = jnp.float32) -> LSTMState:
        """Makes a zero state, with the shapes and types of the state that a call returns.

        Args:
            batch: The number of sequences.
            input_dtype: The type of the frames. Only float64 inputs need it.

        Returns:
            `h` and `c`, each `[layers * directions, batch, width]`.
        """
        return zero_state(self.spec, batch, with_dtype(self.options, self.weights, input_dtype))

    def carry(self, state: LSTMState, reset: ArrayLike | list[bool] | None = None) -> LSTMState:
        """Turns a chunk's final state into the next chunk's initial state.

        Args:
            state: What the call on the previous chunk returned.
            reset: `[batch]`, true for the rows that start a new sequence; by default none does.

        Returns:
            The state, with zeros for those rows and for every backward direction.
        """
        return functional.carry_state(state, reset, bidirectional=self.spec.bidirectional)

    def statistics(
        self,
        x: Float[ArrayLike, "batch time features"] | None = None,
        lengths: Lengths | None = None,
        state: LSTMState | None = None,
        *,
        loss: Callable[[Float[Array, "batch time output"]], Float[Array, ""]] | None = None,
    ) -> functional.LSTMStatistics:
        """Summarises the weights and, given frames, the activations and their derivatives.

        The LSTM runs as at inference.

        Args:
            x: Frames, `[batch, time, in_features]`. Without them only the weights are summarised.
            lengths: The number of valid frames in each sequence, `[batch]`; by default all.
            state: The initial state; by default zeros.
            loss: A scalar function of the outputs. With it, the derivatives are summarised too.

        Returns:
            The moments of each of those, by name.

        Raises:
            ValueError: If `loss` is given without `x`.
        """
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
