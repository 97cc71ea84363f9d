"""Plots of gates and other values: their spread, their saturation and their history."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import ArrayLike, Float

from nnkit.functional import LSTMStatistics, Moments
from nnkit.graph import Traced
from nnkit.plots.figures import add_legend, figure_and_axes, matching, name_rows

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


def moments(
    table: Mapping[str, Moments], pattern: str = "*", *, axes: "Axes | None" = None
) -> "Figure":
    """Plots the mean, standard deviation and range of some statistics, each on its own row.

    Args:
        table: Moments by name, from `nnkit.algebra.summary` or a field of an LSTM's statistics.
        pattern: Chooses entries by name; `*` stands for any text.
        axes: Where to draw. None makes a new figure.

    Returns:
        The figure that holds the plot.

    Raises:
        ValueError: If no entry matches `pattern`.
    """
    table = matching(table, pattern, "statistic")
    figure, axes = figure_and_axes(axes, len(table))
    lowest, highest, mean, deviation = np.array([each[:4] for each in table.values()], float).T
    rows = np.arange(len(table))
    axes.hlines(rows, lowest, highest, linewidth=1)
    axes.hlines(rows, mean - deviation, mean + deviation, linewidth=6)
    axes.plot(mean, rows, "|", color="black", markersize=10)
    name_rows(axes, [*table])
    axes.set_xlabel("mean, standard deviation and range")
    axes.grid(axis="x", alpha=0.3)
    return figure


def gates(statistics: LSTMStatistics, *, axes: "Axes | None" = None) -> "Figure":
    """Plots the mean, standard deviation and range of each gate and tanh of an LSTM.

    Args:
        statistics: From `lstm.statistics(x)`.
        axes: Where to draw. None makes a new figure.

    Returns:
        The figure that holds the plot.

    Raises:
        ValueError: If the statistics were gathered without inputs, and so have no activations.

    Example:
        >>> import numpy as np
        >>> from flax import nnx
        >>> import nnkit
        >>> lstm = nnkit.LSTM(3, 4, rngs=nnx.Rngs(0))
        >>> figure = nnkit.plots.gates(lstm.statistics(np.ones((2, 5, 3), np.float32)))
        >>> "0.forward.forget_gate" in [row.get_text() for row in figure.axes[0].get_yticklabels()]
        True
    """
    if not statistics.activations:
        raise ValueError("statistics has no activations; pass x to lstm.statistics.")
    bounded = {
        name: each
        for name, each in statistics.activations.items()
        if name.endswith(("_gate", "candidate", "cell_tanh"))
    }
    figure, axes = figure_and_axes(axes, len(bounded))
    moments(bounded, axes=axes)
    axes.set_xlim(-1.05, 1.05)
    return figure


def saturation(
    values: Mapping[str, Traced | Float[ArrayLike, "*frames units"]],
    *,
    low: float = 0.1,
    high: float = 0.9,
    axes: "Axes | None" = None,
) -> "Figure":
    """Plots the shares of frames on which each unit is below `low`, and above `high`.

    Each unit is a point. One near the diagonal is always saturated, and one at either end of the
    diagonal is stuck.

    Args:
        values: By name, the results of `Network.trace`, or `[..., units]` arrays without padding.
        low: The value below which a unit counts as saturated. The default suits a sigmoid.
        high: The value above which it counts as saturated.
        axes: Where to draw. None makes a new figure.

    Returns:
        The figure that holds the plot.

    Raises:
        ValueError: If `values` is empty, or an array has no frames or fewer than two axes.
    """
    figure, axes = figure_and_axes(axes)
    points = {}
    for name, each in matching(values, "*", "value to plot").items():
        traced = isinstance(each, Traced)
        frames = np.asarray(each.values)[np.asarray(each.valid)] if traced else np.asarray(each)
        if frames.ndim < 2 or not frames.size:
            raise ValueError(f"{name!r} has shape {frames.shape}, expected frames of units.")
        frames = frames.reshape(-1, frames.shape[-1])
        shares = (frames < low).mean(axis=0), (frames > high).mean(axis=0)
        points[name] = axes.scatter(*shares, s=18, alpha=0.7)
    axes.plot([0, 1], [1, 0], color="grey", linewidth=1)
    axes.set(xlabel=f"share of frames below {low:g}", ylabel=f"share of frames above {high:g}")
    add_legend(axes, points)
    return figure


def history(
    summaries: Sequence[Mapping[str, Moments]],
    pattern: str,
    *,
    steps: Sequence[int] | None = None,
    axes: "Axes | None" = None,
) -> "Figure":
    """Plots the mean and range of some statistics against the training step.

    Args:
        summaries: Tables as for `moments`, taken one after another.
        pattern: Chooses entries of the first table by name, which the others must have too; `*`
            stands for any text.
        steps: The step at which each table was taken. None means 0, 1, 2 and so on.
        axes: Where to draw. None makes a new figure.

    Returns:
        The figure that holds the plot.

    Raises:
        ValueError: If no entry matches `pattern`, or there is not one step for each table.
    """
    steps = range(len(summaries)) if steps is None else steps
    if len(steps) != len(summaries):
        raise ValueError(f"There are {len(steps)} steps for {len(summaries)} summaries.")
    names = matching(summaries[0] if summaries else {}, pattern, "statistic")
    figure, axes = figure_and_axes(axes)
    lines = {}
    for name in names:
        lowest, highest, mean = np.array([each[name][:3] for each in summaries], float).T
        (lines[name],) = axes.plot(steps, mean)
        axes.fill_between(
            steps, lowest, highest, color=lines[name].get_color(), alpha=0.2, linewidth=0
        )
    axes.set(xlabel="step", ylabel="mean and range")
    add_legend(axes, lines)
    return figure
