"""Replacing a weight matrix by two narrower ones, from its singular value decomposition."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from flax import nnx
from jax.typing import ArrayLike

from nnkit._core.checks import check_size
from nnkit._core.host import on_device
from nnkit._core.sizes import round_up
from nnkit.graph.build.draft import Draft
from nnkit.graph.edit.lstm_wiring import wire_lstm
from nnkit.graph.inspect.table import Table
from nnkit.layers import LSTM, Affine, Linear, Tdnn
from nnkit.layers.affine import starting_at_zero
from nnkit.layers.preconditioners import set_side_by_side
from nnkit.layers.structure import overrides


class Factorised(NamedTuple):
    """What became of one matrix.

    Attributes:
        component: The name of the component that has it.
        shape: Its rows and columns before the change.
        rank: The number of singular values kept, or `None` if it was left alone: factorising would
            have saved nothing, two layers share it, or its layer is of a kind that cannot be split.
        saved: How many fewer parameters its factors have.
        error: The Frobenius norm of the change, over that of the matrix.
    """

    component: str
    shape: tuple[int, int]
    rank: int | None
    saved: int
    error: float


class FactorisationReport(tuple[Factorised, ...]):
    """One entry for each matrix. It prints as a table."""

    @property
    def saved(self) -> int:
        """How many fewer parameters the new network has."""
        return sum(each.saved for each in self)

    def table(self) -> Table:
        """Lays the report out.

        Returns:
            A table with a row for each matrix.
        """
        rows = [
            (name, "{} x {}".format(*shape), rank or "kept", saved, f"{error:.3f}")
            for name, shape, rank, saved, error in self
        ]
        columns = "component", "shape", "rank", "parameters saved", "relative error"
        return Table(columns, rows, f"{self.saved:,} parameters saved")

    def __repr__(self) -> str:
        return str(self.table())

    def _repr_html_(self) -> str:
        return self.table()._repr_html_()


def check_truncation(energy: float | None, rank: int | None, align: int) -> None:
    if (energy is None) == (rank is None):
        raise ValueError("Give one of energy and rank.")
    if energy is not None and not 0 < energy <= 1:
        raise ValueError(f"energy is {energy}, expected a number above 0 and at most 1.")
    check_size("rank", 1 if rank is None else rank)
    check_size("align", align)


def svd_factors(
    name: str, matrix: ArrayLike, energy: float | None, rank: int | None, align: int
) -> tuple[np.ndarray, np.ndarray, float]:
    """Two matrices whose product is nearest to `matrix`, and its relative error."""
    matrix = np.asarray(matrix, np.float64)
    if not np.isfinite(matrix).all():
        raise ValueError(f"{name} has weights that are NaN or infinite.")
    left, values, right = np.linalg.svd(matrix, full_matrices=False)
    energies = np.square(values)
    if rank is None:
        rank = 1 + int(np.searchsorted(np.cumsum(energies), (energy or 1) * energies.sum()))
    rank = round_up(rank, align)
    # Each factor gets the root of the values, so that both learn at a like rate.
    roots = np.sqrt(values[:rank])
    error = np.sqrt(energies[rank:].sum() / (energies.sum() or 1))
    return left[:, :rank] * roots, roots[:, None] * right[:rank], float(error)


def factorise(
    draft: Draft, nodes: list[str], energy: float | None, rank: int | None, align: int
) -> FactorisationReport:
    """Splits the matrices of these nodes, and of the parts that their LSTMs are rewired into."""
    matched, old = draft.used_components(nodes), set(draft.components)
    lstms = {name for name, each in matched.items() if isinstance(each, LSTM)}
    wire_lstm(draft, [name for name in nodes if draft.nodes[name].component in lstms])
    matched |= {name: each for name, each in draft.components.items() if name not in old}
    kernels = {name: getattr(each, "kernel", None) for name, each in matched.items()}
    return FactorisationReport(
        _factorise_component(draft, name, energy, rank, align)
        for name, kernel in kernels.items()
        if isinstance(kernel, nnx.Param) and kernel.ndim == 2
    )


def _factorise_component(
    draft: Draft, name: str, energy: float | None, rank: int | None, align: int
) -> Factorised:
    """Puts the first factor in a new node before each that applies the component."""
    layer = draft.components[name]
    rows, columns = layer.kernel.shape
    if not _can_split(layer):
        return Factorised(name, (rows, columns), None, 0, 0.0)
    second, first, error = svd_factors(
        f"Component {name!r}", layer.kernel[...], energy, rank, align
    )
    rank = len(first)
    saved = rows * columns - rank * (rows + columns)
    others = (each for stored, each in draft.components.items() if stored != name)
    if saved <= 0 or any(getattr(each, "kernel", None) is layer.kernel for each in others):
        return Factorised(name, (rows, columns), None, 0, 0.0)

    if layer.bias is not None:
        second = np.column_stack([second, np.asarray(layer.bias[...], np.float64)])
    # A constraint on the matrix is not one that its factors meet.
    update = replace(layer.update, orthonormal_constraint=0.0, max_norm=0.0)
    options = layer.constructor_arguments() | {"update": update}
    del options["in_features"], options["out_features"]
    if isinstance(layer, Tdnn):
        # The first factor reads the frames, so that the second is applied to only one.
        narrowing = _tdnn(first, options | {"use_bias": False})
        draft.components[name] = _tdnn(second, options | {"time_offsets": (0,)})
    else:
        narrowing = Linear.from_matrix(first, **options)
        draft.components[name] = type(layer).from_matrix(second, **options)
    stored = draft.add_numbered(f"{name}.svd", narrowing)
    for node in [node for node in draft.nodes.values() if node.component == name]:
        narrow = draft.unused(f"{node.name}.svd")
        draft.add(narrow, draft.op_for(stored, stored), node.inputs)
        draft.change(node.name, inputs=(narrow,))
    return Factorised(name, (rows, columns), rank, saved, error)


def _can_split(layer: Any) -> bool:
    """The factors are built as nnkit's class is, and a `Tdnn`'s would lack a subclass's methods."""
    if not isinstance(layer, Affine | Tdnn):
        return False
    base = next(kind for kind in type(layer).__mro__ if kind.__module__.startswith("nnkit."))
    own = ("window", "on_frames", "forward") if isinstance(layer, Tdnn) else ()
    return not overrides(layer, base, "__init__", *own)


def _tdnn(matrix: np.ndarray, options: dict[str, Any]) -> Tdnn:
    """The matrix's last column is the bias, if there is one."""
    biased, taps = options["use_bias"], len(options["time_offsets"])
    options = options | starting_at_zero(biased)
    layer = Tdnn((matrix.shape[1] - biased) // taps, len(matrix), rngs=None, **options)
    set_side_by_side([layer.kernel], layer.bias, on_device(matrix, layer.kernel.dtype))
    return layer
