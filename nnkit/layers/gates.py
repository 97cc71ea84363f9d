"""The gated cores of Kaldi's LSTM and GRU layers. A network supplies the products and delays."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array

from nnkit._core.checks import check_range, check_size
from nnkit.functional import (
    FisherOptions,
    LSTMOptions,
    RepairOptions,
    affine,
    per_element_scale,
    watch_affine,
)
from nnkit.functional.lstm.cell import CellVectors, gated
from nnkit.functional.rows import Mask
from nnkit.layers.component import PLAIN_UPDATE, Component, Place, normal
from nnkit.layers.preconditioners import (
    AffinePreconditioner,
    NaturalGradient,
    Preconditioned,
    chosen_options,
    options_of,
    precondition_vector,
    vector_preconditioner,
    with_vector_hook,
)
from nnkit.layers.rules import SelfRepair
from nnkit.optim import UpdateOptions

LSTM_ACTIVATIONS = "input_gate", "forget_gate", "candidate", "output_gate", "cell_tanh"
_SCALED_GATES = "input_gate", "forget_gate", "output_gate"


class LstmNonlinearity(Component, Preconditioned):
    """The gates and cell update of one LSTM step, as in Kaldi's LstmNonlinearityComponent.

    An input frame has five blocks of `cell_features`: the matrix products for the input gate,
    forget gate, candidate and output gate, and then the old cell. An output frame has the new cell
    and the gated output. Its only weights are the three peepholes. For a whole LSTM, use
    `nnkit.LSTM`.

    Args:
        cell_features: The width of the cell (Kaldi's `cell-dim`).
        use_dropout: Take three more inputs, as from `DropoutMask`, which scale the input, forget
            and output gates.
        param_stddev: The deviation of the peepholes' normal initial values.
        sigmoid_threshold: A gate's unit is repaired while its mean slope is below this.
        tanh_threshold: The same for the units of the two tanh functions.
        self_repair_scale: The strength of self-repair, as in `Sigmoid`; 0 turns it off.
        natural_gradient: Whether `nnkit.value_and_grad` preconditions the gradient: `True` for
            Kaldi's settings, `False`, or a `nnkit.functional.FisherOptions`.
        update: The component's learning-rate factor, max-change and other settings for
            `nnkit.optim.kaldi_sgd`.
        param_dtype: The type of the weights.
        rngs: Supplies the `params` stream that draws the weights. It may be `None` if they start
            with a deviation of 0.
    """

    default_natural_gradient = FisherOptions(20, update_period=2, num_samples_history=1000.0)

    def __init__(
        self,
        cell_features: int,
        *,
        use_dropout: bool = False,
        param_stddev: float = 1.0,
        sigmoid_threshold: float = 0.05,
        tanh_threshold: float = 0.2,
        self_repair_scale: float = 1e-5,
        natural_gradient: FisherOptions | bool = True,
        update: UpdateOptions = PLAIN_UPDATE,
        param_dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs | None = None,
    ):
        check_size("cell_features", cell_features)
        super().__init__(5 * cell_features + 3 * use_dropout, 2 * cell_features)
        self.cell_features, self.use_dropout, self.update = cell_features, use_dropout, update
        self.sigmoid_threshold, self.tanh_threshold = sigmoid_threshold, tanh_threshold
        self.self_repair_scale = self_repair_scale
        self.peepholes = nnx.Param(
            normal("param_stddev", (3, cell_features), 0.0, param_stddev, param_dtype, rngs)
        )
        sigmoid = RepairOptions("sigmoid", self_repair_scale, sigmoid_threshold)
        tanh = RepairOptions("tanh", self_repair_scale, tanh_threshold)
        self.repairs = nnx.List(
            SelfRepair(cell_features, sigmoid if name in _SCALED_GATES else tanh)
            for name in LSTM_ACTIVATIONS
        )
        self.preconditioner = vector_preconditioner(
            self.peepholes, natural_gradient, self.default_natural_gradient
        )

    def _derived_arguments(self) -> dict[str, Any]:
        return {"natural_gradient": options_of(self.preconditioner)}

    def forward(self, x: Array, mask: Mask) -> Array:
        columns, mask = x.reshape(-1, self.in_features).T, None if mask is None else mask.ravel()
        return self.on_columns(columns, mask, None).T.reshape(*x.shape[:-1], self.out_features)

    def on_columns(self, x: Array, mask: Mask, place: Place | None) -> Array:
        *products, cell, scales = jnp.split(x, self.cell_features * np.arange(1, 6))

        def hook(name: str, function: Callable[[Array], Array], value: Array) -> Array:
            repair = (
                self.repairs[LSTM_ACTIVATIONS.index(name)] if name in LSTM_ACTIVATIONS else None
            )
            if repair is None or repair.hook is None:
                value = function(value)
            else:
                value = repair.activate_columns(value, mask)
            if self.use_dropout and name in _SCALED_GATES:
                value *= scales[_SCALED_GATES.index(name)][None]
            return value

        vectors = CellVectors(None, list(self.peepholes[...][..., None]), None, None)
        hidden, cell = gated(vectors, products, cell, LSTMOptions(), hook)
        return jnp.concatenate([cell, hidden])

    def precondition(self) -> None:
        if self.preconditioner is not None:
            self.peepholes.set_value(self.preconditioner.apply_to_own_rows(self.peepholes[...]))


class _Gru(Component, Preconditioned):
    """Gives the candidate `h`, and the new cell `(1 - z) * h + z * c`."""

    def __init__(self, in_features: int, cell: int, threshold: float, scale: float):
        super().__init__(in_features, 2 * cell)
        self.cell_features, self.self_repair_threshold = cell, threshold
        self.self_repair_scale = scale
        self.repair = SelfRepair(cell, RepairOptions("tanh", scale, threshold))

    def _mixed(self, total: Array, z: Array, cell: Array, mask: Mask) -> Array:
        h = self.repair.activate(total, mask)
        return jnp.concatenate([h, h + z * (cell - h)], axis=-1)


class GruNonlinearity(_Gru):
    """The cell update of one GRU step, as in Kaldi's GruNonlinearityComponent.

    An input frame has the update gate `z`, the reset gate `r`, the input's product `h_part`, the
    old cell `c` and, if the GRU is projected, the projected cell `s`. Otherwise `s` is `c`. An
    output frame has `h = tanh(h_part + kernel @ (r * s))` and the new cell `(1 - z) * h + z * c`.

    Args:
        cell_features: The width of `z`, `h_part` and `c` (Kaldi's `cell-dim`).
        recurrent_features: The width of `r` and `s` (Kaldi's `recurrent-dim`). By default it is
            `cell_features`, which means no projection.
        param_stddev: The deviation of the kernel's normal initial values; by default
            `cell_features ** -0.5`.
        self_repair_threshold: A unit of `h` is repaired while its mean slope is below this.
        self_repair_scale: The strength of self-repair, as in `Tanh`; 0 turns it off.
        natural_gradient: Whether `nnkit.value_and_grad` preconditions the gradient: `True` for
            Kaldi's settings, `False`, or a `NaturalGradient`.
        update: The component's learning-rate factor, max-change and other settings for
            `nnkit.optim.kaldi_sgd`.
        param_dtype: The type of the weights.
        rngs: Supplies the `params` stream that draws the weights. It may be `None` if they start
            with a deviation of 0.
    """

    default_natural_gradient = NaturalGradient(rank_in=20, rank_out=80)

    def __init__(
        self,
        cell_features: int,
        *,
        recurrent_features: int | None = None,
        param_stddev: float | None = None,
        self_repair_threshold: float = 0.2,
        self_repair_scale: float = 1e-5,
        natural_gradient: NaturalGradient | bool = True,
        update: UpdateOptions = PLAIN_UPDATE,
        param_dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs | None = None,
    ):
        check_size("cell_features", cell := cell_features)
        width = cell if recurrent_features is None else recurrent_features
        check_range("recurrent_features", width, 1, cell)
        ins = 3 * cell + width + (width if width < cell else 0)
        super().__init__(ins, cell, self_repair_threshold, self_repair_scale)
        self.recurrent_features, self.update = width, update
        stddev = cell**-0.5 if param_stddev is None else param_stddev
        self.kernel = nnx.Param(normal("param_stddev", (cell, width), 0, stddev, param_dtype, rngs))
        settings = chosen_options(natural_gradient, self.default_natural_gradient)
        self.preconditioner = settings and AffinePreconditioner([self.kernel[...]], False, settings)

    def _derived_arguments(self) -> dict[str, Any]:
        return {"natural_gradient": options_of(self.preconditioner)}

    def forward(self, x: Array, mask: Mask) -> Array:
        cell, width = self.cell_features, self.recurrent_features
        z, r, h_part, c, _ = jnp.split(x, np.cumsum([cell, width, cell, cell]), axis=-1)
        reset = r * x[..., -width:]
        product = affine(reset, self.kernel[...])
        if hook := self.preconditioner and self.preconditioner.active_hook():
            product = watch_affine(reset, product, mask, hook)
        return self._mixed(h_part + product, z, c, mask)

    def precondition(self) -> None:
        if self.preconditioner is not None:
            self.preconditioner.apply([self.kernel], None)


class OutputGruNonlinearity(_Gru):
    """The cell update of an output-gated GRU, as in Kaldi's OutputGruNonlinearityComponent.

    An input frame has the update gate `z`, the input's product `h_part` and the old cell `c`. An
    output frame has `h = tanh(h_part + scales * c)` and the new cell `(1 - z) * h + z * c`.

    Args:
        cell_features: The width of each of those parts (Kaldi's `cell-dim`).
        param_mean: The mean of the normal initial values of `scales`.
        param_stddev: Their standard deviation.
        self_repair_threshold: A unit of `h` is repaired while its mean slope is below this.
        self_repair_scale: The strength of self-repair, as in `Tanh`; 0 turns it off.
        natural_gradient: Whether `nnkit.value_and_grad` preconditions the gradient: `True` for
            Kaldi's settings, `False`, or a `nnkit.functional.FisherOptions`.
        update: The component's learning-rate factor, max-change and other settings for
            `nnkit.optim.kaldi_sgd`.
        param_dtype: The type of the weights.
        rngs: Supplies the `params` stream that draws the weights. It may be `None` if they start
            with a deviation of 0.
    """

    default_natural_gradient = FisherOptions(8, update_period=10)

    def __init__(
        self,
        cell_features: int,
        *,
        param_mean: float = 0.0,
        param_stddev: float = 1.0,
        self_repair_threshold: float = 0.2,
        self_repair_scale: float = 1e-5,
        natural_gradient: FisherOptions | bool = True,
        update: UpdateOptions = PLAIN_UPDATE,
        param_dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs | None = None,
    ):
        check_size("cell_features", cell := cell_features)
        super().__init__(3 * cell, cell, self_repair_threshold, self_repair_scale)
        scales = normal("param_stddev", (cell,), param_mean, param_stddev, param_dtype, rngs)
        self.scales, self.update = nnx.Param(scales), update
        self.preconditioner = vector_preconditioner(
            self.scales, natural_gradient, self.default_natural_gradient
        )

    def _derived_arguments(self) -> dict[str, Any]:
        return {"natural_gradient": options_of(self.preconditioner)}

    def forward(self, x: Array, mask: Mask) -> Array:
        z, h_part, c = jnp.split(x, 3, axis=-1)
        product = per_element_scale(c, self.scales[...])
        product = with_vector_hook(self.preconditioner, product, mask, c)
        return self._mixed(h_part + product, z, c, mask)

    def precondition(self) -> None:
        precondition_vector(self.preconditioner, self.scales)
